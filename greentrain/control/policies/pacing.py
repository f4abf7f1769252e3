"""Pacing: of the two levels in the best mix, run the one whose turn it is."""

from __future__ import annotations

from greentrain.control.estimator.curve import Curve
from greentrain.control.messages import name_level
from greentrain.control.mixing import Mix
from greentrain.control.policy import Choice, Policy, Proposal, Round, State
from greentrain.core.formatting import percent

# The level that leaves more room under the limit runs first, until it is owed this share of the
# remaining steps, and again once it is owed the larger share. So the changes of level stay few.
LEAVE_SPARE_SHARE = 0.05
RETURN_SPARE_SHARE = 0.25
# Time that is not worth a change of level: in steps, plus a share of the steps done.
NEGLIGIBLE_LOSS = (0.2, 0.0001)


class Pacing(Policy):
    """Keeps the budget in the least time, or a limit on time with the least energy."""

    def propose(self, state: State) -> Proposal | None:
        round, level, curve = state.round, state.choice.level, state.estimate.curve
        if round is None or not state.seen.goal.is_paced or _is_good_enough(state, round):
            return None
        mix = round.mix
        threshold = LEAVE_SPARE_SHARE if level == mix.spare.level else RETURN_SPARE_SHARE
        wanted = (mix.spare if mix.spare_share > threshold else mix.tight).level
        # A change would cut the open window short, so only a move to safety is made at once.
        can_wait = not round.has_learned and curve.windows
        if wanted == level or (can_wait and _is_bolder(mix, curve, level, wanted)):
            return None
        return Proposal(choice=Choice(wanted, _reason(state, mix, wanted)))


def _is_good_enough(state: State, round: Round) -> bool:
    """Whether the present level fits the budgets, and the mix would win next to no time."""
    mix, outlook, level = round.mix, round.outlook, state.choice.level
    needs_no_cap = mix.feasible and mix.tight == mix.spare and mix.tight.level == 1
    if not outlook.budgets or needs_no_cap or level in state.estimate.refused:
        return False
    step = state.estimate.curve.cost_at(level)
    lost_steps = (step.seconds / mix.step.seconds - 1) * outlook.remaining
    fits = all(limit.allows(step) for limit in mix.limits)
    return fits and lost_steps < NEGLIGIBLE_LOSS[0] + NEGLIGIBLE_LOSS[1] * outlook.seen.mark.step


def _is_bolder(mix: Mix, curve: Curve, level: float, new_level: float) -> bool:
    more = curve.cost_at(new_level) - curve.cost_at(level)
    return mix.feasible and any(limit.rate.of(more) > 0 for limit in mix.limits)


def _reason(state: State, mix: Mix, level: float) -> str:
    goal, lever = state.seen.goal, state.estimate.lever
    limits = ["the deadline"] * (goal.deadline is not None)
    if goal.max_slowdown is not None:
        limits.append(f"a slowdown of {percent(goal.max_slowdown, 2)}")
    within = " and ".join(map(str, goal.budget or limits))
    within = f"the budget of {within}" if goal.budget else within
    within = "what the allowance has left for the run" if goal.allowance else within
    name = name_level(lever, level)
    if not mix.feasible:
        return f"{name} comes closest to {within}"
    is_spare = level == mix.spare.level
    share = mix.spare_share if is_spare else 1 - mix.spare_share
    if share < 1 - LEAVE_SPARE_SHARE:
        other = name_level(lever, (mix.tight if is_spare else mix.spare).level)
        name += f" for {share:.0%} of the remaining steps, and {other} for the rest,"
    best = "fastest" if goal.budget else "most frugal"
    return f"{name} is the {best} way to stay within {within}"
