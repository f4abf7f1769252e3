"""When to lower the precision, and whether to keep it."""

from __future__ import annotations

import math

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.conflicts import Conflict, assess, find_conflict
from greentrain.control.estimator.memory import Memory
from greentrain.control.messages import GOAL_DROPPED, name_budget
from greentrain.control.outlook import Outlook
from greentrain.control.policies.precision.loss_checks import BASELINE_LOSSES, GapCheck, LossCheck
from greentrain.control.policy import Choice, Policy, PrecisionChoice, Proposal, State
from greentrain.control.types import Goal, Notice, StepMark
from greentrain.core.formatting import format_duration, format_energy

SMALLEST_SAVING = 0.02  # of a step's energy; less does not justify a change of numerics
LARGEST_SLOWDOWN = 0.02  # of a step, beyond which a precision counts as slower
TRIAL_WINDOWS = 5  # a saving that has not shown by then is not a measurable one
# A trial is given up once it has measured nothing for so many steps, windows and seconds.
TIMEOUT_STEPS, TIMEOUT_WINDOWS, TIMEOUT_SECONDS = 20, 3, 120.0
BEST_FP8_SAVING = 0.38  # of a step's energy, at the highest published speed-up of 1.61

_NOT_NEEDED = Notice(
    "precision_not_needed", "fp8 is not tried while the budget is kept without it.", warning=False
)


class PrecisionTrial(Struct):
    name: str
    before: str | None  # None: as the run began
    mark: StepMark  # the last before the switch
    step: int  # at which it began, or last measured something
    time: float


