"""Follows the cooldown that the ranks have agreed on."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from greentrain.ledger import layout
from greentrain.training.annealing.scaling import RateScaler
from greentrain.training.log import inform, warn
from greentrain.training.progress import Progress
from greentrain.training.resume.checkpoint_state import to_state
from greentrain.training.session import Session

BEFORE_COOLDOWN = "before-cooldown"  # in the name of that checkpoint
_UNSEEN_STEPS = 8  # of a cooldown; an overflow in fp16 skips a few of the optimizer's


class Annealer:
    """Owns the scaling of the rates, and the step at which the loop is asked for a checkpoint.

    Both follow from the verdict and the step alone, so they are the same on every rank.
    """

    def __init__(self, progress: Progress) -> None:
        self.scaler = RateScaler(self._scale_while_running, self._guard)
        self.scaler.on_step = self._save_for_loop
        self._optimizers: WeakKeyDictionary[Any, None] = WeakKeyDictionary()  # that have stepped
        self.is_asked = False  # by `Monitor.anneal`, as against the setting
        self.loop_scales = self.loop_saves = False  # whether the loop has asked for either
        self._progress = progress
        self._ordered_save: int | None = None
        self._save_step: int | None = None
        self._saved_step: int | None = None
        self._cooling_since: int | None = None

    def add(self, optimizers: tuple[Any, ...]) -> None:
        for optimizer in optimizers:
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(
                    f"anneal takes optimizers, which have param_groups, not "
                    f"{type(optimizer).__name__}. Without an argument it anneals all of them"
                )
        self.scaler.only += optimizers
        self.is_asked = True

    def next_scale(self) -> float:
        """For the step that is under way."""
        return self._progress.cooldown.scale_at(self._progress.steps + 1)

    @property
    def should_save(self) -> bool:
        self.loop_saves = True
        return self._progress.steps == self._save_step

    def follow(self, session: Session) -> None:
        """After a check, or the loading of a checkpoint."""
        if self.is_asked and not session.state.anneal:
            session.announce(anneal=True)
        cooldown, step = self._progress.cooldown, self._progress.steps
        self.scaler.put_back()
        if session.world.wrapper or not self._progress.anneals:
            return
        with self._guard():
            if "torch" in sys.modules:
                self.scaler.install()
            # A later verdict may name the same step again, once that has passed.
            if cooldown.save_step != self._ordered_save and step != self._save_step:
                self._ordered_save = self._save_step = cooldown.save_step
                if cooldown.save_step is not None and cooldown.save_step < step:
                    self._save_step = step if cooldown.scale_at(step) == 1 else None
            if cooldown.scale_at(step) < 1:
                self._check_effect(session, step)

    def end(self) -> None:
        self.scaler.remove()
        self._ordered_save = self._save_step = self._saved_step = self._cooling_since = None

    def _check_effect(self, session: Session, step: int) -> None:
        self._cooling_since = self._cooling_since or step
        is_seen = self.scaler.has_scaled or self.loop_scales
        if not is_seen and step > self._cooling_since + _UNSEEN_STEPS:
            session.notice(
                "anneal-unseen",
                "The learning rate is not being annealed, since no torch optimizer with a rate "
                "has stepped, as under a CUDA graph. Multiply the rate by monitor.lr_scale.",
            )

    def _scale_while_running(self) -> float:
        """The hooks outlive a monitor that is dropped without a `stop`."""
        session = self._progress.session
        return self.next_scale() if session and session.state.outcome == "running" else 1.0

    def _save_for_loop(self, optimizer: Any) -> None:
        """For a loop that ignores `should_save`. By the next step, its schedulers are in step."""
        self._optimizers[optimizer] = None
        session, step = self._progress.session, self._progress.steps
        if self.loop_saves or step != self._save_step or step == self._saved_step or not session:
            return
        from greentrain.training.resume.loop_state import save

        self._saved_step, world, counters = step, session.world, session.counters
        folder = layout.attempt_dir(session.run_dir, session.header.attempt) / BEFORE_COOLDOWN
        rank, more = world.rank if world.size > 1 else None, to_state(self._progress.save())
        # Not "checkpoint", which would size the reserve for the loop's own.
        outer, counters.phase = counters.phase, BEFORE_COOLDOWN.encode()
        session.mark(wait=True)
        with session.guard("The checkpoint before the cooldown"):
            save(folder, list(self._optimizers), rank, 0, warn, steps=step, monitor=more)
            if not (rank or session.settings.quiet):
                inform(f"Saved the state in {folder}, for a larger budget.")
        counters.phase = outer
        session.mark()

    def _guard(self) -> AbstractContextManager[Any]:
        session = self._progress.session
        return session.guard("Annealing") if session else suppress(Exception)
