"""The wrapper's end of the file that it shares with the workers; `injected/` is the command's."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from greentrain.agent.ipc.protocol import Trainee
from greentrain.control.types import Cooldown
from greentrain.launch.injected import shared
from greentrain.launch.injected.shared import SharedFile, Worker


class StepFile(SharedFile):
    """Owns the shared file in which workers count steps, and learn where to stop."""

    path: str
    cooldown_version: int
    _line = bytes(shared.CooldownLine())  # the newest, without its first step
    _line_program = 0  # `count_before` at that time

    @classmethod
    def create(cls, stop_signal: int) -> StepFile:
        folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        try:
            descriptor, path = tempfile.mkstemp(prefix="greentrain-steps-", dir=folder)
        except OSError:  # no folder can be written to
            descriptor = os.memfd_create("greentrain-steps")
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        os.write(descriptor, bytes(ctypes.sizeof(cls)))
        file = cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))
        file.descriptor, file.path, file.signal = descriptor, path, stop_signal
        file.lock(shared.WRAPPER)
        return file

    def environ(self) -> dict[str, str]:
        paths = (str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH"))
        return {shared.VARIABLE: self.path, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def workers(self) -> list[Worker]:
        """A copy of each living worker's slot."""
        used = takewhile(lambda worker: worker.pid, self.slots)
        return [Worker.from_buffer_copy(worker) for worker in used if self.is_alive(worker.slot)]

    def trainees(self) -> tuple[Trainee, ...]:
        """The workers that are expected to step. None is while any saves for a stop."""
        workers = self.workers()
        if any(worker.state != shared.STEPPING for worker in workers):
            return ()
        return tuple(Trainee(worker.rank, worker.pid, worker.begun) for worker in workers)

    def hold(self, unmonitored_only: bool = False) -> int:
        """Let no step begin. Returns the furthest that a rank may already have begun.

        `unmonitored_only` leaves out the workers that have a Monitor.
        """
        self.unmonitored_only = unmonitored_only
        self.stop_at = shared.HOLD
        held = (w for w in self.workers() if not (unmonitored_only and w.has_monitor))
        return max((int(worker.begun) for worker in held if worker.in_group), default=0)

    def stop_before(self, step: int, folder: Path) -> None:
        self.folder = os.fsencode(folder)
        self.stop_at = step

    def set_cooldown(self, cooldown: Cooldown | None, first_step: int, folder: Path) -> None:
        """Call it often. `first_step` is the run's step at which `count` was 0.

        A step that any rank has begun keeps its line, so that all take it with the same rate.
        """
        is_withdrawn, program = cooldown is None, self.count_before
        cooldown, offset = cooldown or Cooldown(), first_step + program
        knots, line = cooldown.knots[-shared.MOST_KNOTS :], shared.CooldownLine()
        line.knots = len(knots)
        line.save_step = 0 if cooldown.save_step is None else cooldown.save_step - offset
        for index, (step, scale) in enumerate(knots):
            line.steps[index], line.scales[index] = step - offset, scale
        if bytes(line) == self._line:
            return
        version, is_urgent = self.cooldown_version, is_withdrawn or program != self._line_program
        ranks = [self.slots[worker.slot] for worker in self.workers() if worker.in_group]
        if not is_urgent and any(r.begun < self.cooldown_line(version).first_step for r in ranks):
            return  # it may still need the line that this one would overwrite
        self._line, self._line_program = bytes(line), program
        self.cooldown_folder = os.fsencode(folder)
        self.cooldown_version = version + 1  # a rank that begins a step from now on waits
        line.first_step = max((rank.begun + 1 for rank in ranks), default=0)
        self.cooldowns[(version // 2 + 1) % 2] = line
        self.cooldown_version = version + 2

    def release(self, signalled: Iterable[Worker] = ()) -> None:
        for worker in signalled:
            self.slots[worker.slot].state = shared.SIGNALLED
        self.stop_at = 0

    def close(self) -> None:
        self.release()
        os.close(self.descriptor)
        Path(self.path).unlink(missing_ok=True)  # under /proc it is gone by now