class LowerPrecision(Policy):
    """Goes down the allowed precisions one at a time, when no level can keep the goal.

    A run that allows FP8 goes down unless it fits a budget at full speed. The level is held while
    two precisions are compared, and the precision goes back up only to undo a step.
    """

    def __init__(self) -> None:
        self._trial: PrecisionTrial | None = None
        self._above: dict[str, str | None] = {}  # the precision that each was tried from
        self._useless: set[str] = set()
        self._untried: set[str] = set()  # given up unmeasured, so another attempt may try them
        self._has_failed = False  # the loss went wrong, so nothing is lowered again
        self._loss, self._gap = LossCheck(), GapCheck()
        self._switch: tuple[int, int | None] | None = None  # its step, and the checkpoint before
        self._warm_up_joules: float | None = None  # beyond the steps' own; mostly compilation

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
        if (problem := self._gap.observe(seen)) and ordered and ordered == seen.precision:
            return self._reject(state, ordered, f"{ordered} {problem}", "precision_harmful")
        if ordered is not None and ordered not in seen.precisions:
            above = self._above.get(ordered)
            reason = f"the ranks can no longer run in {ordered}"
            return self._end_trial(state, PrecisionChoice(above, reason))
        if trial is None:
            return None
        if not (seen.goal.is_paced or seen.goal.tries_fp8):
            return self._end_trial(state, PrecisionChoice(trial.before, GOAL_DROPPED))
        has_switched = seen.precision == trial.name
        if not has_switched or seen.mark.step <= seen.precision_step:
            trial.mark = seen.mark
        steps = max(TIMEOUT_STEPS, TIMEOUT_WINDOWS * state.estimate.window_steps * has_switched)
        if seen.newest_step > trial.step + steps and seen.time > trial.time + TIMEOUT_SECONDS:
            if not has_switched:
                ignored = f"The ranks were asked to switch to {trial.name} and did not"
                return self._reject(state, trial.name, f"{ignored}, so it is not used")
            cause = "its steps could not be measured, as the GPUs' setting did not read back"
            return self._give_up(state, trial.name, f"{trial.name} is not kept: {cause}")
        return Proposal(choice=Choice(state.choice.level, state.choice.reason, self))

    def review(self, state: State, outlook: Outlook, has_learned: bool) -> Proposal | None:
        """End the trial once the saving, or the lack of one, is beyond doubt."""
        trial, estimate, seen = self._trial, state.estimate, state.seen
        if trial is None or not has_learned or estimate.precision != trial.name:
            return None
        trial.step, trial.time, name = seen.newest_step, seen.time, trial.name
        old, new, level = estimate.curves[trial.before], estimate.curve, estimate.level
        was, now = old.cost_at(level), new.cost_at(level)
        saving = math.log(was.joules / now.joules)
        doubt = 2 * math.hypot(old.error_at(level), new.error_at(level))
        change = f"a step's energy changed by {now.joules / was.joules - 1:+.0%} "
        change += f"and its time by {now.seconds / was.seconds - 1:+.0%}"
        is_last = new.windows >= TRIAL_WINDOWS
        if saving <= max(SMALLEST_SAVING, doubt):
            if saving + doubt < SMALLEST_SAVING or is_last:
                return self._reject(state, name, f"{name} saved no measurable energy: {change}")
            return None
        if math.log(now.seconds / was.seconds) > LARGEST_SLOWDOWN + doubt:
            return self._reject(state, name, f"{name} is slower: {change}")
        if name == "fp8":  # its saving is small enough for the switch itself to outweigh it
            steps = seen.mark.step - seen.precision_step
            usual = was.joules * (seen.precision_step - trial.mark.step) + now.joules * steps
            switching = max(0.0, seen.mark.joules - trial.mark.joules - usual)
            gain = (was.joules - now.joules) * (steps + estimate.steps_ahead(seen, now))
            change += f", and switching cost {format_energy(switching)}"
            if gain <= switching:
                text = f"{change}, more than the {format_energy(gain)} that all its steps save"
                return self._reject(state, name, f"{name} does not repay the switch: {text}")
        if self._gap.is_awaited and not is_last:
            return None
        if (gap := self._gap.ratio) is not None:
            change += f". On the same batches the loss changed by an estimated {gap:+.2%}"
        kept = Notice(f"precision_kept:{name}", f"{name} is kept: {change}.", False)
        return self._end_trial(state, state.precision, kept)

    def propose(self, state: State) -> Proposal | None:
        seen, estimate, round = state.seen, state.estimate, state.round
        if self._warm_up_joules is None and estimate.is_ready and estimate.sampler.is_past_warm_up:
            self._warm_up_joules = seen.mark.joules - seen.mark.step * estimate.step.joules
        if len(names := seen.precisions) < 2:
            return None
        lacks_baseline = 0 < self._loss.samples < BASELINE_LOSSES
        start = names.index(state.precision.name) if state.precision.name in names else 0
        left = (name for name in names[start + 1 :] if name not in self._useless | self._untried)
        name = None if self._has_failed else next(left, None)
        waiting = Proposal(may_help=bool(name), check_seconds=0.0 if lacks_baseline else math.inf)
        if self._trial and self._gap.is_awaited:
            waiting = replace(waiting, check_seconds=0.0, observe_seconds=0.0)
        is_switching = state.precision.name != estimate.precision
        if not (name and estimate.curve.windows) or self._trial or lacks_baseline or is_switching:
            return waiting
        if (reason := self._reason_to_try(state)) is None:
            fits = round and seen.goal.tries_fp8 and not _conflict_at_full_speed(state)
            return replace(waiting, notices=(_NOT_NEEDED,)) if fits else waiting
        if name == "fp8":
            if self._warm_up_joules is None:
                return waiting
            step = estimate.step
            most = BEST_FP8_SAVING * step.joules * estimate.steps_ahead(seen, step)
            if self._warm_up_joules > most:
                text = (
                    f"fp8 is not tried: warming up and compiling took "
                    f"{format_energy(self._warm_up_joules)} and may do so again, while the steps "
                    f"that are left could save {format_energy(most)} at most"
                )
                return self._give_up(state, name, text)
        self._above[name] = before = state.precision.name
        self._trial = PrecisionTrial(name, before, seen.mark, seen.newest_step, seen.time)
        choice = Choice(state.choice.level, state.choice.reason, self)
        if state.choice.probe_steps and round:
            held = "the best level so far, held while a precision is tried"
            choice = Choice(round.mix.main.level, held, self)
        text = (
            f"No loss is passed to step(), so nothing guards the switch to {name}. "
            "Pass loss= to have it undone if it harms the loss."
        )
        return Proposal(
            choice=choice,
            precision=PrecisionChoice(name, reason),
            notices=() if self._loss.samples else (Notice("precision_unguarded", text),),
        )

    def _reason_to_try(self, state: State) -> str | None:
        seen, estimate, round, goal = state.seen, state.estimate, state.round, state.seen.goal
        if round is None:
            is_endless = estimate.remaining_steps(seen) is None
            return "it may save energy" if goal.tries_fp8 and is_endless else None
        found = assess(round.outlook, estimate, round.mix, state.choice.is_new)
        if found.expected is not None and found.is_sure:
            means = "even at the best cap" if seen.lever else "with no way to cap"
            return f"{means}, {_describe(found.expected, state.seen.goal)}"
        if not goal.tries_fp8:
            return None
        if not goal.budget:
            return "it may save energy"
        conflict = _conflict_at_full_speed(state)
        is_sure = conflict and conflict.excess > found.doubt
        if conflict and is_sure:
            return f"at full speed, {_describe(conflict, state.seen.goal)}"
        return None

    def _end_trial(self, state: State, precision: PrecisionChoice, *notices: Notice) -> Proposal:
        self._trial, choice = None, state.choice
        released = Choice(choice.level, choice.reason) if choice.holder is self else None
        return Proposal(choice=released, precision=precision, notices=notices)

    def _reject(
        self, state: State, name: str, reason: str, key: str = "precision_useless"
    ) -> Proposal:
        self._useless.add(name)
        notice = Notice(f"{key}:{name}", f"{reason}.")
        return self._end_trial(state, PrecisionChoice(self._above.get(name), reason), notice)

    def _give_up(self, state: State, name: str, reason: str) -> Proposal:
        self._untried.add(name)
        back = PrecisionChoice(self._trial.before, reason) if self._trial else state.precision
        return self._end_trial(state, back, Notice(f"precision_unmeasured:{name}", f"{reason}."))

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


def _conflict_at_full_speed(state: State) -> Conflict | None:
    return (
        find_conflict(state.round.outlook, [state.estimate.curve.point(0)]) if state.round else None
    )


def _describe(conflict: Conflict, goal: Goal) -> str:
    if conflict.budget is not None:
        over = conflict.budget.amount.format(conflict.shortfall)
        return f"the run would be {over} over {name_budget(goal, conflict.budget.amount)}"
    return f"the run would miss its deadline by {format_duration(conflict.late_seconds)}"
