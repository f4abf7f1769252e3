"""Counts steps through torch's optimizer hooks, and stops between two of them when asked.

The stop comes as a step begins. So every optimizer has finished the one before, and a process that
has done its last step never meets it.
"""

from __future__ import annotations

import os
import signal
import sys
import time
import weakref
from contextlib import suppress
from typing import Any

from . import shared

# An optimizer that steps this often while the followed one rests has taken over from it.
_TAKES_OVER_AFTER_STEPS = 32
_LAUNCHER_SECONDS = 2.0  # for a launcher to pass the signal on


def follow(module: Any) -> None:
    follower = _Follower(shared.opened())
    module.register_optimizer_step_pre_hook(follower.before)
    module.register_optimizer_step_post_hook(follower.after)


class _Follower:
    """Follows the first optimizer that steps. The node's first worker counts for all."""

    def __init__(self, file: shared.SharedFile) -> None:
        self._file = file
        self._worker = shared.Worker()  # from the first step on, a slot of the file
        self._followed: Any = lambda: None
        # In the order of their first steps: during which step each last stepped, and how often.
        self._optimizers: Any = weakref.WeakKeyDictionary()
        self._entered = self._given_up = self._tried_observers = False
        self._observers: Any = None
        self._annealer: Any = None
        self._tap: Any = None
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def before(self, optimizer: Any, *arguments: Any) -> Any:
        self._arrive(optimizer)
        if self._annealer is None or not arguments:
            return None
        return self._annealer.scaler.before(optimizer, *arguments)

    def _arrive(self, optimizer: Any) -> None:
        compiler: Any = getattr(sys.modules["torch"], "compiler", None)
        compiling = hasattr(compiler, "is_compiling") and compiler.is_compiling()  # from torch 2.3
        if compiling or self._given_up:
            return
        try:
            cuda: Any = sys.modules["torch"].cuda
            if cuda.is_initialized() and cuda.is_current_stream_capturing():
                self._follow_graph(cuda.CUDAGraph, optimizer)
                return
            begins = self._begin(optimizer)
        except Exception:
            self._given_up = True
            self._file.unlock(self._worker.slot)  # the wrapper must not wait for us
            return
        if begins:
            with suppress(Exception):
                self._observe()
        # Outside the `try`, since the script's own signal handler may raise while we wait.
        if begins and self._file.stop_at and self._is_due():
            self._stop()
        if begins and self._file.cooldown_version:
            with suppress(Exception):
                self._anneal()

    def after(self, optimizer: Any, *_: Any) -> None:
        if self._annealer is not None:
            self._annealer.scaler.after(optimizer)
        # A subclass that calls super().step() enters twice and then leaves twice: one step.
        if self._entered and self._followed() is optimizer:
            self._entered = False
            if self._worker.slot == 0:
                self._file.count += 1

    def _follow_graph(self, kind: Any, optimizer: Any) -> None:
        """This step is only being captured. It is taken whenever that graph is replayed."""
        capture_end = kind.capture_end

        def end(graph: Any) -> None:
            kind.capture_end = capture_end
            capture_end(graph)
            replay, same = vars(graph).get("replay"), weakref.ref(graph)

            def step() -> None:
                self.before(optimizer)
                replay() if replay else kind.replay(same())
                self.after(optimizer)

            graph.replay = step

        kind.capture_end = end

    def _begin(self, optimizer: Any) -> bool:
        """Whether a new step of the training begins here."""
        begun, followed = self._worker.begun, self._followed()
        if followed is not optimizer:
            since, steps = self._optimizers.get(optimizer, (begun, 0))
            steps = steps + 1 if since == begun else 1
            self._optimizers[optimizer] = (begun, steps)
            if followed is not None and (self._entered or steps < _TAKES_OVER_AFTER_STEPS):
                return False
            self._followed, self._entered = weakref.ref(optimizer), False
        if self._entered:
            return False
        if not self._worker.pid:
            self._take_slot()
        self._entered = True
        self._worker.begun = begun + 1
        monitors = sys.modules.get("greentrain.training.lifecycle")
        self._worker.has_monitor = bool(getattr(monitors, "_running", None))
        if self._tap:
            self._tap.note_step()
        return True

    def _take_slot(self) -> None:
        slots = self._file.slots
        slot = next(slot for slot in range(len(slots)) if self._file.lock(slot))
        self._worker = worker = slots[slot]
        worker.slot, worker.begun, worker.state = slot, 0, shared.STEPPING
        worker.in_group, worker.way = _rank() is not None, self._way()
        worker.rank = _rank() if worker.in_group else slot
        with suppress(Exception):
            self._tap = shared.borrowed("agent/ipc/stack_tap")["StackTap"]()
        worker.pid = os.getpid()
        if slot == 0:
            self._file.count_before = self._file.count

    def _observe(self) -> None:
        if not self._tried_observers and not self._worker.has_monitor:
            self._tried_observers = True
            from .observing import CommandObservers

            self._observers = CommandObservers(self._file, self._worker)
        if self._observers is not None:
            self._observers.begin_step()

    def _way(self) -> int:
        if shared.handles(self._file.signal):
            return shared.HANDLES_SIGNAL
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__") != "deepspeed.runtime.zero.stage3":
            frame = frame.f_back
        # ZeRO 3 shows neither its modules nor its optimizer the whole of a rank's share.
        return shared.HAS_NO_WAY if frame else shared.SAVES

    def _is_due(self) -> bool:
        """The ranks of one job stop at the same step, and a process on its own at once."""
        file, worker = self._file, self._worker
        if file.unmonitored_only and worker.has_monitor:
            return False
        while file.stop_at == shared.HOLD and file.is_alive(shared.WRAPPER):
            time.sleep(0.001)
        step = file.stop_at
        reached = worker.begun >= step or not worker.in_group
        return bool(step > 0 and reached and file.is_alive(shared.WRAPPER))

    def _stop(self) -> None:
        file, worker = self._file, self._worker
        worker.state = shared.SAVING
        worker.way = self._way()
        has_handler = worker.way == shared.HANDLES_SIGNAL
        kept = has_handler or (worker.way == shared.SAVES and self._save(file.folder))
        if not has_handler and hasattr(signal.getsignal(file.signal), "signal_handlers"):
            with suppress(ValueError):  # Lightning's would wait for ranks that are ending too
                signal.signal(file.signal, signal.SIG_DFL)
        worker.state = shared.KEPT if kept else shared.LOST
        while file.stop_at and file.is_alive(shared.WRAPPER):
            time.sleep(0.005)
        signalled = worker.state == shared.SIGNALLED
        worker.state = shared.STEPPING
        if signalled and not has_handler:
            time.sleep(_LAUNCHER_SECONDS)  # further steps would be in no file
            os.kill(os.getpid(), file.signal)

    def _anneal(self) -> None:
        if self._annealer is None:
            from .annealing import CommandAnnealer

            self._annealer = CommandAnnealer(self._file, self._worker)
        is_due, folder = self._annealer.begin_step(), self._file.cooldown_folder
        if is_due and self._way() != shared.HAS_NO_WAY and self._save(folder):
            shared.say_once(f"Saved the state in {os.fsdecode(folder)}, for a larger budget.")

    def _save(self, place: bytes) -> bool:
        steps, folder = self._worker.begun - 1, os.fsdecode(place)
        if steps == 0:
            return False
        try:
            save, slot = shared.borrowed("training/resume/loop_state")["save"], self._worker.slot
            save(folder, list(self._optimizers), _rank(), slot, shared.say, steps=steps)
        except Exception as error:
            shared.say(f"The state could not be saved in {folder}: {error!r}")
            return False
        return True

    def _leave_to_parent(self) -> None:
        self._given_up = self._given_up or self._worker.pid != 0
        self._entered = False


def _rank() -> int | None:
    """None for a process on its own."""
    distributed: Any = sys.modules.get("torch.distributed")
    in_group = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if in_group and distributed.get_world_size() > 1 else None
