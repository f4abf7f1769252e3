"""When to lower the precision, whether to keep it, and the check on the loss."""

from __future__ import annotations

import math
from collections import deque
from itertools import pairwise
from statistics import fmean, median

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.conflicts import Conflict, assess
from greentrain.control.estimator.memory import Memory
from greentrain.control.messages import GOAL_DROPPED
from greentrain.control.outlook import Outlook
from greentrain.control.policy import Choice, Policy, PrecisionChoice, Proposal, State
from greentrain.control.types import Notice, Observation
from greentrain.core.formatting import format_duration

SMALLEST_SAVING = 0.02  # of a step's energy; less does not justify a change of numerics
TRIAL_WINDOWS = 5  # a saving that has not shown by then is not a measurable one
SWITCH_TIMEOUT = (20, 120.0)  # steps and seconds, after both of which the ranks will not switch
BASELINE_LOSSES, RECENT_LOSSES = 5, 15  # samples: the fewest and the most that say what is usual
# A loss has jumped if it is above the usual one by this share and so many standard deviations.
JUMP_RATIO, JUMP_SIGMAS = 0.15, 5.0
CREEP_SHARE = 0.01  # of a rise that each sample lets the limit follow, so a creeping loss shows


class LossCheck:
    """Two samples in a row that lie well above the best recent median count as a jump."""

    def __init__(self) -> None:
        self.samples = 0
        self._losses: deque[float] = deque(maxlen=RECENT_LOSSES)
        self._step = -1
        self._limit = math.inf
        self._was_high = False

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
        was_high, self._was_high = self._was_high, watched and loss.value > self._limit
        if self._was_high:
            usual = median(self._losses)
            return f"the loss jumped from {usual:.4g} to {loss.value:.4g}" if was_high else None
        self._losses.append(loss.value)
        if len(self._losses) >= BASELINE_LOSSES:
            # Two normal samples lie 2 / sqrt(pi) standard deviations apart on average.
            gap = fmean(abs(after - before) for before, after in pairwise(self._losses))
            usual = median(self._losses)
            limit = usual + max(JUMP_RATIO * abs(usual), JUMP_SIGMAS * gap * math.sqrt(math.pi) / 2)
            rise = CREEP_SHARE * (limit - self._limit)
            self._limit = self._limit + rise if watched and rise > 0 else limit
        return None


class PrecisionTrial(Struct, frozen=True):
    name: str
    before: str | None  # None: as the run began
    step: int
    time: float


