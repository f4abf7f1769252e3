"""How much a run gets. It does no I/O, and each limited dimension is treated alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from greentrain.allowance.books import GOOD_FOR_SECONDS, Books, period_of, plus, reserved
from greentrain.allowance.months import month_shares, month_span
from greentrain.allowance.records import MAX_FIGURE, ZERO, Claim, Vector, place, vector
from greentrain.allowance.types import Need, Terms
from greentrain.core.units import DAY

# A slice is what a run can train on out of sight, and what stays held if it vanishes.
SLICE_SECONDS = 600.0
OPENING_SECONDS = 30.0  # of a draw that is still a guess
FEWEST_SHARES = 16  # a slice is at most this part of what is left,
SHARES_PER_RUN = 4  # and all slices together at most this part
_SPARE_SHARE = 0.25  # of what a run must hold, that it gets on top even near the end
RENEW_SECONDS = 10.0
RENEWALS_PER_SECOND = 8.0  # of all runs together, beyond which each renews less often
_SHORTEST_RENEW_SECONDS = 0.5
EARMARK_MARGIN = 1.1  # forecasts err
EARMARK_SLACK = 1.25  # a run that seemed able to finish keeps its place up to this shortfall
_SILENT_RENEWALS = 3
_SKEW_SECONDS = 60.0


class Grant(NamedTuple):
    """Amounts from now on."""

    held: Vector
    most: Vector  # that it could be given now
    expected: Vector
    earmark: Vector | None
    is_last: bool
    renew_seconds: float


def is_silent(claim: Claim, now: float) -> bool:
    allowed = _SILENT_RENEWALS * claim.renew_seconds + _SKEW_SECONDS
    return claim.evidence is not None or abs(now - claim.time) > allowed


def counted_in(claims: Sequence[Claim], terms: Terms, time: float) -> Sequence[Claim]:
    """Those whose slices may be spent in the period of `time`."""
    if not terms.per_month:
        return claims
    start, end = month_span(time)
    return [claim for claim in claims if claim.time < end and claim.good_until >= start]


def decide(
    books: Books, terms: Terms, own: str, need: Need, now: float, keep: bool, given: Vector | None
) -> Grant:
    """`books` include `need.spent`. With `keep`, the limit that was last `given` stays."""
    running = list(books.running())
    mine = books.claims.get(own)
    arrival = next((n for n, claim in enumerate(running) if claim is mine), len(running))
    earlier, later = running[:arrival], running[arrival + 1 :]
    rate, least = vector(need.per_second), vector(need.least)
    free = _free(books, terms, earlier + later, now)
    room = {index: value - _earmarked(earlier, index, now) for index, value in free.items()}

    earmark = None
    if need.to_finish is not None:
        rest = _in_this_period(vector(need.to_finish), rate, least, terms, now)
        slack = EARMARK_SLACK if mine and mine.earmark else 1.0
        if all(rest[index] <= slack * value for index, value in room.items()):
            earmark = tuple(min(EARMARK_MARGIN * value, MAX_FIGURE) for value in rest)
        else:  # it will be cut anyway, so it yields to all that can finish
            room = {index: value - _earmarked(later, index, now) for index, value in room.items()}

    kept = _still_held(mine, terms, books, earlier + later, now) if mine else ZERO
    if mine and given:
        kept = tuple(map(min, kept, plus(given, mine.spent, -1.0)))
    else:  # a claim that this process was never granted may be one that did not fit
        kept = tuple(max(0.0, min(held, free.get(n, held))) for n, held in enumerate(kept))
    silent = [claim for claim in earlier + later if is_silent(claim, now)]
    live = len(earlier) + len(later) - len(silent) + 1
    if not keep:  # an equal part of what is left, in whatever order the runs hear of it
        part = {n: value / live for n, value in _free(books, terms, silent, now).items()}
        kept = tuple(min(held, max(low, part.get(n, held))) for n, (held, low) in _by(kept, least))
    most = tuple(max(held, room.get(n, MAX_FIGURE), 0.0) for n, held in enumerate(kept))
    is_last = any(most[index] <= least[index] for index in room)

    shares = max(FEWEST_SHARES, SHARES_PER_RUN * live)
    seconds = SLICE_SECONDS if given else OPENING_SECONDS
    seconds = min([seconds, *(most[n] / shares / rate[n] for n in room if rate[n])])
    held = []
    for index, (draw, low) in _by(rate, least):
        wanted = (
            low + max(_SPARE_SHARE * low, draw * seconds) or most[index] / shares / SLICE_SECONDS
        )
        needless = max(wanted, 2 * (low + draw * SLICE_SECONDS))
        held.append(min(most[index], max(0.0 if is_last else wanted, min(kept[index], needless))))

    renew = min(max(RENEW_SECONDS, live / RENEWALS_PER_SECOND), SLICE_SECONDS / 3)
    if terms.per_month:  # so that each month gets its own part
        renew = min(renew, month_span(now)[1] - now)
    renew = max(_SHORTEST_RENEW_SECONDS, min(renew, seconds / 2))
    expected = _with_later_months(most, rate, terms, need, now)
    return Grant(tuple(held), most, expected, earmark, is_last, renew)


def _by(first: Vector, second: Vector) -> enumerate[tuple[float, float]]:
    return enumerate(zip(first, second, strict=True))


def _free(books: Books, terms: Terms, others: Sequence[Claim], now: float) -> dict[int, float]:
    """By limited dimension: neither spent nor held by others, in any month that a slice is in."""
    by_month = [_free_in(books, terms, others, time) for time in _months_ahead(terms, now)]
    return {index: min(free[index] for free in by_month) for index in by_month[0]}


def _months_ahead(terms: Terms, now: float) -> list[float]:
    end = now + GOOD_FOR_SECONDS if terms.per_month else now
    return [time for time, _ in month_shares(now, end)]


def _free_in(books: Books, terms: Terms, others: Sequence[Claim], time: float) -> dict[int, float]:
    spent, claims = books.total(period_of(terms, time)), counted_in(others, terms, time)
    budgets = {place(amount): amount.value for amount in terms.budget}
    return {n: budget - spent[n] - reserved(claims, n) for n, budget in budgets.items()}


def _still_held(
    mine: Claim, terms: Terms, books: Books, others: Sequence[Claim], now: float
) -> Vector:
    """In a month that the run's slice did not reach, others may have been given it."""
    held = mine.held
    for time in _months_ahead(terms, now):
        if not counted_in([mine], terms, time):
            free = _free_in(books, terms, others, time)
            held = tuple(max(0.0, min(part, free.get(n, part))) for n, part in enumerate(held))
    return held


