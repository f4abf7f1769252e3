"""All that the lead decides: the controller plans, and the guard has the last word.

It has no clock and does no I/O, so the simulator drives the same code as the agent.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msgspec.structs import replace

from greentrain.control.controller import CALM_SECONDS, LOOKS
from greentrain.control.guard.guard import Allocation, Guard
from greentrain.control.guard.warnings import alarms
from greentrain.control.steering import Steering
from greentrain.control.types import Observation, Orders, Plan
from greentrain.settings import Settings

SHORTEST_SECONDS = 0.1  # between observations
# So that the store and the lead stay lightly loaded, however large the job:
SECONDS_PER_NODE = 0.005  # between observations
SECONDS_PER_RANK = 0.002  # between checks
WAITING_RATIO = 0.2  # of the time between observations, while ranks wait for an answer
# A verdict cannot be taken back, so a burst of quick steps must not fix a long one.
LONGEST_VERDICT_STEPS = 256


class Core:
    def __init__(
        self,
        settings: Settings,
        deadline: float | None = None,
        memory: Mapping[str, Any] | None = None,
        allocation: Allocation = Allocation(),  # noqa: B008 (it is immutable)
        catch: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`catch` makes the context that reports and swallows a failure of the controller."""
        self._settings = settings
        self._allocation = allocation
        self._catch = catch
        self._guard = Guard(settings, allocation)
        self._orders = Orders()
        self.controller = Steering(settings, deadline, self._guard, memory)

    def plan(self, seen: Observation) -> Plan:
        guard, controller = self._guard, self.controller
        guard.observe(seen)
        plan = planned = pause = None
        with self._catch("The controller"):
            plan, planned, pause = controller.plan(seen), controller.dearest_step, controller.pause
        plan = plan or self._fallback()
        ruling = guard.rule(seen, planned, pause)
        observe_seconds, check_steps = self._cadence(seen, plan.orders, ruling.seconds_left)
        self._orders = replace(
            plan.orders,
            last_step=ruling.last_step,
            stop=ruling.stop,
            resume_time=pause.resume_time if pause and ruling.stop == "pause" else None,
            seconds_left=min(ruling.seconds_left, 1e9),
            observe_seconds=observe_seconds,
            check_steps=check_steps,
        )
        warnings = (*alarms(self._settings, seen), *guard.warnings(seen, observe_seconds))
        return replace(
            plan, orders=self._orders, stop_reason=ruling.reason, notices=plan.notices + warnings
        )

    def _fallback(self) -> Plan:
        """Without the controller, caps go back unless a power limit needs them."""
        orders = replace(self._orders, observe_seconds=1.0, check_steps=LONGEST_VERDICT_STEPS)
        if self._settings.power_limit is None:
            orders = replace(orders, level=1.0, sharing=None)
        return Plan(orders=orders)

    def _cadence(self, seen: Observation, wanted: Orders, seconds_left: float) -> tuple[float, int]:
        """The seconds between observations and the steps between checks."""
        shortest = max(SHORTEST_SECONDS, SECONDS_PER_NODE * seen.per_second.node_seconds)
        calm = min(CALM_SECONDS, seconds_left / LOOKS)
        seconds = min(CALM_SECONDS, max(shortest, min(calm, wanted.observe_seconds)))
        step, ranks, steps = self._guard.recent.step, self._allocation.ranks, 1
        if step is not None:
            fewest = int(SECONDS_PER_RANK * ranks / step.seconds)
            steps = max(1, fewest, min(wanted.check_steps, int(max(0.05, calm) / step.seconds)))
        steps = min(steps, LONGEST_VERDICT_STEPS) if ranks > 1 else steps
        return (WAITING_RATIO * shortest if seen.is_waiting else seconds), steps
