"""The controller with a ceiling above it, and a level for each group of GPUs beneath it.

The controller proper still moves one level. Under a ceiling, its level 1 is the highest that the
ceiling allows. Where some GPUs have slack, its level is the mean over the GPUs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from greentrain.control.controller import Controller
from greentrain.control.cost import NOTHING
from greentrain.control.guard.guard import Guard
from greentrain.control.outlook import read_budgets, remaining_steps
from greentrain.control.policies.balancing.policy import Balancer
from greentrain.control.policies.power_limit import Ceiling
from greentrain.control.types import Balance, CurvePoint, Observation, Plan
from greentrain.core.energy import Lever
from greentrain.settings import Settings

CEILING_LOOK_SECONDS = 2.0


class Steering(Controller):
    def __init__(
        self,
        settings: Settings,
        deadline: float | None,
        guard: Guard,
        memory: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(dataclasses.replace(settings, power_limit=None), deadline, guard, memory)
        limit = settings.power_limit
        self._ceiling = None if limit is None else Ceiling(settings, limit)
        self._balancer = Balancer(settings, deadline, self._learner, self._planner, self._ceiling)
        self._top = 1.0
        self._level = 1.0  # the controller's own, in its latest plan
        self._top_reason = ""

    def plan(self, observation: Observation) -> Plan:
        ceiling, balancer = self._ceiling, self._balancer
        if ceiling is None and len(observation.gpus) < 2 and not balancer.is_active:
            return super().plan(observation)
        if ceiling is not None:
            ceiling.observe(observation, may_raise=balancer.search is None)
        is_stale = self._follow_ceiling(observation)
        is_stale |= balancer.observe(observation, self._steps_to_come(observation))
        is_stale |= self._follow_ceiling(observation)
        if is_stale:
            self._restful = NOTHING
        plan = super().plan(self._as_controller_sees(observation, is_stale))
        if balancer.consider(observation, self._steps_to_come(observation)):
            self._restful = NOTHING
        return self._as_nodes_see(plan)

    def memory(self) -> dict[str, Any]:
        """What was measured under shared levels would mislead an attempt on other GPUs."""
        memory, learner = super().memory(), self._learner
        if self._seen is not None:
            memory["doubtful_seconds"] = learner.savings.doubtful_seconds(learner.curve)
        if self._balancer.shares is not None:
            memory["points"] = memory["points"][:1]
        return memory

    def curve(self) -> tuple[CurvePoint, ...]:
        return tuple(replace(point, level=point.level * self._top) for point in super().curve())

    def balance(self) -> Balance | None:
        return self._balancer.summary()

    def _steps_to_come(self, seen: Observation) -> float:
        """The steps that are still to come; none if there is no telling."""
        step = self._learner.step
        if step is None:
            return 0.0
        remaining = remaining_steps(self._settings, seen, self._learner.sampler.tokens.per_step)
        if not remaining and self._ceiling is None:  # a limit is worth sharing however long the run
            return 0.0
        return min(1e9, self._steps_ahead(read_budgets(self._settings, seen), remaining, step))

    def _follow_ceiling(self, seen: Observation) -> bool:
        ceiling = self._ceiling
        if ceiling is None or ceiling.top == self._top:
            return False
        self._top, self._top_reason = ceiling.top, ceiling.reason
        self._balancer.move_top(self._top, self._lever(seen))
        return True

    def _lever(self, seen: Observation) -> Lever | None:
        lever, top = seen.lever, self._top
        if lever is None or top == 1:
            return lever
        return Lever(lever.kind, lever.found * top, min(1.0, lever.lowest_level / top))

    def _as_controller_sees(self, seen: Observation, is_stale: bool) -> Observation:
        if self._balancer.search is not None:
            return replace(seen, lever=self._lever(seen), level=self._planner.pacer.level)
        if self._top == 1 and not is_stale:
            return seen
        level = None if is_stale or seen.level is None else min(1.0, seen.level / self._top)
        return replace(seen, lever=self._lever(seen), level=level)

    def _as_nodes_see(self, plan: Plan) -> Plan:
        ceiling, balancer, own = self._ceiling, self._balancer, self._planner.pacer.level
        if own != self._level:
            self._level, self._top_reason = own, self._top_reason if own == 1 else ""
        level, sharing = balancer.orders(own * self._top)
        seconds = min(plan.orders.observe_seconds, balancer.observe_seconds)
        notices = plan.notices
        if ceiling is not None:
            seconds = min(seconds, CEILING_LOOK_SECONDS)
            notices, ceiling.notices = (*notices, *ceiling.notices), []
        return replace(
            plan,
            orders=replace(plan.orders, level=level, sharing=sharing, observe_seconds=seconds),
            level_reason=balancer.explain(self._top_reason or self._planner.level_reason),
            notices=notices,
        )
