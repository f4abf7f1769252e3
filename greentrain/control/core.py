"""All that the lead decides. It has no clock and does no I/O, so the simulator drives it too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from greentrain.control.controller import Controller, Decision
from greentrain.control.guard.guard import Allocation, Guard
from greentrain.control.guard.warnings import warnings
from greentrain.control.policy import Setting
from greentrain.control.timing import (
    LONGEST_OBSERVE_SECONDS,
    OBSERVATIONS_LEFT,
    SHORTEST_CHECK_SECONDS,
    SHORTEST_OBSERVE_SECONDS,
)
from greentrain.control.types import NEVER_SECONDS, Observation, Orders, Plan

# So that the store and the lead stay lightly loaded, however large the job:
SECONDS_PER_NODE = 0.005  # between observations
SECONDS_PER_RANK = 0.002  # between checks
WAITING_RATIO = 0.2  # of the time between observations, while ranks wait for an answer
LONGEST_VERDICT_STEPS = 256  # it cannot be taken back, so a burst of quick steps must not fix more


class Core:
    """The controller decides, the guard has the last word, and the orders are written here."""

    def __init__(
        self,
        memory: Mapping[str, Any] | None = None,
        allocation: Allocation = Allocation(),  # noqa: B008 (it is immutable)
        catch: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`catch` makes the context that reports and swallows a failure of the controller."""
        self._ranks = allocation.ranks
        self._catch = catch
        self._guard = Guard(allocation)
        self._decision = Decision()
        self.controller = Controller(self._guard, memory)

    def plan(self, seen: Observation) -> Plan:
        self._guard.observe(seen)
        decision = None
        with self._catch("The controller"):
            decision = self.controller.decide(seen)
        decision = self._decision = decision or self._fallback(seen)
        ruling = self._guard.rule(seen, decision.dearest_step, decision.pause)
        observe_seconds, check_steps = self._cadence(seen, decision, ruling.seconds_left)
        orders = Orders(
            level=decision.setting.level,
            sharing=decision.setting.sharing,
            precision=decision.precision,
            last_step=ruling.last_step,
            stop=ruling.stop,
            seconds_left=min(ruling.seconds_left, NEVER_SECONDS),
            affordable_steps=decision.affordable_steps,
            resume_time=ruling.resume_time,
            check_steps=check_steps,
            observe_seconds=observe_seconds,
        )
        return Plan(
            orders=orders,
            level_reason=decision.level_reason,
            precision_reason=decision.precision_reason,
            stop_reason=ruling.reason,
            forecast=decision.forecast,
            notices=(*decision.notices, *warnings(seen, self._guard, observe_seconds)),
        )

    def _fallback(self, seen: Observation) -> Decision:
        """Without the controller, caps go back unless a power limit needs them."""
        was = self._decision
        return Decision(
            setting=Setting() if seen.goal.power_limit is None else was.setting,
            precision=was.precision,
            affordable_steps=was.affordable_steps,
            check_steps=LONGEST_VERDICT_STEPS,
        )

    def _cadence(
        self, seen: Observation, wanted: Decision, seconds_left: float
    ) -> tuple[float, int]:
        """Sooner than wanted if a stop is near, and later if the job is large."""
        shortest = max(SHORTEST_OBSERVE_SECONDS, SECONDS_PER_NODE * seen.per_second.node_seconds)
        longest = min(LONGEST_OBSERVE_SECONDS, seconds_left / OBSERVATIONS_LEFT)
        seconds = min(LONGEST_OBSERVE_SECONDS, max(shortest, min(longest, wanted.observe_seconds)))
        step, steps = self._guard.recent.step, 1
        if step is not None:
            fewest = int(SECONDS_PER_RANK * self._ranks / step.seconds)
            most = int(max(SHORTEST_CHECK_SECONDS, longest) / step.seconds)
            steps = max(1, fewest, min(wanted.check_steps, most))
        steps = min(steps, LONGEST_VERDICT_STEPS) if self._ranks > 1 else steps
        return (WAITING_RATIO * shortest if seen.is_waiting else seconds), steps
