"""One attempt's dealings with an allowance."""

from __future__ import annotations

import errno
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from greentrain.allowance import files, layout
from greentrain.allowance.books import (
    GOOD_FOR_SECONDS,
    MAX_NAME_LENGTH,
    Books,
    period_of,
    plus,
    reserved,
)
from greentrain.allowance.evidence import investigate, is_suspect
from greentrain.allowance.log import Log
from greentrain.allowance.records import ZERO, Claim, Process, Vector, place, vector
from greentrain.allowance.run_index import add_run
from greentrain.allowance.slices import Grant, counted_in, decide
from greentrain.allowance.status import used_by
from greentrain.allowance.terms import open_terms, read_terms
from greentrain.allowance.types import Holder, Need, Slice, Terms
from greentrain.core.energy import Usage
from greentrain.core.errors import SettingError
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.io.untrusted_files import DamagedFile
from greentrain.core.processes import birth, machine_id
from greentrain.ledger.records import AllowanceState, BudgetState, Status

_SUSPECTS_PER_RENEWAL = 8
_MAX_ROUNDS = 20
_BACK_OFF_SECONDS = 0.02  # at most, for each round that was lost
_EVIDENCE_SECONDS = 2.0
_NEWS_SECONDS = 3600.0  # a run is not told of problems that are older than this at its start


