"""The run's slice of its allowance. The folder may hang, so it is only touched from a thread."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import NamedTuple

from msgspec.structs import astuple, replace

from greentrain.agent.ipc.protocol import Assignment
from greentrain.agent.lead.job_totals import JobTotals
from greentrain.agent.lead.spending import RunSpending
from greentrain.agent.notices import Notices
from greentrain.allowance.account import Account
from greentrain.allowance.types import Holder, Need, Slice
from greentrain.control.guard.reserve import COMMAND_SAVE_SECONDS, SAVE_SECONDS
from greentrain.control.types import AllowanceNeed, AllowancePart, Notice
from greentrain.core.energy import Energy, Usage
from greentrain.core.errors import AllowanceSpentError, GreentrainError, SettingError
from greentrain.core.formatting import listed
from greentrain.core.units import JOULES_PER_KWH, currencies
from greentrain.hardware.threads import NoAnswer, RepeatingThread, run_all
from greentrain.ledger.records import AllowanceState, Header, Status
from greentrain.settings import Settings

_OPEN_SECONDS = 45.0  # for the folder's first answers
_OPEN_TRIES = 5
_CLOSE_SECONDS = 3.0  # if it is missed, the allowance finds the run's end in its ledger
_ANSWER_SECONDS = 3.0  # after which the folder is taken to be out of sight
_ASKING_SECONDS = 0.2  # between two renewals, at least
_RETRY_SECONDS = 2.0
_AHEAD_SECONDS = 5.0  # of draw, with which in hand the run asks for more
# A run starts only with enough for its first steps and a checkpoint, at the most it could draw:
_FIRST_STEPS_SECONDS = 3.0
_START_SHARE = 0.25  # of an allowance that is too small for that
_GUESSED_WATTS = 100.0  # with no GPU in use yet; the host has no power at its first reading


class _Answer(NamedTuple):
    slice: Slice
    asked_at: float


class Slices:
    """Owns the account with the allowance, and the newest slice that it has granted."""

    def __init__(
        self,
        settings: Settings,
        header: Header,
        assignment: Assignment,
        notices: Notices,
        is_new: bool,
    ) -> None:
        """A run that `is_new` is refused by a spent allowance. Any other is stopped by it."""
        assert settings.allowance
        self._folder, self._settings, self._notices = settings.allowance, settings, notices
        self._is_new = is_new
        self._save_seconds = COMMAND_SAVE_SECONDS if header.wrapper else SAVE_SECONDS
        holder = Holder(
            id=header.identity,
            run_id=header.run_id,
            name=header.name,
            user=header.user or "",
            project=header.project,
            run_dir=assignment.run_dir,
        )
        opening = partial(
            Account,
            self._folder,
            holder,
            rank_pid=assignment.rank_pid,
            time_limit=header.time_limit,
        )
        [account] = run_all([opening], _OPEN_SECONDS)
        if isinstance(account, Exception):
            raise self._unusable(account)
        self._account, self._terms, self._folder = account, account.terms, account.folder
        for money in (amount for amount in self._terms.budget if amount.currency):
            if settings.price is None or settings.price.currency != money.currency:
                price, per_kwh = settings.price, 0.12
                if price and price.per == "joules" and money.currency in currencies(price):
                    per_kwh = price.value * JOULES_PER_KWH  # its ct or $ only lacks the code
                raise SettingError(
                    f"allowance: {self._folder} holds {money}, so the run needs a price in "
                    f"{money.currency}, such as price='{per_kwh:g} {money.currency}/kWh'"
                )
        self._need: Need | None = None
        self._answer: _Answer | None = None
        self._error: Exception | None = None  # of the latest renewal
        self._asked_at = -math.inf
        self._waited: float | None = None  # for the renewal that is under way
        self._looked_at = time.monotonic()
        self._thread: RepeatingThread | None = None

    @property
    def state(self) -> AllowanceState | None:
        return self._answer and replace(self._answer.slice.state, in_sight=self._is_in_sight)

    def part(
        self, spending: RunSpending, totals: JobTotals, now: float, need: AllowanceNeed | None
    ) -> AllowancePart:
        """Where the run stands with its allowance. It waits for the folder only the first time."""
        scope = self._terms.scope
        spent = spending.of_attempt(scope, totals.most_unreported(now))
        watts = totals.watts if need else _most_watts(totals)
        draw = spending.second_at(scope, watts, totals.machines, totals.devices)
        least = need.least if need else self._to_start(draw)
        self._need = Need(
            spent=spent, per_second=draw, least=least, to_finish=need.to_finish if need else None
        )
        answer = self._answer or self._open()
        granted, clock = answer.slice, time.monotonic()
        if self._waited is not None:  # capped, since the job may have been suspended
            self._waited += min(clock - self._looked_at, _ANSWER_SECONDS / 2)
        self._looked_at = clock
        has_lapsed = clock > answer.asked_at + granted.good_for_seconds
        held = Usage() if has_lapsed else _less(granted.limit, spent)
        is_low = any(
            getattr(held, name) < getattr(least, name) + _AHEAD_SECONDS * getattr(draw, name)
            for name in (amount.dimension for amount in granted.terms.budget)
        )
        may_ask = self._waited is None and clock > self._asked_at + _ASKING_SECONDS
        if is_low and may_ask and self._thread:
            self._thread.wake()
        self._tell(granted)
        per_joule, per_second = spending.rates_in(scope, watts, totals.machines, totals.devices)
        return AllowancePart(
            budget=granted.terms.budget,
            spent=spent,
            held=held,
            expected=_less(granted.expected if self._is_in_sight else granted.limit, spent),
            per_joule=per_joule,
            per_second=per_second,
            end=self._end(granted, has_lapsed),
        )

    def close(self, spending: RunSpending, status: Status) -> None:
        spent, thread = spending.of_attempt(self._terms.scope), self._thread

        def close() -> None:
            if thread:  # a renewal that came later would take a slice again
                self._need = None
                thread.wake()
                thread.wait(time.monotonic() + _OPEN_SECONDS, even_if_hung=True)
            state = self._account.close(spent, status)
            if answer := self._answer:  # or the last report would still hold the slice
                self._answer = answer._replace(slice=replace(answer.slice, state=state))

        if isinstance(error := run_all([close], _CLOSE_SECONDS)[0], Exception):
            text = f"The rest of the run's slice could not be returned to {self._folder}"
            self._notices.warn("allowance-close", f"{text}: {_cause(error)}.")

    @property
    def _is_in_sight(self) -> bool:
        return self._error is None and (self._waited or 0.0) < _ANSWER_SECONDS

    def _to_start(self, draw: Usage) -> Usage:
        seconds = _FIRST_STEPS_SECONDS + self._save_seconds
        most = {one.dimension: _START_SHARE * one.value for one in self._terms.budget}
        return Usage(**{name: min(most[name], seconds * getattr(draw, name)) for name in most})

    def _open(self) -> _Answer:
        self._thread = thread = RepeatingThread(self._renew)
        give_up = time.monotonic() + _OPEN_SECONDS
        for _ in range(_OPEN_TRIES):  # a passing fault must not cost a job its place in the queue
            thread.wait(give_up, even_if_hung=True)
            if self._answer or time.monotonic() > give_up:
                break
            time.sleep(_RETRY_SECONDS / 2)
            thread.wake()
        if (answer := self._answer) is None:
            thread.end()
            raise self._unusable(self._error or TimeoutError())
        if answer.slice.is_last and self._is_new:
            thread.end()
            run_all([lambda: self._account.close(Usage(), "budget_exhausted")], _CLOSE_SECONDS)
            raise AllowanceSpentError(
                f"{self._name(answer.slice)} has too little left to start a run. "
                f"{answer.slice.used_by} To raise it: greentrain allowance set DIR --budget B"
            )
        return answer

    def _renew(self) -> float | None:
        if (need := self._need) is None:
            return None
        self._asked_at = asked_at = time.monotonic()
        self._waited = 0.0
        try:
            granted = self._account.renew(need)
        except Exception as error:
            self._error = error
            return _RETRY_SECONDS
        else:
            self._answer, self._error = _Answer(granted, asked_at), None
            return granted.renew_seconds
        finally:
            self._waited = None

    def _end(self, granted: Slice, has_lapsed: bool) -> str:
        """Why no more is to be had. Empty while more may come."""
        if not self._is_in_sight:
            return f"the run has used its slice, and cannot reach {self._folder} for another"
        if granted.is_last and not has_lapsed:
            return f"{self._name(granted)} is used up. {granted.used_by}".strip().removesuffix(".")
        return ""

    def _tell(self, granted: Slice) -> None:
        for problem in granted.problems:
            self._notices.add_once(Notice(f"allowance:{problem}", problem))
        if not self._is_in_sight:
            text = (
                f"The allowance in {self._folder} cannot be reached: "
                f"{_cause(self._error or TimeoutError())}. Unless it comes back, the run trains "
                "on to the end of its slice, and stops with a checkpoint."
            )
            self._notices.add_once(Notice("allowance-lost", text))

    def _name(self, granted: Slice) -> str:
        amounts = listed([str(amount) for amount in granted.terms.budget])
        return f"the allowance of {amounts}{' a month' * granted.terms.per_month} in {self._folder}"

    def _unusable(self, error: Exception) -> Exception:
        if isinstance(error, GreentrainError):
            return error
        return SettingError(f"allowance: {self._folder} cannot be used: {_cause(error)}")


def _most_watts(totals: JobTotals) -> Energy:
    """Before the first step: every GPU at its limit, and the host as it draws now."""
    gpus = sum(report.most_gpu_watts or 0.0 for report in totals.reports)
    watts = totals.watts
    return Energy(max(gpus, watts.gpu_joules or 0.0) or _GUESSED_WATTS, watts.host_joules)


def _less(whole: Usage, part: Usage) -> Usage:
    return Usage(*(a - b for a, b in zip(astuple(whole), astuple(part), strict=True)))


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    is_late = isinstance(error, TimeoutError | NoAnswer)
    return "it does not answer" if is_late else str(error) or repr(error)
