"""When to lower the precision, whether to keep it, and the guard on the loss."""

from __future__ import annotations

import math
from collections import deque
from itertools import pairwise
from statistics import median

from msgspec import Struct

from greentrain.control.cost import Cost
from greentrain.control.estimator.curve import Curve
from greentrain.control.types import Notice, Observation

SMALLEST_SAVING = 0.02
TRIAL_WINDOWS = 5  # a saving that has not shown by then is not a measurable one
SWITCH_TIMEOUT_SECONDS = 120.0
BASELINE_LOSSES = 5
JUMP_RATIO = 0.15
JUMP_SIGMAS = 5.0


class LossGuard:
    """Sees a jump in two samples running that lie well above the best recent median."""

    def __init__(self) -> None:
        self.samples = 0
        self.losses: deque[float] = deque(maxlen=15)
        self._step = -1
        self._ceiling = math.inf
        self._high = 0

    def observe(self, seen: Observation, lowered: bool) -> str | None:
        """What went wrong with the loss, if the precision is lowered and something did."""
        loss = seen.loss
        if loss is None or loss.step <= self._step:
            return None
        self._step = loss.step
        self.samples += 1
        watched = lowered and loss.step > seen.precision_step
        if loss.value is None or not math.isfinite(loss.value):
            return "the loss was not finite" if watched else None
        if watched and loss.value > self._ceiling:
            self._high += 1
            usual = median(self.losses)
            return (
                f"the loss jumped from {usual:.4g} to {loss.value:.4g}" if self._high > 1 else None
            )
        self._high = 0
        self.losses.append(loss.value)
        if len(self.losses) >= BASELINE_LOSSES:
            # Under a lowered precision it only rises slowly, so that a creeping loss shows too.
            ceiling = self._usual_ceiling()
            rise = 0.01 * (ceiling - self._ceiling)
            self._ceiling = self._ceiling + rise if watched and rise > 0 else ceiling
        return None

    def _usual_ceiling(self) -> float:
        losses = list(self.losses)
        steps = [abs(after - before) for before, after in pairwise(losses)]
        sigma = sum(steps) / len(steps) / 1.13  # the mean gap between two normal samples
        usual = median(losses)
        return usual + max(JUMP_RATIO * abs(usual), JUMP_SIGMAS * sigma)


class Trial(Struct, frozen=True):
    name: str
    before: str | None  # None: as the run began
    step: int
    time: float


class PrecisionPolicy:
    """Goes down the allowed precisions one at a time, and never back except to undo a step."""

    def __init__(self) -> None:
        self.ordered: str | None = None  # a lowered precision, or None for the first
        self.reason = ""
        self.trial: Trial | None = None
        self.useless: set[str] = set()
        self.failed = False  # the loss went wrong, so nothing is lowered again
        self.notices: list[Notice] = []
        self._loss = LossGuard()
        self._ever_ordered: set[str] = set()
        self._switch: tuple[int, int | None] | None = None  # its step, and the checkpoint before

    def running(self, seen: Observation) -> str | None:
        return seen.precision if seen.precision in self._ever_ordered else None

    def order(self, seen: Observation) -> str | None:
        if self.ordered is None and self._ever_ordered and seen.precisions:
            return seen.precisions[0]
        return self.ordered

    def next_step(self, seen: Observation) -> str | None:
        """The precision that would be tried next."""
        names = seen.precisions
        start = names.index(self.ordered) if self.ordered in names else 0
        untried = (name for name in names[start + 1 :] if name not in self.useless)
        return None if self.failed else next(untried, None)

    @property
    def lacks_baseline(self) -> bool:
        return 0 < self._loss.samples < BASELINE_LOSSES

    def observe(self, seen: Observation, checkpoint_step: int | None) -> None:
        lowered = self.running(seen) is not None
        if lowered and self._switch is None:
            step = seen.steps_done - seen.mark.step + seen.precision_step
            earlier = checkpoint_step is not None and checkpoint_step <= step
            self._switch = step, checkpoint_step if earlier else None
        problem = self._loss.observe(seen, lowered)
        if problem and not self.failed:
            self._undo_for_good(seen, problem)
        if self.ordered is not None and self.ordered not in seen.precisions:
            self.ordered = self.trial = None  # the ranks can no longer switch
            self.reason = "the ranks can no longer run in the lower precision"
        elif self.trial is not None and self.trial.name != seen.precision:
            self._give_up_waiting(seen, self.trial)

    def _give_up_waiting(self, seen: Observation, trial: Trial) -> None:
        if seen.newest_step > trial.step + 20 and seen.time > trial.time + SWITCH_TIMEOUT_SECONDS:
            self.useless.add(trial.name)
            self.ordered, self.trial = trial.before, None
            text = f"The ranks were asked to switch to {trial.name} and did not, so it is not used."
            self.notices.append(Notice(f"precision_useless:{trial.name}", text))

    def lower(self, seen: Observation, why: str) -> None:
        name = self.next_step(seen)
        if name is None or self.trial is not None or self.lacks_baseline:
            return
        self.trial = Trial(name, self.ordered, seen.newest_step, seen.time)
        self.ordered, self.reason = name, why
        self._ever_ordered.add(name)
        if not self._loss.samples:
            text = (
                f"No loss is passed to step(), so nothing guards the switch to {name}. "
                "Pass loss= to have it undone if the loss jumps or stops being finite."
            )
            self.notices.append(Notice("precision_unguarded", text))

    def judge(self, old: Curve, new: Curve, level: float) -> None:
        """End the trial once the saving, or the lack of one, is beyond doubt."""
        if self.trial is None:
            return
        was, now = old.index(level), new.index(level)
        saving = math.log(old.cost(was).joules / new.cost(now).joules)
        doubt = 2 * math.hypot(old.error(was), new.error(now))
        name = self.trial.name
        if saving > max(SMALLEST_SAVING, doubt):
            text = f"{name} is kept: {_change(old.cost(was), new.cost(now))}."
            self.notices.append(Notice(f"precision_kept:{name}", text, warning=False))
            self.trial = None
        elif saving + doubt < SMALLEST_SAVING or new.windows >= TRIAL_WINDOWS:
            self.useless.add(name)
            self.reason = (
                f"{name} saved no measurable energy: {_change(old.cost(was), new.cost(now))}"
            )
            self.notices.append(Notice(f"precision_useless:{name}", f"{self.reason}."))
            self.ordered, self.trial = self.trial.before, None

    def _undo_for_good(self, seen: Observation, problem: str) -> None:
        step, checkpoint = self._switch or (0, None)
        self.failed, self.ordered, self.trial = True, None, None
        self.reason = f"{problem} after the switch to {seen.precision} at step {step}"
        advice = (
            f"The last checkpoint before the switch is that of step {checkpoint}."
            if checkpoint is not None
            else f"No checkpoint phase was seen before it; use a checkpoint up to step {step}."
        )
        text = f"Precision goes back for good: {self.reason}. {advice}"
        self.notices.append(Notice("precision_undone", text))


def _change(old: Cost, new: Cost) -> str:
    energy, time = new.joules / old.joules - 1, new.seconds / old.seconds - 1
    return f"a step's energy changed by {energy:+.0%} and its time by {time:+.0%}"