class Account:
    """Its calls block on the file system, and are for one thread at a time."""

    def __init__(
        self,
        folder: Path,
        holder: Holder,
        clock: Callable[[], float] = time.time,
        rank_pid: int = 0,
        time_limit: float | None = None,
    ) -> None:
        """`rank_pid` would replace this process. If both are gone, the run is known to be over."""
        self._stored, self._problems = open_terms(folder)
        self._folder, self._clock = folder.resolve(), clock  # one name, however runs spell it
        if not os.access(folder / layout.LOG, os.W_OK | os.X_OK, effective_ids=True):
            raise SettingError(
                f"you may not write to {files.described(folder / layout.LOG)}. "
                "Ask the allowance's owner to add you to its Unix group"
            )
        self._holder = replace(
            holder,
            name=holder.name[:MAX_NAME_LENGTH],
            user=holder.user[:MAX_NAME_LENGTH],
            project=holder.project and holder.project[:MAX_NAME_LENGTH],
        )
        self._agent, self._rank = _process(os.getpid()), _process(rank_pid)
        self._began, self._time_limit = clock(), time_limit
        self._rechecked: set[str] = set()  # ended attempts whose ledgers it has looked for
        self._lowered = 0  # as of the last renewal, which may have been another agent's
        self._in_force: Vector | None = None  # the limit that the run was last given
        self._last: Claim | None = None
        self._peak = ZERO
        self._is_indexed = self._has_asked = False
        self._random = random.Random()  # not the global one, which is the user's

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def terms(self) -> Terms:
        return self._stored.terms

    def renew(self, need: Need) -> Slice:
        """Book what was spent, and get a new slice. Raises OSError while out of sight."""
        now = self._clock()  # first, since it dates `need`, and the file system may stall
        self._peak = tuple(map(max, self._peak, vector(need.per_second)))
        log = self._open()
        self._correct(log, _SUSPECTS_PER_RENEWAL)
        claim, grant = self._ask(log.books, need, now)
        if grant.is_last:  # look closer, since it ends the run
            log.refresh()
            self._correct(log, len(log.books.claims))
            claim, grant = self._ask(log.books, need, now)
        is_first, self._has_asked = not self._has_asked, True
        if grant.is_last and self._is_unknown(log.books, ZERO if is_first else claim.spent):
            return self._slice(log.books, claim, grant._replace(held=ZERO))
        self._index()
        # Others may get their claims in first, so a slice counts once it fits behind theirs.
        for lost in range(_MAX_ROUNDS):
            log.enter(claim)
            again, checked = self._ask(log.books, need, now)
            log.books.apply(claim, self.terms)
            fits = all(held <= most for held, most in zip(grant.held, checked.most, strict=True))
            is_booked = log.books.claims.get(self._holder.id) is claim
            # Runs that want the last of it can displace each other for ever, unless some give way.
            gives_way = grant.is_last and 2 * lost >= _MAX_ROUNDS
            if fits and is_booked and (grant.is_last == checked.is_last or gives_way):
                break
            if grant.is_last:  # it holds nothing new meanwhile, so another gets through
                time.sleep(self._random.uniform(0, lost * _BACK_OFF_SECONDS))
            claim, grant = replace(again, version=max(again.version, claim.version + 1)), checked
        else:
            raise OSError(errno.EBUSY, "other claims keep coming first")
        self._last, self._lowered = claim, self._stored.lowered
        self._in_force = plus(claim.spent, grant.held)
        return self._slice(log.books, claim, grant)

    def close(self, spent: Usage, status: Status) -> AllowanceState:
        """Return what was not used. If this fails, others find the figure in the run's ledger."""
        now = self._clock()
        log = self._open()
        if self._is_unknown(log.books, vector(spent)):
            return self._state(log.books, now)
        self._index()
        ended: Status = "interrupted" if status == "running" else status
        for _ in range(_MAX_ROUNDS):
            claim = replace(self._next_claim(log.books, spent, now), status=ended)
            log.append(claim)
            if log.books.claims.get(self._holder.id) is claim:
                break
        self._last, self._in_force = claim, claim.spent
        log.keep_copy()
        return self._state(log.books, now)

    def _open(self) -> Log:
        try:
            self._stored, self._problems = read_terms(self._folder)
        except (DamagedFile, SettingError) as error:
            self._problems = [f"{error}. The run keeps to the budget that it last read."]
        return Log(self._folder, self._stored, self._clock)

    def _is_unknown(self, books: Books, spent: Vector) -> bool:
        """Whether the books need not hear of this attempt at all."""
        return self._holder.id not in books.claims and not any(spent)

    def _index(self) -> None:
        if not self._is_indexed and self._holder.run_dir:
            self._is_indexed = add_run(self._folder, self._holder.run_dir)

    def _correct(self, log: Log, most: int) -> None:
        """Book what became of up to `most` other runs, and of those that were only estimated."""
        now, me = self._clock(), self._holder
        others = (claim for claim in log.books.claims.values() if claim.holder.id != me.id)
        suspects = [claim for claim in others if is_suspect(claim, now)]
        running = [claim for claim in suspects if claim.status == "running"]
        chosen = self._random.sample(running, min(most, len(running)))
        # Each of the ended only once, since most stay unreadable. A user can read their own.
        ended = [claim for claim in suspects[::-1] if claim.status != "running"]
        new = [claim for claim in ended if claim.holder.id not in self._rechecked]
        chosen += sorted(new, key=lambda claim: claim.holder.user != me.user)
        self._rechecked = {claim.holder.id for claim in ended}
        found = investigate(chosen, self.terms, now, _EVIDENCE_SECONDS) if chosen else []
        for claim in found:
            if log.books.takes(claim):
                log.append(claim)

    def _next_claim(self, books: Books, spent: Usage, now: float) -> Claim:
        """With no slice. It never goes back on an earlier one of the holder's own."""
        known = [claim for claim in (books.claims.get(self._holder.id), self._last) if claim]
        own = self._last or next((claim for claim in known if claim.evidence != "ledger"), None)
        total = tuple(map(max, vector(spent), own.spent if own else ZERO))
        return Claim(
            holder=self._holder,
            version=1 + max((claim.version for claim in known), default=0),
            time=max(now, own.time if own else 0.0),
            spent=total,
            limit=total,
        )

    def _ask(self, books: Books, need: Need, now: float) -> tuple[Claim, Grant]:
        claim = self._next_claim(books, need.spent, now)
        before = books.claims.get(self._holder.id)
        if before and before.evidence and before.status != "running":
            self._in_force = None  # it was taken for dead, so others may have its slice by now
        # The books as they will be once this spending is in them.
        booked = Books(
            segment=books.segment,
            claims=dict(books.claims),
            spent={period: dict(rows) for period, rows in books.spent.items()},
        )
        standing = claim
        # The run knows its own slice, though the books may be out of date, damaged or forged.
        known = self._last if self._last and self._last.good_until > now else before
        if known and known.status == "running":
            limit = tuple(map(max, known.limit, claim.spent))
            standing = replace(known, version=claim.version, spent=claim.spent, limit=limit)
        booked.apply(claim, self.terms)
        booked.claims[self._holder.id] = standing
        keep = self._lowered == self._stored.lowered
        grant = decide(booked, self.terms, self._holder.id, need, claim.time, keep, self._in_force)
        # The run may not hear this answer, so what it gives up is returned only with the next.
        in_force = tuple(map(min, standing.limit, self._in_force or standing.limit))
        claim = replace(
            claim,
            limit=tuple(map(max, plus(claim.spent, grant.held), in_force)),
            good_until=claim.time + GOOD_FOR_SECONDS,
            time_limit=self._time_limit,
            earmark=grant.earmark,
            per_second=vector(need.per_second),
            peak_per_second=self._peak,
            renew_seconds=grant.renew_seconds,
            agent=self._agent,
            rank=self._rank,
        )
        if self._stored.is_absurd(claim, before):
            raise OSError(errno.ERANGE, "this run's spending is far beyond the whole budget")
        return claim, grant

    def _state(self, books: Books, now: float) -> AllowanceState:
        terms = self.terms
        period = period_of(terms, now)
        spent, holding = books.total(period), counted_in(list(books.running()), terms, now)
        return AllowanceState(
            folder=without_surrogates(str(self._folder)),
            time=now,
            budgets=tuple(BudgetState(amount, spent[place(amount)]) for amount in terms.budget),
            reserved=tuple(reserved(holding, place(amount)) for amount in terms.budget),
            month=period or None,
        )

    def _slice(self, books: Books, claim: Claim, grant: Grant) -> Slice:
        terms, now = self.terms, claim.time
        news = (item.text for item in books.problems if item.time > self._began - _NEWS_SECONDS)
        return Slice(
            terms=terms,
            limit=Usage(*plus(claim.spent, grant.held)),
            expected=Usage(*plus(claim.spent, grant.held if grant.is_last else grant.expected)),
            is_last=grant.is_last,
            good_for_seconds=GOOD_FOR_SECONDS,
            renew_seconds=grant.renew_seconds,
            state=self._state(books, now),
            used_by=used_by(books, terms, now, self._holder.id) if grant.is_last else "",
            problems=(*self._problems, *news),
        )


def _process(pid: int) -> Process | None:
    return Process(machine_id(), pid, birth(pid)) if pid else None
