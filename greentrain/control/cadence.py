"""How often the controller looks at the run, and how often it plans."""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec.structs import replace

from greentrain.control.cost import NOTHING, Cost, read_budgets, steps_paid_for
from greentrain.control.policy import Proposal, State
from greentrain.control.timing import (
    LONGEST_OBSERVE_SECONDS,
    LONGEST_VERDICT_STEPS,
    OBSERVATIONS_LEFT,
    SHORTEST_OBSERVE_SECONDS,
)
from greentrain.control.types import Observation, Orders

SHORTEST_CHECK_SECONDS = 0.05  # a check costs each rank a call to the store
SAMPLES_PER_WINDOW = 6  # enough to tell a stall from the steps around it
ROUNDS_LEFT = 25  # at least, in the steps that are left
EARLY_RATIO = 0.95  # of the time asked for: an observation that comes this early still counts
FIRST_STEP_SHARE = 0.01  # of the wait so far, between observations: a slow start needs few
# So that the store and the lead stay lightly loaded, however large the job:
SECONDS_PER_NODE = 0.005  # between observations
SECONDS_PER_RANK = 0.0016  # between checks: 5 s at 3,072 ranks, for a stop within 10 s
WAITING_RATIO = 0.2  # of the time between observations, while ranks wait for an answer


class Cadence:
    """Observations, checks and rounds of planning all quicken as the end comes near."""

    def __init__(self) -> None:
        self.dearest_step: Cost | None = None
        self._seen: Observation | None = None  # the latest that was news
        self._level: float | None = None
        self._quiet = NOTHING  # what may be spent before the next one is
        self._observe_seconds = 0.0
        self._planned: Observation | None = None  # in the latest round
        self._due_step = self._due_time = 0.0

    def is_news(self, now: Observation, level: float | None) -> bool:
        """Far from any limit, a few more steps change nothing, and the plan in force is safe."""
        was, was_level = self._seen, self._level
        if (
            was is not None
            and now.time - was.time < self._quiet.seconds
            and now.spent.joules - was.spent.joules <= self._quiet.joules
            and now.steps_done - now.mark.step == was.steps_done - was.mark.step
            and now.newest_step < self._due_step
            and level is not None
            and (level, now.lever, now.per_joule) == (was_level, was.lever, was.per_joule)
            and (now.precision, now.precisions) == (was.precision, was.precisions)
            and (now.loss == was.loss or len(now.precisions) < 2)
            and (now.phases, now.goal) == (was.phases, was.goal)
            and now.ahead is was.ahead
        ):
            return False
        self._seen, self._level = now, level
        return True

    def is_due(self, seen: Observation) -> bool:
        """Whether to plan, although nothing new has been learned."""
        was = self._planned
        is_changed = was is None or seen.ahead is not was.ahead or seen.goal != was.goal
        return is_changed or seen.mark.step >= self._due_step or seen.time >= self._due_time

    def planned(self, state: State, steps_ahead: float) -> None:
        seen, estimate = state.seen, state.estimate
        steps = max(1.0, min(2 * estimate.window_steps, steps_ahead / ROUNDS_LEFT))
        self._planned, self._due_step = seen, seen.mark.step + steps
        self._due_time = seen.time + max(1.0, 2 * steps * estimate.step.seconds)

    def update(self, state: State, is_probing: bool) -> None:
        estimate, choice, self._quiet = state.estimate, state.choice, NOTHING
        step = self.dearest_step = estimate.dearest_step(choice.level, state.precision.name)
        if step is None:
            self._observe_seconds = min(1.0, FIRST_STEP_SHARE * estimate.sampler.since_mark.seconds)
            return
        steps = min(
            estimate.steps_ahead(state.seen, step) / OBSERVATIONS_LEFT,
            estimate.window_steps / SAMPLES_PER_WINDOW,
        )
        if is_probing or (choice.is_trial and not choice.by_group) or not estimate.curve.windows:
            steps /= 2  # a measurement is awaited
        elif steps > 2:
            paid_for = steps_paid_for(read_budgets(state.seen), step)
            self._quiet = step * (EARLY_RATIO * min(steps, paid_for / OBSERVATIONS_LEFT))
        self._observe_seconds = min(LONGEST_OBSERVE_SECONDS, steps * step.seconds)

    def wanted(self, proposals: Sequence[Proposal]) -> tuple[float, int]:
        """The seconds until the next observation, and the steps between checks."""
        observe = check = self._observe_seconds
        for proposal in proposals:
            observe = min(observe, proposal.observe_seconds)
            check = min(check, proposal.check_seconds)
        step_seconds = self.dearest_step.seconds if self.dearest_step else math.inf
        return observe, int(max(SHORTEST_CHECK_SECONDS, check) / step_seconds)


def bounded(wanted: Orders, seen: Observation, step: Cost | None, ranks: int) -> Orders:
    """Observations and checks come sooner if a stop is near, and later if the job is large."""
    shortest = max(SHORTEST_OBSERVE_SECONDS, SECONDS_PER_NODE * seen.per_second.node_seconds)
    longest = min(LONGEST_OBSERVE_SECONDS, wanted.seconds_left / OBSERVATIONS_LEFT)
    seconds = min(LONGEST_OBSERVE_SECONDS, max(shortest, min(longest, wanted.observe_seconds)))
    seconds, steps = WAITING_RATIO * shortest if seen.is_waiting else seconds, 1
    if step is not None:
        fewest = int(SECONDS_PER_RANK * ranks / step.seconds)
        most = int(max(SHORTEST_CHECK_SECONDS, longest) / step.seconds)
        steps = max(1, fewest, min(wanted.check_steps, most))
    steps = min(steps, LONGEST_VERDICT_STEPS) if ranks > 1 else steps
    return replace(wanted, observe_seconds=seconds, check_steps=steps)
