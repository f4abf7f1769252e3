"""Where an allowance stands, for people. Reading it changes nothing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.allowance import files, layout
from greentrain.allowance.books import Books, period_of, plus, reserved, shown
from greentrain.allowance.evidence import investigate, is_suspect
from greentrain.allowance.log import Log
from greentrain.allowance.months import month_span
from greentrain.allowance.records import ZERO, Claim, Vector, place
from greentrain.allowance.run_index import run_dirs
from greentrain.allowance.slices import counted_in, is_silent
from greentrain.allowance.terms import create, is_allowance, open_terms, set_budget
from greentrain.allowance.types import Holder, Terms
from greentrain.core.energy import Usage
from greentrain.core.errors import SettingError
from greentrain.core.formatting import format_time, listed, plural
from greentrain.core.units import DAY, Amount

__all__ = [
    "AllowanceStatus",
    "HistoryPoint",
    "Holding",
    "Spender",
    "create",
    "estimate_sentence",
    "is_allowance",
    "read_status",
    "run_dirs",
    "set_budget",
    "used_by",
]

RECENT_SECONDS = 7 * DAY  # a whole week, since work follows the days of the week
_PROBLEM_SECONDS = 30 * DAY
_EVIDENCE_SECONDS = 1.0
_CHECKED_FILES = 100  # of those that pile up; `run_dirs` checks them all
_FARTHEST_SECONDS = 100 * 365 * DAY


class Holding(Struct, frozen=True, kw_only=True):
    """An attempt that has not returned its slice."""

    holder: Holder
    time: float  # of its last renewal
    spent: Usage  # in all months
    reserved: Usage
    per_second: Usage
    to_finish: Usage | None  # what is earmarked for it


class Spender(Struct, frozen=True):
    user: str
    project: str | None
    spent: Usage


class HistoryPoint(Struct, frozen=True):
    time: float
    spent: Usage  # up to then; if the allowance is per month, since that month began


class AllowanceStatus(Struct, frozen=True, kw_only=True):
    """If the allowance is per month, the figures are this month's, except for `history`."""

    folder: str
    time: float
    terms: Terms
    month: str | None
    spent: Usage
    estimated: Usage = Usage()  # of `spent`: the most that vanished runs drew beyond their records
    reserved: Usage  # by `live` and `silent` runs
    left: Usage  # neither spent nor reserved; 0 in a dimension that has no budget
    live: tuple[Holding, ...]  # in order of arrival
    silent: tuple[Holding, ...]  # these may have spent their slices, and nothing says if they have
    spenders: tuple[Spender, ...]  # the largest first
    history: tuple[HistoryPoint, ...]  # oldest first; a few hundred at most
    runs_out: float | None  # at the last week's rate; None if idle, or if the month ends first
    problems: tuple[str, ...]


def read_status(folder: Path, clock: Callable[[], float] = time.time) -> AllowanceStatus:
    """Raises SettingError if the folder is no allowance, or cannot be read."""
    stored, problems = open_terms(folder)
    terms, now = stored.terms, clock()
    try:
        books = Log(folder, stored, clock).books
        problems += _strays(folder)
    except OSError as error:
        raise SettingError(f"cannot read the allowance {folder}: {error.strerror}") from None
    suspects = [claim for claim in books.claims.values() if is_suspect(claim, now)]
    suspects.sort(key=lambda claim: claim.status == "running")
    for claim in investigate(suspects[::-1], terms, now, _EVIDENCE_SECONDS):
        books.apply(claim, terms)
    problems += [item.text for item in books.problems if item.time > now - _PROBLEM_SECONDS]

    period = period_of(terms, now)
    claims = counted_in(list(books.running()), terms, now)
    spent = books.total(period)
    held = tuple(reserved(claims, index) for index in range(len(ZERO)))
    budgets = Usage(**{amount.dimension: amount.value for amount in terms.budget})
    unspent = plus(tuple(getattr(budgets, name) for name in Usage.__struct_fields__), spent, -1.0)
    return AllowanceStatus(
        folder=str(folder.resolve()),
        time=now,
        terms=terms,
        month=period or None,
        spent=Usage(*spent),
        estimated=Usage(*books.estimate(period)),
        reserved=Usage(*held),
        left=Usage(*plus(unspent, held, -1.0)),
        live=tuple(_holding(claim, now) for claim in claims if not is_silent(claim, now)),
        silent=tuple(_holding(claim, now) for claim in claims if is_silent(claim, now)),
        spenders=_spenders(books, period, _tightest(terms, spent)),
        history=_history(books, terms, now),
        runs_out=_runs_out(books, terms, unspent, now),
        problems=tuple(problems),
    )


