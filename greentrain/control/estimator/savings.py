"""What the steps so far would have cost with nothing changed."""

from __future__ import annotations

import math

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.curve import Curve
from greentrain.control.estimator.kalman import LOG_TIME

SLOWDOWN_SIGMAS = 2.5  # of margin on a slowdown, so that its limit holds in 99 runs of 100


def slowdown_margin(curve: Curve, level: float) -> float:
    """A factor on a level's time that covers the error of its ratio to the time at level 1."""
    return math.exp(SLOWDOWN_SIGMAS * curve.gap_error(curve.index(level), 0, LOG_TIME))


def uncontrolled(curve: Curve, plain: Cost, level: float) -> Cost:
    """What a step at this level is set against. A cap that seems to speed things up is noise."""
    return plain * min(1.0, curve.cost_at(level).seconds / curve.cost(0).seconds)


class Savings:
    """Spending is kept by level, so that a better curve also corrects the past.

    `plain` is always what a step costs now at level 1, in the precision that the run began with.
    """

    def __init__(
        self, settled: Cost = NOTHING, step_seconds: float = 0.0, doubt: float = 0.0
    ) -> None:
        self.settled = settled  # saved under earlier curves; a slowdown is negative seconds
        self.step_seconds = step_seconds
        self._lasting_doubt = doubt  # in seconds, that no later measurement will clear
        self._by_level: dict[float, Cost] = {}

    def add(self, level: float, spent: Cost) -> None:
        level = round(level, 3)
        self._by_level[level] = self._by_level.get(level, NOTHING) + spent
        self.step_seconds += spent.seconds

    def add_known(self, spent: Cost, uncontrolled: Cost) -> None:
        self.settled += uncontrolled - spent
        self.step_seconds += spent.seconds

    def correct(self, saved: Cost, doubtful_seconds: float) -> None:
        self.settled += saved
        self._lasting_doubt += doubtful_seconds

    def total(self, curve: Curve, plain: Cost) -> Cost:
        saved = self.settled
        for level, spent in self._by_level.items():
            step, base = curve.cost_at(level), uncontrolled(curve, plain, level)
            saved += Cost(
                spent.seconds * (base.seconds / step.seconds - 1),
                spent.joules * (base.joules / step.joules - 1),
            )
        return saved

    def doubtful_seconds(self, curve: Curve) -> float:
        """How much more time than `total` says the lower levels may have lost."""
        return self._lasting_doubt + sum(
            spent.seconds * (1 - 1 / slowdown_margin(curve, level))
            for level, spent in self._by_level.items()
        )

    def settle(self, curve: Curve, plain: Cost) -> None:
        """The curve is about to stop describing the past, whose doubt then stays for good."""
        self._lasting_doubt = self.doubtful_seconds(curve)
        self.settled = self.total(curve, plain)
        self._by_level.clear()
