"""Deciding when a conflict between the user's wishes is sure enough to act on, and to announce."""

from __future__ import annotations

from msgspec import Struct

from greentrain.control import messages as wording
from greentrain.control.estimator.curve import Curve
from greentrain.control.forecast import Conflict, find_conflict
from greentrain.control.mixing import Point
from greentrain.control.outlook import Outlook
from greentrain.control.types import Notice
from greentrain.settings import Settings

EARLY_SHARE = 0.025  # of the attempt: from here on, the user hears of a conflict without delay
UNMEASURED_DOUBT = 0.1  # of the cost at a level that has not been tried
SPARE_STEPS = 1.5  # a plan keeps about this many in hand beyond what the guard insists on
MAX_ROUNDS = 3


class Assessment(Struct, frozen=True):
    outlook: Outlook
    points: list[Point]  # those measured
    doubt: float
    exploring: bool
    measured: Conflict | None
    expected: Conflict | None  # counting on the levels that are still to be tried

    @property
    def is_early(self) -> bool:
        done = self.outlook.seen.mark.step
        return done < EARLY_SHARE * (done + self.outlook.remaining)

    @property
    def is_sure(self) -> bool:
        """That no cap will help; without waiting for every probe, if it is plain that none can."""
        if self.expected is None or (self.exploring and self.is_early):
            return False
        doubt = self.doubt + UNMEASURED_DOUBT * self.exploring
        return self.expected.excess > doubt + SPARE_STEPS / self.outlook.remaining


def expected_points(curve: Curve) -> list[Point]:
    return [Point(level, curve.cost(index)) for index, level in enumerate(curve.levels)]


def assess(
    outlook: Outlook, curve: Curve, points: list[Point], doubt: float, exploring: bool
) -> Assessment:
    measured = expected = find_conflict(outlook, points)
    if exploring and measured is not None:
        expected = find_conflict(outlook, expected_points(curve))
    return Assessment(outlook, points, doubt, exploring, measured, expected)


class Adviser:
    """Announces each conflict once, and again only if it went away in between."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._announced: set[str] = set()
        self._provisional = False
        self._round = 0

    def announce(self, state: Assessment, end_step: int) -> list[Notice]:
        if state.measured is None or state.expected is None:
            return []
        outlook, conflict = state.outlook, state.measured
        kind = "budget_short" if state.expected.budget else "deadline_missed"
        if kind == "budget_short" and self._provisional and not state.exploring:
            self._provisional = False
            text = wording.closer_notice(self._settings, outlook, conflict, state.doubt, end_step)
            return [Notice(self._key("budget_needed"), text)]
        if kind in self._announced or (conflict.budget and not state.expected.budget):
            return []
        self._announced.add(kind)
        if kind == "budget_short":
            self._provisional = state.exploring
            end = None if state.exploring else end_step
            text = wording.budget_notice(self._settings, outlook, conflict, state.doubt, end)
        else:
            text = wording.deadline_notice(
                self._settings, outlook, conflict, state.doubt, state.points
            )
        return [Notice(self._key(kind), text)]

    def hint(self, state: Assessment) -> list[Notice]:
        """Say that it is close, while there is time to do something about it."""
        budget = state.measured and state.measured.budget
        is_timely = not state.is_early and state.outlook.remaining > state.outlook.seen.mark.step
        if not budget or not is_timely or state.exploring or self._announced:
            return []
        return [wording.tight_notice(budget)]

    def withdraw(self, state: Assessment) -> list[Notice]:
        if not self._announced or self._round >= MAX_ROUNDS:
            return []
        dearer = [Point(point.level, point.step * (1 + state.doubt)) for point in state.points]
        if find_conflict(state.outlook, dearer):
            return []
        notice = Notice(self._key("fits_again"), "The run now fits after all.", warning=False)
        self._announced.clear()
        self._provisional = False
        self._round += 1
        return [notice]

    def _key(self, kind: str) -> str:
        return f"{kind}:{self._round + 1}" if self._round else kind
