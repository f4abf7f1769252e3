"""The controller: learn from observations, and plan now and then."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from greentrain.control.cost import Budget, Cost
from greentrain.control.ending import steps_paid_for
from greentrain.control.estimator.estimator import Learner
from greentrain.control.estimator.memory import Memory, known_points, read_memory
from greentrain.control.guard.guard import Guard
from greentrain.control.outlook import read_budgets, remaining_steps
from greentrain.control.planner import Planner
from greentrain.control.types import CurvePoint, Observation, Orders, Pause, Plan
from greentrain.core.energy import RatesAhead
from greentrain.settings import Settings

CALM_SECONDS = 5.0  # between observations, and between checks, when the end is far away
LOOKS = 40  # observations, at least, in the time that is left
SAMPLES_PER_WINDOW = 6


class Controller:
    def __init__(
        self,
        settings: Settings,
        deadline: float | None,
        guard: Guard,
        memory: Mapping[str, Any] | None,
    ) -> None:
        self._settings = settings
        self._memory = read_memory(memory)
        self._learner = Learner(guard.phases)
        # Haste can fit a short run into its budget, but under a limit on time it breaks the limit.
        self._learner.is_patient = not settings.budget
        self._planner = Planner(settings, deadline, self._learner, guard)
        self._seen: Observation | None = None  # the latest that was looked at closely
        self._plan = Plan(orders=Orders())
        self.dearest_step: Cost | None = None  # that the plan may lead to
        self._window_steps = 0.0
        self._replan_step = 0.0
        self._replan_time = 0.0
        self._ahead: RatesAhead | None = None
        self._restful = Cost()  # how much may be spent before the plan needs another look

    def plan(self, observation: Observation) -> Plan:
        if self._seen is None:
            self._begin(observation)
        elif self._is_uneventful(self._seen, observation):
            return self._plan
        self._seen = observation
        budgets = read_budgets(self._settings, observation)
        remaining = self._update(observation, budgets)
        plan = self._make_plan(observation, budgets, remaining)
        self._plan = replace(plan, notices=()) if plan.notices else plan
        return plan

    @property
    def pause(self) -> Pause | None:
        """The one that it proposes."""
        return self._planner.shifter.pause

    def memory(self) -> dict[str, Any]:
        learner, seen, memory = self._learner, self._seen, self._memory
        if seen is not None:
            memory = Memory(
                spent_joules=seen.spent.joules,
                gpus=seen.per_second.gpu_seconds or memory.gpus,
                lever=learner.lever,
                points=list(known_points(learner.curves[None])),
                saved=learner.saved,
                step_seconds=learner.savings.step_seconds,
                step_tokens=learner.sampler.tokens.per_step or memory.step_tokens,
                checkpoint=learner.phases.checkpoint,
                checkpoint_step=learner.phases.checkpoint_step,
                useless_precisions=sorted(self._planner.precision.useless),
                precision_failed=self._planner.precision.failed,
            )
        stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(memory))
        return stored

    def curve(self) -> tuple[CurvePoint, ...]:
        seen = self._seen
        first = next(iter(seen.precisions), seen.precision) if seen else None
        return tuple(
            CurvePoint(point.level, name or first, point.seconds, point.joules, point.steps)
            for name, curve in self._learner.curves.items()
            for point in known_points(curve)
        )

    def _begin(self, first: Observation) -> None:
        if not self._memory.belongs_to(first):
            self._memory = Memory()
        self._learner.recall(self._memory, first)
        self._planner.precision.useless = set(self._memory.useless_precisions)
        self._planner.precision.failed = self._memory.precision_failed

    def _is_uneventful(self, was: Observation, now: Observation) -> bool:
        """Far from any limit, a few more steps change nothing, and the plan in force is safe."""
        return (
            now.time - was.time < self._restful.seconds
            and now.spent.joules - was.spent.joules <= self._restful.joules
            and now.steps_done - now.mark.step == was.steps_done - was.mark.step
            and now.newest_step < self._replan_step
            and (now.level, now.lever, now.per_joule) == (was.level, was.lever, was.per_joule)
            and (now.precision, now.precisions) == (was.precision, was.precisions)
            and (now.loss == was.loss or len(now.precisions) < 2)
            and now.phases == was.phases
            and now.ahead is was.ahead
        )

    def _update(self, seen: Observation, budgets: list[Budget]) -> float | None:
        """Learn, and plan again if that is due. Returns the steps that remain."""
        learner, planner = self._learner, self._planner
        planner.precision.observe(seen, learner.phases.checkpoint_step)
        learner.observe(seen, planner.precision.running(seen))
        planner.watch_level(seen)
        tokens = learner.sampler.tokens.per_step or self._memory.step_tokens
        remaining = remaining_steps(self._settings, seen, tokens)
        if not learner.curve.windows:
            self._size_windows(seen, budgets, remaining)
        window = learner.sampler.take_window(self._window_steps)
        if window is not None:
            learner.learn(window)
        is_due = seen.mark.step >= self._replan_step or seen.time >= self._replan_time
        is_due |= seen.ahead is not self._ahead
        self._ahead = seen.ahead
        if (window is not None or is_due) and (step := learner.step) is not None:
            planner.replan(seen, remaining, step, learned=window is not None)
            ahead = self._size_windows(seen, budgets, remaining)
            steps = max(1.0, min(2 * self._window_steps, ahead / 25))
            self._replan_step = seen.mark.step + steps
            self._replan_time = seen.time + max(1.0, 2 * steps * step.seconds)
        return remaining

    def _size_windows(
        self, seen: Observation, budgets: list[Budget], remaining: float | None
    ) -> float:
        """Returns how many steps lie ahead."""
        learner, probe = self._learner, self._planner.pacer.probe
        step = learner.step or learner.sampler.recent_step
        if step is None:
            return math.inf
        ahead = min(self._steps_ahead(budgets, remaining, step), 1e9)
        learner.run_steps = max(1.0, seen.mark.step + ahead)
        shortest = learner.prospect(ahead).shortest
        if probe is not None:
            self._window_steps = probe.steps
        elif not learner.curve.windows:
            self._window_steps = max(shortest, min(learner.run_steps / 400, 20.0))
        else:
            longest = max(72.0, 120 / step.seconds)
            self._window_steps = max(shortest, min(learner.run_steps / 100, ahead / 20, longest))
        return ahead

    def _steps_ahead(self, budgets: list[Budget], remaining: float | None, step: Cost) -> float:
        stops = self._settings.on_exhausted == "stop"
        return min(remaining or math.inf, steps_paid_for(budgets, step) if stops else math.inf)

    def _make_plan(self, seen: Observation, budgets: list[Budget], remaining: float | None) -> Plan:
        planner = self._planner
        step = self.dearest_step = planner.dearest_step()
        observe_seconds, check_steps = self._set_cadence(seen, budgets, remaining, step)
        orders = Orders(
            level=planner.pacer.level,
            precision=planner.precision.order(seen),
            affordable_steps=planner.affordable_steps,
            check_steps=check_steps,
            observe_seconds=observe_seconds,
        )
        return Plan(
            orders=orders,
            level_reason=planner.level_reason,
            precision_reason=planner.precision.reason,
            forecast=planner.forecast,
            notices=tuple(planner.take_notices()),
        )

    def _set_cadence(
        self, seen: Observation, budgets: list[Budget], remaining: float | None, step: Cost | None
    ) -> tuple[float, int]:
        """The seconds between observations and the steps between checks. Both shrink at the end."""
        planner, self._restful = self._planner, Cost()
        if step is None:
            return min(1.0, max(0.1, self._learner.sampler.since_mark.seconds / 100)), 1
        steps = min(
            self._steps_ahead(budgets, remaining, step) / LOOKS,
            self._window_steps / SAMPLES_PER_WINDOW,
        )
        if planner.pacer.probe or planner.precision.trial or not self._learner.curve.windows:
            steps /= 2
        elif steps > 2:
            self._restful = step * (0.95 * min(steps, steps_paid_for(budgets, step) / LOOKS))
        seconds = min(CALM_SECONDS, steps * step.seconds)
        wants_losses = planner.precision.lacks_baseline and len(seen.precisions) > 1
        check_seconds = 0.05 if wants_losses else max(0.05, seconds)
        return max(0.1, seconds), max(1, int(check_seconds / step.seconds))