def used_by(books: Books, terms: Terms, now: float, asker: str = "") -> str:
    """Who has spent the allowance, and who holds the rest, as sentences."""
    period = period_of(terms, now)
    spent = books.total(period)
    claims = [c for c in counted_in(list(books.running()), terms, now) if c.holder.id != asker]
    promised = [(shown(claim.holder.user), _promised(claim, now)) for claim in claims]
    taken = tuple(map(sum, zip(spent, *(amount for _, amount in promised), strict=True)))
    budget = _tightest(terms, taken)
    rows = [(key.partition("\t")[0], row) for key, row in books.spent.get(period, {}).items()]
    text = f"Of {budget}{f' for {period}' if period else ''}, "
    if spent[place(budget)]:
        text += f"{budget.format(spent[place(budget)])} is spent, by {_by_user(rows, budget)}."
    else:
        text += "nothing is spent."
    if sentence := estimate_sentence(Usage(*books.estimate(period)), [budget]):
        text += f" {sentence}"
    if held := taken[place(budget)] - spent[place(budget)]:
        runs = plural(len(claims), "other run")
        text += f" {budget.format(held)} is held for {runs}, of {_by_user(promised, budget)}."
    if period:
        text += f" The next month's begins on {format_time(month_span(now)[1])}."
    return text


def estimate_sentence(estimated: Usage, budgets: Iterable[Amount]) -> str:
    """It follows the amount spent. Empty if all of that is on record."""
    parts = [one.format(value) for one in budgets if (value := getattr(estimated, one.dimension))]
    if not parts:
        return ""
    return (
        f"That includes an estimated {listed(parts)}, the most that vanished runs drew unrecorded."
    )


def _promised(claim: Claim, now: float) -> Vector:
    earmark = claim.earmark if claim.earmark and not is_silent(claim, now) else ZERO
    return tuple(map(max, claim.held, earmark))


def _by_user(rows: Iterable[tuple[str, Vector]], budget: Amount) -> str:
    sums: dict[str, float] = {}
    for user, row in rows:
        sums[user] = sums.get(user, 0.0) + row[place(budget)]
    ranked = sorted(sums.items(), key=lambda item: -item[1])
    return listed([f"{user} ({budget.format(value)})" for user, value in ranked if value])


def _tightest(terms: Terms, taken: Vector) -> Amount:
    return max(terms.budget, key=lambda amount: taken[place(amount)] / amount.value)


def _holding(claim: Claim, now: float) -> Holding:
    holder = claim.holder
    return Holding(
        holder=replace(
            holder,
            name=shown(holder.name),
            user=shown(holder.user),
            project=shown(holder.project) or None,
        ),
        time=claim.time,
        spent=Usage(*claim.spent),
        reserved=Usage(*claim.held),
        per_second=Usage(*claim.per_second),
        to_finish=Usage(*claim.earmark) if claim.earmark and not is_silent(claim, now) else None,
    )


def _spenders(books: Books, period: str, by: Amount) -> tuple[Spender, ...]:
    rows = sorted(books.spent.get(period, {}).items(), key=lambda item: -item[1][place(by)])
    names = ((key.partition("\t"), row) for key, row in rows)
    return tuple(Spender(shown(key[0]), shown(key[2]) or None, Usage(*row)) for key, row in names)


def _history(books: Books, terms: Terms, now: float) -> tuple[HistoryPoint, ...]:
    points: list[HistoryPoint] = []
    total, period, last = ZERO, None, -1.0
    for start, spent in sorted(books.buckets.items()):
        if period != (period := period_of(terms, start)):
            total, last = ZERO, -1.0
        if start > last:  # nothing was spent in between
            points.append(HistoryPoint(start, Usage(*total)))
        total, last = plus(total, spent), start + books.bucket_seconds
        points.append(HistoryPoint(max(start, min(last - 1e-3, now)), Usage(*total)))
    return tuple(points)


def _runs_out(books: Books, terms: Terms, unspent: Vector, now: float) -> float | None:
    past = [start for start in books.buckets if start <= now]
    if not past:
        return None
    if any(unspent[place(amount)] <= 0 for amount in terms.budget):
        return min(now, max(past) + books.bucket_seconds)
    since = max(min(past), now - RECENT_SECONDS)
    since -= since % books.bucket_seconds
    recent = [books.buckets[start] for start in past if start >= since]
    drawn = tuple(map(sum, zip(ZERO, *recent, strict=True)))
    places = [place(amount) for amount in terms.budget if drawn[place(amount)]]
    seconds = min((unspent[n] / drawn[n] * (now - since) for n in places), default=None)
    horizon = month_span(now)[1] - now if terms.per_month else _FARTHEST_SECONDS
    return now + seconds if seconds is not None and seconds < horizon else None


def _strays(folder: Path) -> list[str]:
    """Damage that reservations never meet."""
    problems: list[str] = []
    with os.scandir(folder) as found:
        for item in islice(found, _CHECKED_FILES):
            is_known = item.name in layout.TERMS or item.name.startswith(".")
            if not is_known and not item.is_dir(follow_symlinks=False):
                path = files.described(Path(item.path))
                problems.append(f"{path} is no part of the allowance; it was left out.")
    for _ in islice(run_dirs(folder, problems), _CHECKED_FILES):
        pass
    return problems[:_CHECKED_FILES]
