"""The state of an allowance, and how a claim changes it. Its size is bounded, whatever its past."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from greentrain.allowance.months import month_of, month_shares
from greentrain.allowance.records import MAX_FIGURE, ZERO, Claim, Problem, Vector
from greentrain.allowance.types import Holder, Terms
from greentrain.core.formatting import printable
from greentrain.core.units import DAY, HOUR

GOOD_FOR_SECONDS = DAY  # then a slice lapses; longer than most outages of a file system
MAX_NAME_LENGTH = 100
OTHERS = "(others)"
# Ended attempts are remembered for a while, so that one that goes on after all is counted once.
_KEPT_ENDED = 300  # for each kind of evidence, and as many that said so themselves
_KEPT_JUST_ENDED = 2000
_JUST_SECONDS = 600.0  # `greentrain run` and a Monitor hand an attempt over within seconds
_KEPT_MONTHS = 36
_KEPT_PROBLEMS = 10
_MAX_SPENDERS = 500  # pairs of user and project in one period
_MAX_BUCKETS = 400
_ROUNDING = 1e-12
_BUCKET_SECONDS = (1, 10, 60, 600, int(HOUR), int(6 * HOUR), int(DAY))


def period_of(terms: Terms, time: float) -> str:
    return month_of(time) if terms.per_month else ""


def plus(first: Vector, second: Vector, factor: float = 1.0) -> Vector:
    pairs = zip(first, second, strict=True)
    return tuple([min(max(0.0, a + factor * b), MAX_FIGURE) for a, b in pairs])


def reserved(claims: Sequence[Claim], index: int) -> float:
    return sum([claim.limit[index] - claim.spent[index] for claim in claims])


def shown(name: str | None) -> str:
    return printable((name or "")[:MAX_NAME_LENGTH])


class Books(Struct, kw_only=True, forbid_unknown_fields=True):
    segment: int  # of the log: all earlier ones are included
    claims: dict[str, Claim] = {}  # by holder; running ones in order of arrival
    # By month, or "" if the budget is a total; then by user and project, joined by a tab:
    spent: dict[str, dict[str, Vector]] = {}
    estimated: dict[str, Vector] = {}  # the part of that for which vanished runs left no record
    bucket_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 1
    buckets: dict[int, Vector] = {}  # what was spent in each stretch, by its start
    problems: list[Problem] = []

    def running(self) -> Iterator[Claim]:
        return (claim for claim in self.claims.values() if claim.status == "running")

    def total(self, period: str) -> Vector:
        return tuple(map(sum, zip(ZERO, *self.spent.get(period, {}).values(), strict=True)))

    def estimate(self, period: str) -> Vector:
        """Without what rounding has left of estimates that were taken back."""
        pairs = zip(self.estimated.get(period, ZERO), self.total(period), strict=True)
        return tuple(min(part, whole) * (part > _ROUNDING * whole) for part, whole in pairs)

    def reserved(self) -> Vector:
        running = list(self.running())
        return tuple(reserved(running, index) for index in range(len(ZERO)))

    def takes(self, claim: Claim) -> bool:
        """A holder's own word wins over evidence that was found before it."""
        before = self.claims.get(claim.holder.id)
        if claim.evidence is None:
            return before is None or claim.version > before.version
        return (
            before is not None
            and before.version == claim.version
            and (before.status == "running" or (before.is_open and claim.evidence == "ledger"))
        )

    def apply(self, claim: Claim, terms: Terms) -> None:
        if not self.takes(claim):
            return
        before = self.claims.get(claim.holder.id)
        start = end = claim.time
        if before:
            self._book_estimate(before, -1.0, terms)
            # Whenever it is reported, a slice was spent while it was good.
            start = before.time
            end = min(end, start + GOOD_FOR_SECONDS, max(start, before.good_until))
        pairs = zip(claim.spent, before.spent if before else ZERO, strict=True)
        change = tuple(new - old for new, old in pairs)
        holder = before.holder if before and min(change) < 0 else claim.holder
        self._book(holder, change, start, end, terms)
        self._book_estimate(claim, 1.0, terms)
        if claim.status != "running":
            self.claims.pop(claim.holder.id, None)  # so that it is the last to be forgotten
        self.claims[claim.holder.id] = claim

    def note(self, time: float, text: str) -> None:
        if all(problem.text != text for problem in self.problems):
            self.problems = [*self.problems[1 - _KEPT_PROBLEMS :], Problem(time, text)]

    def trim(self, now: float) -> None:
        """Forget the oldest of what would pile up."""
        ended = [claim for claim in self.claims.values() if claim.status != "running"]
        for evidence in {claim.evidence for claim in ended}:
            self._forget([claim for claim in ended if claim.evidence == evidence], now)
        for period in list(self.spent)[:-_KEPT_MONTHS]:
            del self.spent[period]
            self.estimated.pop(period, None)
        while len(self.buckets) > _MAX_BUCKETS:
            self._widen_buckets()

    def _forget(self, ended: list[Claim], now: float) -> None:
        for place, claim in enumerate(ended[:-_KEPT_ENDED]):
            if len(ended) - place > _KEPT_JUST_ENDED or abs(now - claim.time) > _JUST_SECONDS:
                del self.claims[claim.holder.id]

    def _book_estimate(self, claim: Claim, sign: float, terms: Terms) -> None:
        """It is kept apart from `spent`, so that it can be taken back from the same months."""
        if claim.status == "running" or claim.limit == claim.spent:
            return
        change = tuple(sign * part for part in claim.held)
        end = min(claim.good_until, claim.time + GOOD_FOR_SECONDS)
        self._book(claim.holder, change, claim.time, end, terms)
        for time, share in month_shares(claim.time, end):
            period = period_of(terms, time)
            self.estimated[period] = plus(self.estimated.get(period, ZERO), change, share)

    def _book(self, holder: Holder, change: Vector, start: float, end: float, terms: Terms) -> None:
        if not any(change):
            return
        for time, share in month_shares(start, end):
            period = period_of(terms, time)
            rows = self.spent[period] = self.spent.pop(period, {})  # the last to be forgotten
            user = shown(holder.user)
            key = f"{user}\t{shown(holder.project)}"
            if key not in rows and len(rows) >= _MAX_SPENDERS:
                key = f"{user if len(rows) < 2 * _MAX_SPENDERS else OTHERS}\t{OTHERS}"
            rows[key] = plus(rows.get(key, ZERO), change, share)
            bucket = int(time - time % self.bucket_seconds)
            self.buckets[bucket] = plus(self.buckets.get(bucket, ZERO), change, share)

    def _widen_buckets(self) -> None:
        wider = [seconds for seconds in _BUCKET_SECONDS if seconds > self.bucket_seconds]
        self.bucket_seconds = wider[0] if wider else _BUCKET_SECONDS[-1]
        oldest = 0 if wider else sorted(self.buckets)[-_MAX_BUCKETS]  # whole days keep months apart
        merged: dict[int, Vector] = {}
        for start, spent in self.buckets.items():
            bucket = max(oldest, start) // self.bucket_seconds * self.bucket_seconds
            merged[bucket] = plus(merged.get(bucket, ZERO), spent)
        self.buckets = merged