def _earmarked(claims: Sequence[Claim], index: int, now: float) -> float:
    """Beyond what they hold."""
    return sum(
        max(0.0, claim.earmark[index] - claim.limit[index] + claim.spent[index])
        for claim in claims
        if claim.earmark and not is_silent(claim, now)
    )


def _in_this_period(rest: Vector, rate: Vector, least: Vector, terms: Terms, now: float) -> Vector:
    if not terms.per_month:
        return rest
    seconds = month_span(now)[1] - now
    return tuple(min(rest[n], low + draw * seconds) for n, (draw, low) in _by(rate, least))


def _with_later_months(most: Vector, rate: Vector, terms: Terms, need: Need, now: float) -> Vector:
    """A run that lasts until the turn of the month can count on the budgets after it."""
    seconds = month_span(now)[1] - now
    budgets = {place(amount): amount.value for amount in terms.budget}
    if not terms.per_month or any(most[n] < rate[n] * seconds for n in budgets):
        return most
    outlasts_all = all(rate[n] * 31 * DAY <= budget for n, budget in budgets.items())
    rest = vector(need.to_finish) if need.to_finish and outlasts_all else ZERO
    return tuple(
        max(value, rate[n] * seconds + budgets[n], 2 * rest[n]) if n in budgets else value
        for n, value in enumerate(most)
    )
