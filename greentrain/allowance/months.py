"""Calendar months in UTC, so that runs in any time zone agree on them."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timezone

from greentrain.core.formatting import utc


def month_of(time: float) -> str:
    moment = utc(time)
    return f"{moment.year}-{moment.month:02d}"


def month_span(time: float) -> tuple[float, float]:
    """When the month of `time` begins, and when the next one does."""
    moment = utc(time)
    year, month = divmod(moment.year * 12 + moment.month, 12)
    return (
        datetime(moment.year, moment.month, 1, tzinfo=timezone.utc).timestamp(),
        datetime(year, month + 1, 1, tzinfo=timezone.utc).timestamp(),
    )


def month_shares(start: float, end: float) -> Iterator[tuple[float, float]]:
    """A time in each month of a stretch that is shorter than a month, and that month's share."""
    turn = month_span(start)[1]
    if end <= turn:
        yield max(start, (start + end) / 2), 1.0
    else:
        yield (start + turn) / 2, (turn - start) / (end - start)
        yield (turn + end) / 2, (end - turn) / (end - start)
