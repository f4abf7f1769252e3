"""How a stop reaches the command without costing it its work. The guard decides when.

Workers are held before their next step, save if they have no handler, and only then get the signal.
A program that has trained and steps no more is finishing, and is left alone.
"""

from __future__ import annotations

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from greentrain.core.processes import is_running
from greentrain.launch.child import Child
from greentrain.launch.injected import shared
from greentrain.launch.injected.shared import Worker
from greentrain.launch.step_file import StepFile
from greentrain.training.cluster.store import Board
from greentrain.training.cluster.world import World

_LATE_WORKER_SECONDS = 15.0  # after the others are ready
_LATE_TASK_SECONDS = 10.0
_SAVING_TASK_SECONDS = 600.0
_SILENT_HANDLER_SECONDS = 30.0
_TIDYING_SECONDS = 0.5  # for what ends with the training, such as a `tee`


class Options(NamedTuple):
    """The flags of `greentrain run` that are not settings."""

    stop_signal: signal.Signals
    signal_workers: bool
    grace_seconds: float | None
    kill_at_budget: bool
    count_steps: bool
    task: str | None


class StopDelivery:
    """Owns the progress of one stop: hold the workers, let them save, then send the signal.

    The wrapper calls `advance` again and again, and no call waits for a worker.
    """

    def __init__(
        self, child: Child, steps: StepFile, options: Options, world: World, name: str
    ) -> None:
        """`name` is the same for all tasks, and new for each start of the command."""
        self.cut_off = False  # it was signalled or killed
        self.saved_in: Path | None = None
        self.lost_work = False
        self.has_trained = False
        self._child, self._steps, self._options, self._world = child, steps, options, world
        self._board = Board(world.store).section(name)
        self._trainers: set[psutil.Process] = set()
        self._seen: set[int] = set()
        self._round = 0
        self._asked = self._unmonitored_only = False
        self._stopped_unmonitored: set[int] = set()
        self._count = 0
        self._stepped_at = self._trained_at = self._busy_at = time.monotonic()

    @property
    def is_past_training(self) -> bool:
        """What the command runs now came after its training, and has not stepped."""
        return self.has_trained and not self._trainers

    @property
    def is_under_way(self) -> bool:
        return self._asked or self.cut_off

    @property
    def is_saving(self) -> bool:
        return self._unmonitored_only and any(
            w.state != shared.STEPPING for w in self._steps.workers()
        )

    @property
    def is_asked_elsewhere(self) -> bool:
        with suppress(OSError):
            return self._world.size > 1 and self._board.peek(f"{self._round}/begun") is not None
        return False

    @property
    def overrun_warning(self) -> str:
        if self._options.kill_at_budget:
            return "The budget is spent and the command has not ended, so it is killed."
        if self.cut_off:
            name = self._options.stop_signal.name
            return (
                f"The budget is spent, but the command still runs after {name}. "
                "Next time raise --grace, choose another --stop-signal, or pass --kill-at-budget."
            )
        return (
            "The budget is spent. The command may be saving its work, so it is stopped only if it "
            "begins another step. Next time raise --grace, or pass --kill-at-budget."
        )

    def track_programs(self, monitors: tuple[int, ...] = ()) -> None:
        """Keep track of which programs train. `monitors` are the pids of those that have one."""
        pids = {*monitors, *(worker.pid for worker in self._steps.workers())}
        if pids - self._seen:
            self._trainers.update(self._child.programs(running=pids))
            self.has_trained = True
        self._seen = pids
        self._trainers = {p for p in self._trainers if p.is_running() and is_running(p.pid)}
        if self._trainers:
            self._trained_at = time.monotonic()
        if self._steps.count != self._count:
            self._count, self._stepped_at = self._steps.count, time.monotonic()

    def advance(self, folder: Path, is_at_total: bool) -> None:
        """Take the stop as far as it can go now. States are saved in `folder`."""
        workers = self._steps.workers()
        if not workers:
            self.withdraw()
            tidied = time.monotonic() > self._trained_at + _TIDYING_SECONDS
            if not self.has_trained:
                self.lost_work = not self._child.handles(self._options.stop_signal)
                self._signal([], [])
            elif self.is_past_training and tidied and self._child.programs():
                self._signal([], [])
        elif not self._asked:
            furthest = max(self._gather("begun", self._steps.hold(), _LATE_TASK_SECONDS))
            self._steps.stop_before(furthest + 1, folder)
            self._asked, self._busy_at = True, time.monotonic()
        elif any(worker.state != shared.STEPPING for worker in workers):
            self._signal_when_ready(workers, folder)
        elif not is_at_total and self._has_silent_handlers(workers):
            self._signal(workers, [])
        else:
            self._busy_at = time.monotonic()

    def advance_unmonitored(self, folder: Path) -> None:
        """A Monitor in the command stops its own ranks. This stops only the other workers."""
        stopped = self._stopped_unmonitored
        workers = [w for w in self._steps.workers() if not (w.has_monitor or w.pid in stopped)]
        # A job over several nodes needs all tasks to agree, which they do in their own turn.
        if not workers or (self._world.size > 1 and any(w.in_group for w in workers)):
            self.withdraw()
        elif not self._unmonitored_only:
            self._steps.stop_before(self._steps.hold(unmonitored_only=True) + 1, folder)
            self._unmonitored_only, self._busy_at = True, time.monotonic()
        elif all(worker.state == shared.STEPPING for worker in workers):
            self._busy_at = time.monotonic()
        else:
            self._signal_when_ready(workers, folder)

    def withdraw(self) -> None:
        self._steps.release()
        self._round += self._asked
        self._asked = self._unmonitored_only = False

    def kill(self) -> None:
        self.lost_work |= not self.cut_off and not self.is_past_training
        self.cut_off = True
        self._child.kill()

    def _has_silent_handlers(self, workers: list[Worker]) -> bool:
        """Steps that we cannot see, such as a CUDA graph's, must not use up a handler's time."""
        grace = self._options.grace_seconds
        patience = _SILENT_HANDLER_SECONDS if grace is None else grace / 2
        all_handle = all(worker.way == shared.HANDLES_SIGNAL for worker in workers)
        return all_handle and time.monotonic() > self._stepped_at + patience

    def _signal_when_ready(self, workers: list[Worker], folder: Path) -> None:
        if any(worker.state == shared.SAVING for worker in workers):
            self._busy_at = time.monotonic()
            return
        late = [worker for worker in workers if worker.state == shared.STEPPING]
        if late and time.monotonic() < self._busy_at + _LATE_WORKER_SECONDS:
            return
        ready = [worker for worker in workers if worker not in late]
        if savers := [worker for worker in ready if worker.way != shared.HANDLES_SIGNAL]:
            # One node's end brings the others down, so none goes before all have saved.
            lost = any(worker.state == shared.LOST for worker in savers)
            if not self._unmonitored_only:
                lost = any(self._gather("lost", lost, _SAVING_TASK_SECONDS))
            self.lost_work, self.saved_in = lost, None if lost else folder
        # A late worker on its own is finishing. A late rank waits for the others, or will.
        ranks = [worker for worker in late if worker.in_group]
        self._signal([*ready, *ranks], [worker.pid for worker in late if not worker.in_group])

    def _signal(self, workers: list[Worker], spared: list[int]) -> None:
        pids, number = [worker.pid for worker in workers], self._options.stop_signal
        if self._unmonitored_only:  # not their shell or launcher: a Monitor may be saving under it
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if process.pid in pids:
                        process.send_signal(number)
            self._stopped_unmonitored.update(pids)
        else:
            self._child.ask_to_stop(number, pids if self._options.signal_workers else None, spared)
            self.cut_off = True
        self._steps.release(workers)
        self._unmonitored_only = False

    def _gather(self, topic: str, value: int, seconds: float) -> list[int]:
        """The values of all tasks, or of those that give one in time."""
        key, give_up = f"{self._round}/{topic}", time.monotonic() + seconds
        values: dict[int, int] = {}
        with suppress(OSError):  # without the shared folder, this task still stops its command
            self._board.post(f"{key}-{self._world.rank}", b"%d" % value)
            self._board.post_once(key, b"asked")
            while True:
                for task in set(range(self._world.size)) - values.keys():
                    if posted := self._board.peek(f"{key}-{task}"):
                        values[task] = int(posted)
                is_over = time.monotonic() > give_up or self._child.exit_code() is not None
                if len(values) == self._world.size or is_over:
                    break
                time.sleep(0.02)
        return [value, *values.values()]
