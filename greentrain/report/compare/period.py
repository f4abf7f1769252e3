"""The time between `--since` and `--until`, and the part of a run's spending that lies in it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.energy import add_known
from greentrain.core.errors import SettingError
from greentrain.core.formatting import format_time
from greentrain.report.compare.run_line import SUMMED_FIGURES, RunLine
from greentrain.report.model import Interval


class Period(Struct, frozen=True):
    """It includes `since`, and not `until`, so that neighbouring periods add up."""

    since: float = -math.inf
    until: float = math.inf

    def __post_init__(self) -> None:
        if self.until <= self.since:
            times = f"{format_time(self.since)} and {format_time(self.until)}"
            raise SettingError(f"--since must be before --until, but they are {times}")

    def __str__(self) -> str:
        """Such as "from 2027-01-01 00:00 UTC"; empty if it has no limit."""
        ends = (("from", self.since), ("until", self.until))
        return " ".join(f"{word} {format_time(time)}" for word, time in ends if math.isfinite(time))

    def share(self, start: float, end: float) -> float:
        """Of the time from `start` to `end`."""
        if end <= start:
            return float(self.since <= start < self.until)
        return max(0.0, min(end, self.until) - max(start, self.since)) / (end - start)

    def share_of(self, part: RunLine) -> float:
        """One without a date lies only in the period that has no limits."""
        if part.start_time is None or part.end_time is None:
            return float(self == Period())
        return self.share(part.start_time, part.end_time)


def within(part: RunLine, period: Period, rows: Sequence[Interval] = ()) -> RunLine:
    """What `part` spent in the period: by the `rows` of its attempt, or else evenly over time."""
    if (evenly := period.share_of(part)) == 1 or part.start_time is None or part.end_time is None:
        return part
    inside = [period.share(row.start_time, row.end_time) for row in rows]

    def share(values: Sequence[float]) -> float:
        whole = sum(values)
        return sum(a * b for a, b in zip(values, inside, strict=False)) / whole if whole else evenly

    # The first row's own steps are not known, and are taken to be none: it is the start-up.
    steps = share([max(0, b.step - a.step) for a, b in pairwise([*rows[:1], *rows])])
    facility = share([row.facility_joules for row in rows])
    shares = dict.fromkeys(("steps", "tokens", "samples"), steps) | {
        "facility_joules": facility,
        "failed_joules": facility,
        "it_joules": share([add_known((row.gpu_joules, row.host_joules)) or 0.0 for row in rows]),
        "operational_grams": share([row.grams for row in rows]),
    }
    values = {name: getattr(part, name) for name in SUMMED_FIGURES}
    return replace(
        part,
        start_time=max(part.start_time, period.since),
        end_time=min(part.end_time, period.until),
        **{name: value and value * shares.get(name, evenly) for name, value in values.items()},
    )
