"""Verdicts: the orders that all ranks must follow from the same step on.

Each verdict names the step at which the next takes over, so they form one chain. A rank fixes
verdict k+1 once it is half-way through verdict k, from the newest orders it can see. A verdict
that allows no step holds the ranks where they are, until the guard allows more or stops the run.
"""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.timing import (
    LONGEST_OBSERVE_SECONDS,
    LONGEST_VERDICT_STEPS,
    OBSERVATIONS_LEFT,
)
from greentrain.control.types import NEVER_SECONDS, Cooldown, Orders, StopReason

LONGEST_SHARE = 0.25  # of the way to the last step, that a verdict may cover: it is irrevocable
NEAR_STEPS = 8  # from the last step, where a higher one is always followed, so that none waits
FETCHES_PER_VERDICT = 4  # the next is fetched in its second half, with as much again to spare
SHORTEST_STEP_SECONDS = 1e-3  # quicker steps are taken for a burst


class Verdict(Struct, frozen=True):
    """Carries the whole state, so a rank that hears nothing more can keep following it."""

    index: int
    step: int  # it takes effect when this step has ended
    next_step: int
    precision: str | None = None
    last_step: int | None = None
    affordable_steps: int | None = None
    resume_time: float | None = None
    stop: StopReason | None = None
    skips_phases: bool = False
    cooldown: Cooldown | None = None

    @property
    def fetch_step(self) -> int:
        """The step after which the next verdict is fixed: late, but with time left to fetch it."""
        return (self.step + self.next_step) // 2

    def holds_at(self, step: int) -> bool:
        return self.stop is None and self.last_step is not None and step >= self.last_step


BEFORE_FIRST = Verdict(index=-1, step=-1, next_step=0)


def next_verdict(previous: Verdict, orders: Orders) -> Verdict:
    step = previous.next_step
    last_step = _last_step(previous.last_step, orders.last_step, step)
    # At most doubling keeps a few fast steps from committing the ranks to a long stretch.
    span = max(1, min(orders.check_steps, 2 * (previous.next_step - previous.step)))
    if last_step is not None:
        longest = max(1, int(LONGEST_SHARE * (last_step - step)))
        span = min(span, longest) if last_step > step else 0
    return Verdict(
        index=previous.index + 1,
        step=step,
        next_step=step + span,
        precision=orders.precision,
        last_step=last_step,
        affordable_steps=orders.affordable_steps,
        resume_time=orders.resume_time,
        stop=orders.stop,
        skips_phases=orders.skips_phases,
        cooldown=orders.cooldown,
    )


def at_stores_pace(orders: Orders, fetch_seconds: float, step_seconds: float) -> Orders:
    """Without a budget, verdicts last so long that a slow store makes no rank wait for the next."""
    if orders.last_step is not None:
        return orders
    step_seconds = max(SHORTEST_STEP_SECONDS, step_seconds)
    steps = FETCHES_PER_VERDICT * fetch_seconds / step_seconds
    if orders.seconds_left < NEVER_SECONDS:  # the stop for a time limit must not come late
        longest = min(LONGEST_OBSERVE_SECONDS, orders.seconds_left / OBSERVATIONS_LEFT)
        steps = min(steps, longest / step_seconds, LONGEST_VERDICT_STEPS)
    return replace(orders, check_steps=max(orders.check_steps, int(steps)))


def is_answer(previous: Verdict, orders: Orders) -> bool:
    """Whether a verdict can follow. After one that holds the ranks, the orders must say more."""
    step = previous.next_step
    allows_more = orders.last_step is None or orders.last_step > step
    return previous.stop is None and (previous.step < step or allows_more or bool(orders.stop))


def _last_step(current: int | None, offered: int | None, step: int) -> int | None:
    """Follow a lower limit at once, and a higher one only when the current one comes near.

    If the store dies while a verdict is half delivered, ranks are left following two neighbouring
    verdicts. They still stop together as long as the limit did not change between those two.
    """
    if offered is None or current is None or offered <= current:
        return offered
    return offered if current - step <= max(NEAR_STEPS, (offered - step) // 2) else current