class LowerPrecision(Policy):
    """Goes down the allowed precisions one at a time, when no level can keep the goal.

    It holds the level while it compares two of them, and goes back up only to undo a step.
    """

    def __init__(self) -> None:
        self._trial: PrecisionTrial | None = None
        self._useless: set[str] = set()
        self._has_failed = False  # the loss went wrong, so nothing is lowered again
        self._loss = LossCheck()
        self._switch: tuple[int, int | None] | None = None  # its step, and the checkpoint before

    def recall(self, memory: Memory) -> None:
        self._useless, self._has_failed = set(memory.useless_precisions), memory.precision_failed

    def remember(self, memory: Memory) -> Memory:
        useless = sorted(self._useless)
        return replace(memory, useless_precisions=useless, precision_failed=self._has_failed)

    def observe(self, state: State) -> Proposal | None:
        seen, trial, ordered = state.seen, self._trial, state.precision.name
        lowered = state.estimate.lowered_in(seen) is not None
        if lowered and self._switch is None:
            step = seen.steps_done - seen.mark.step + seen.precision_step
            saved = state.estimate.phases.checkpoint_step
            self._switch = step, saved if saved is not None and saved <= step else None
        if (problem := self._loss.observe(seen, lowered)) and not self._has_failed:
            return self._undo_for_good(state, problem)
        if ordered is not None and ordered not in seen.precisions:
            reason = "the ranks can no longer run in the lower precision"
            return self._end_trial(state, PrecisionChoice(None, reason))
        if trial is None:
            return None
        if not seen.goal.is_paced:
            return self._end_trial(state, PrecisionChoice(trial.before, GOAL_DROPPED))
        steps, seconds = SWITCH_TIMEOUT
        is_late = seen.newest_step > trial.step + steps and seen.time > trial.time + seconds
        if is_late and trial.name != seen.precision:
            ignored = f"The ranks were asked to switch to {trial.name} and did not"
            return self._reject(state, trial, f"{ignored}, so it is not used")
        return Proposal(choice=Choice(state.choice.level, state.choice.reason, self))

    def review(self, state: State, outlook: Outlook, has_learned: bool) -> Proposal | None:
        """End the trial once the saving, or the lack of one, is beyond doubt."""
        trial, estimate = self._trial, state.estimate
        if trial is None or not has_learned or estimate.precision != trial.name:
            return None
        old, new, level = estimate.curves[trial.before], estimate.curve, estimate.level
        was, now = old.cost_at(level), new.cost_at(level)
        saving = math.log(was.joules / now.joules)
        doubt = 2 * math.hypot(old.error_at(level), new.error_at(level))
        change = f"a step's energy changed by {now.joules / was.joules - 1:+.0%} "
        change += f"and its time by {now.seconds / was.seconds - 1:+.0%}"
        if saving > max(SMALLEST_SAVING, doubt):
            kept = Notice(f"precision_kept:{trial.name}", f"{trial.name} is kept: {change}.", False)
            return self._end_trial(state, state.precision, kept)
        if saving + doubt < SMALLEST_SAVING or new.windows >= TRIAL_WINDOWS:
            return self._reject(state, trial, f"{trial.name} saved no measurable energy: {change}")
        return None

    def propose(self, state: State) -> Proposal | None:
        seen, estimate, round = state.seen, state.estimate, state.round
        if len(names := seen.precisions) < 2:
            return None
        lacks_baseline = 0 < self._loss.samples < BASELINE_LOSSES
        start = names.index(state.precision.name) if state.precision.name in names else 0
        name = next((name for name in names[start + 1 :] if name not in self._useless), None)
        name = None if self._has_failed else name
        waiting = Proposal(may_help=bool(name), check_seconds=0.0 if lacks_baseline else math.inf)
        if not (name and round and estimate.curve.windows) or self._trial or lacks_baseline:
            return waiting
        found = assess(round.outlook, estimate, round.mix, state.choice.is_new)
        if found.expected is None or not found.is_sure:
            return waiting
        self._trial = PrecisionTrial(name, state.precision.name, seen.newest_step, seen.time)
        choice = Choice(state.choice.level, state.choice.reason, self)
        if state.choice.probe_steps:
            reason = "the best level so far, held while a precision is tried"
            choice = Choice(round.mix.main.level, reason, self)
        text = (
            f"No loss is passed to step(), so nothing guards the switch to {name}. "
            "Pass loss= to have it undone if the loss jumps or stops being finite."
        )
        return Proposal(
            choice=choice,
            precision=PrecisionChoice(name, _reason(found.expected, seen)),
            notices=() if self._loss.samples else (Notice("precision_unguarded", text),),
        )

    def _end_trial(self, state: State, precision: PrecisionChoice, *notices: Notice) -> Proposal:
        self._trial, choice = None, state.choice
        released = Choice(choice.level, choice.reason) if choice.holder is self else None
        return Proposal(choice=released, precision=precision, notices=notices)

    def _reject(self, state: State, trial: PrecisionTrial, reason: str) -> Proposal:
        self._useless.add(trial.name)
        notice = Notice(f"precision_useless:{trial.name}", f"{reason}.")
        return self._end_trial(state, PrecisionChoice(trial.before, reason), notice)

    def _undo_for_good(self, state: State, problem: str) -> Proposal:
        step, checkpoint = self._switch or (0, None)
        self._has_failed = True
        reason = f"{problem} after the switch to {state.seen.precision} at step {step}"
        advice = (
            f"The last checkpoint before the switch is that of step {checkpoint}."
            if checkpoint is not None
            else f"No checkpoint phase was seen before it; use a checkpoint up to step {step}."
        )
        notice = Notice("precision_undone", f"Precision goes back for good: {reason}. {advice}")
        return self._end_trial(state, PrecisionChoice(None, reason), notice)


def _reason(conflict: Conflict, seen: Observation) -> str:
    means = "even at the best cap" if seen.lever else "with no way to cap"
    if conflict.budget is not None:
        over = conflict.budget.amount.format(conflict.shortfall)
        return f"{means}, the run would be {over} over its budget of {conflict.budget.amount}"
    return f"{means}, the run would miss its deadline by {format_duration(conflict.late_seconds)}"
