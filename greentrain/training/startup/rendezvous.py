"""How the ranks find each other at the start, and how one rank's failure reaches all of them.

A run starts with the ranks that are there, and others may join it at any time. Without a goal,
none has to. With one, all must have joined by the end of the first step.

Rank 0 leads if it has a Monitor, however late it comes. The others cannot tell a late rank 0 from
one without a Monitor. So if they have no goal they "go ahead": `start` returns, and they join or
lead after their first step, whose collectives show whether rank 0 will come.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from greentrain.control.verdict import Verdict
from greentrain.core.errors import GreentrainError, StartError, error_class, kind_of
from greentrain.ledger.records import Header
from greentrain.settings import Settings
from greentrain.training.cluster.group_store import GroupStore
from greentrain.training.cluster.store import Board, poll
from greentrain.training.cluster.teardown import Teardown
from greentrain.training.cluster.world import World
from greentrain.training.log import warn
from greentrain.training.resume.carryover import Carryover

T = TypeVar("T")
_WARN_AFTER_SECONDS = 30.0
_FAILURE_NOTICE_SECONDS = 3.0
# How long a start waits for the other ranks, and how long they wait for rank 0.
_GATHER_SECONDS = 1.0
_GATHER_FOR_GOAL_SECONDS = 10.0
_RANK_0_SECONDS = 10.0
_BUSY_LEAD_SECONDS = 30.0  # its thread that answers may be stuck behind the GIL
_LATECOMER_SECONDS = 3.0
_SLOWEST_ANSWER_SECONDS = 0.25
_LOADING_SECONDS = 20.0  # between the first rank and the last to load a checkpoint
joined_names: set[str] = set()


class Unavailable(StartError):
    """greentrain itself failed, through no mistake of the user's."""

    def for_goal(self) -> StartError:
        return StartError(f"cannot keep a budget, since {self}")


@contextmanager
def measuring_is_optional(settings: Settings) -> Iterator[None]:
    """Around a start. If greentrain itself fails, a run without a goal goes on unmeasured."""
    try:
        yield
        return
    except Unavailable as cause:
        error = cause
    except GreentrainError:
        raise
    except Exception as cause:
        error = Unavailable(f"it could not start: {cause!r}")
    if settings.may_cap:
        raise error.for_goal() from error
    warn(f"This run will not be measured, since {error}.")


class LeadClaim(Struct, frozen=True):
    name: str  # of the rendezvous
    rank: int
    size: int


class Offer(Struct, frozen=True):
    """What the lead tells the other ranks about the attempt that it has opened."""

    run_dir: str
    header: Header
    shared_settings: dict[str, Any] = {}
    carryover: Carryover = Carryover()


class StartResult(Struct, frozen=True):
    """The first verdict, or why there is none."""

    verdict: Verdict | None = None
    error: str = ""
    error_type: str = ""


class Rendezvous:
    """Owns the keys by which one rank finds the lead, joins its run, and leaves it.

    Keys outlive a launcher's restart, so each start works under a fresh name. A rank joins only a
    lead that has answered since the rank arrived, which a dead lead cannot have done.
    """

    def __init__(self, world: World, timeout_seconds: float) -> None:
        self.world = world
        self._root = Board(world.store)
        self._began = self._free_since = self._quiet_since = time.monotonic()
        self._arrival = 0
        self._claims: list[LeadClaim] = []
        self._timeout_seconds = timeout_seconds
        self._has_warned = self._awaits_ranks = False
        self._ended = threading.Event()
        self._answering: threading.Thread | None = None
        self.lead = LeadClaim("", -1, 0)  # until this rank has found one
        self.board = self._root.section(os.urandom(8).hex())
        self.ranks_ahead = 0  # that left `start` before rank 0 came, and join by their first step
        self._ahead_of: int | None = None  # the number of the rendezvous that it went ahead of

    @property
    def leads(self) -> bool:
        return self.lead.rank == self.world.rank

    def goes_ahead(self) -> bool:
        """For a rank without a goal: wait a moment for a lead, and say whether none has come."""
        world = self.world
        if world.rank == 0 or world.meets_in_folder:  # these have no collectives to go by
            return False
        self.wait(lambda: self.find_lead() or self._vacant_seconds() > _RANK_0_SECONDS, "rank 0")
        if self._vacant_seconds() > _RANK_0_SECONDS:
            self._ahead_of = len(self._claims)
            self._ahead().post(str(world.rank), b"1")
            self._ahead().count("ranks", 1)
        return self._ahead_of is not None

    def find_lead(self) -> LeadClaim | None:
        """The claim of a living lead, if there is one now."""
        now, claims = time.monotonic(), self._claims
        self._arrival = self._arrival or self._root.count("arrivals", 1)
        while posted := self._root.peek(f"lead/{len(claims)}"):
            claims.append(msgspec.json.decode(posted, type=LeadClaim))
            self._quiet_since = now
        state = self._state_of(claims[-1]) if claims else "over"
        is_busy = state == "silent" and now - self._quiet_since < _BUSY_LEAD_SECONDS
        is_taken = is_busy or state == "answered"
        self._free_since = math.inf if is_taken else min(self._free_since, now)
        return claims[-1] if state == "answered" else None

    def accept(self, has_goal: bool = True) -> Offer | None:
        """The offer of a living lead, or None if this rank leads."""
        world, rank = self.world, self.world.rank
        own = LeadClaim(os.urandom(8).hex(), rank, world.size)
        self._began = self._free_since = time.monotonic()
        has_met_others = self._ahead_of is not None and world.has_met_others()

        def patience() -> float:
            if rank == 0:
                return 0.0
            if has_goal:  # it needs the run's history, which may be on rank 0's disk alone
                return math.inf
            # Rank 1 goes before the rest, since it is likely to be on rank 0's node.
            turn = (rank > 1) / 2
            if has_met_others:
                return turn
            # Where most ranks have a Monitor, rank 0 is likely to be just late.
            here = self._arrival if world.wrapper else self._ahead().count("ranks")
            return turn + (self._timeout_seconds / 2 if 2 * here >= world.size else _RANK_0_SECONDS)

        def find_or_claim() -> LeadClaim | None:
            if (lead := self.find_lead()) or self._vacant_seconds() < 0:
                return lead
            if self._ahead_of not in (None, len(self._claims)):
                raise Unavailable(f"it ended before rank {rank} could join it")
            if self._vacant_seconds() < patience():
                return None
            proposal = msgspec.json.encode(own)
            if self._root.post_once(f"lead/{len(self._claims)}", proposal) != proposal:
                return None
            self._claims.append(own)
            return own

        self.lead = self.wait(find_or_claim, "rank 0")
        self.board = self._root.section(self.lead.name)
        self.board.post(f"member/{rank}", b"1")
        joined_names.add(self.lead.name)
        if not self.leads:
            offer = self.wait(lambda: self.board.peek("offer"), f"rank {self.lead.rank}")
            return msgspec.json.decode(offer, type=Offer)
        if world.size > 1:
            self._answering = threading.Thread(
                target=self._answer, name="greentrain-rendezvous", daemon=True
            )
            self._answering.start()
        return None

    def gather(self, has_goal: bool, needs_all: bool = False) -> bool:
        """Wait for the other ranks, and say whether all have come."""
        seconds = _GATHER_SECONDS
        if has_goal:  # only a process group can show later that a rank will never come
            is_group = isinstance(self.world.store, GroupStore)
            seconds = _GATHER_FOR_GOAL_SECONDS if is_group and not needs_all else math.inf
        until = time.monotonic() + seconds

        def has_gathered() -> bool:
            return self.board.count("joined") + self._count_ahead() >= self.world.size

        self.wait(lambda: has_gathered() or time.monotonic() > until, "the other ranks")
        return self._is_full()

    def wait_for_verdict(self) -> Verdict:
        return self.wait(self._verdict, "the other nodes")

    def conclude(self, verdict: Verdict) -> Verdict:
        """Start the job, unless some rank has already given up on it."""
        self.board.post_once("outcome", msgspec.json.encode(StartResult(verdict)))
        return self.wait_for_verdict()

    def begin(self, has_goal: bool) -> None:
        """This rank's start has succeeded."""
        self.ranks_ahead = self._count_ahead()
        if self._is_full():
            self.board.remove(f"member/{self.world.rank}")  # so that a large job leaves few keys
        else:
            self._awaits_ranks = has_goal
        Teardown(self.world, self.board, self.leads).watch_group(self.ranks_ahead)

    def require_all(self) -> None:
        """After a step: raise unless every rank has joined, if the run has a goal.

        A slow rank holds up the step's collectives. One that has taken part in them without
        joining has gone past its Monitor. Where there were none, only the timeout can tell.
        """
        if not self._awaits_ranks:
            return
        world, self._began = self.world, time.monotonic()
        try:
            partners = () if self._is_full() else sorted(world.collective_partners())
            absent = next((rank for rank in partners if not self._has_monitor(rank)), None)
            if absent is not None and not poll(self._is_full, world.size, _LATECOMER_SECONDS):
                raise StartError(
                    f"rank {absent} is training without a Monitor, so the job's goal cannot be "
                    f"kept. {world.advice}. To only measure from some ranks, set no goal"
                )
            self.wait(self._is_full, "the other ranks")
        except StartError:
            raise
        except Exception:  # the relay deals with a lost store
            pass
        self._awaits_ranks = False

    def agree_to_restart(self, wanted: bool) -> bool:
        """True on all ranks if the lead `wanted` it, and every rank asks within a short time."""
        board, size = self.board, self.world.size

        def all_ask() -> bool:
            with_monitor = max(board.count("joined"), 1 + self._count_ahead())
            return board.count("loading") >= (size if self._awaits_ranks else with_monitor)

        with suppress(Exception):  # the relay deals with a lost store
            board.count("loading", 1)
            if self.leads:
                wanted = wanted and not self.world.meets_in_folder
                wanted = wanted and bool(poll(all_ask, size, _LOADING_SECONDS))
            else:
                wanted = False
                poll(lambda: board.peek("restart"), size, _LOADING_SECONDS)
            return board.post_once("restart", b"%d" % wanted) == b"1"
        return False

    def wait_for_latecomers(self) -> None:
        """At a clean end. After a run of no steps, late ranks would wait for a lead in vain."""
        self._timeout_seconds /= 2  # ranks that will never come may be waiting in a collective
        with suppress(Exception):
            self.require_all()
            if ahead := self.ranks_ahead:
                poll(lambda: self.board.count("joined") > ahead, ahead, _LATECOMER_SECONDS)

    def fail(self, error: GreentrainError) -> None:
        """Tell the others. The lead may host the store, so it stays a moment for them to hear."""
        if not self.lead.name:
            return
        text = str(error) if self.leads else f"{error} (on rank {self.world.rank})"
        kind = "" if isinstance(error, Unavailable) else kind_of(error)
        outcome = StartResult(error=text, error_type=kind)
        self.board.post_once("outcome", msgspec.json.encode(outcome))
        self.board.count("failed", 1)
        if self.leads:
            size = self.world.size
            poll(lambda: self.board.count("failed") >= size, size, _FAILURE_NOTICE_SECONDS)

    def leave(self, together: bool) -> None:
        self._ended.set()
        if self._answering:
            self._answering.join(_SLOWEST_ANSWER_SECONDS)
        if self.world.size > 1:
            Teardown(self.world, self.board, self.leads).leave(together)

    def wait(self, attempt: Callable[[], T | None], whom: str) -> T:
        """Until `attempt` gives a true value. Raises what another rank has failed with."""

        def attempt_or_raise() -> T | None:
            if not (result := attempt()):
                if self.lead.name:
                    self._verdict()
                self._check_timeout(whom)
            return result

        result = poll(attempt_or_raise, self.world.size, math.inf)
        assert result is not None
        return result

    def _is_full(self) -> bool:
        return self.board.count("joined") >= self.world.size

    def _vacant_seconds(self) -> float:
        """For how long no rank has been seen to lead. Negative while one does."""
        return time.monotonic() - self._free_since

    def _ahead(self) -> Board:
        """Where ranks say that they have gone ahead of this rendezvous, or of the next."""
        return self._root.section(f"ahead/{len(self._claims) - bool(self.lead.name)}")

    def _count_ahead(self) -> int:
        return 0 if self.lead.rank else self._ahead().count("ranks")

    def _has_monitor(self, rank: int) -> bool:
        return bool(self.board.peek(f"member/{rank}") or self._ahead().peek(str(rank)))

    def _state_of(self, claim: LeadClaim) -> Literal["answered", "silent", "over"]:
        """Whether that lead has answered this rank, may yet, or is of no use to it."""
        board, rank = self._root.section(claim.name), self.world.rank
        if claim.rank == rank or board.peek("closed"):
            return "over"
        if claim.name in joined_names:  # its lead has yet to stop, and may lead the next
            return "silent" if rank else "over"
        if board.peek(f"member/{rank}") or board.count("joined") >= claim.size:
            return "over"  # this process replaces one that was in it
        return "answered" if int(board.peek("heard") or 0) >= self._arrival else "silent"

    def _answer(self) -> None:
        """Show the ranks that arrive that the lead lives."""
        heard, pause = 0, 0.002
        with suppress(Exception):  # the relay deals with a lost store
            while not (self._ended.wait(pause) or self._is_full()):
                pause = min(_SLOWEST_ANSWER_SECONDS, pause * 1.2)
                if (arrivals := self._root.count("arrivals")) > heard:
                    heard = arrivals
                    self.board.post("heard", str(heard).encode())

    def _verdict(self) -> Verdict | None:
        """Raises what another rank has failed with."""
        posted = self.board.peek("outcome")
        outcome = msgspec.json.decode(posted, type=StartResult) if posted else StartResult()
        if outcome.error:
            raise (error_class(outcome.error_type) or Unavailable)(outcome.error)
        return outcome.verdict

    def _check_timeout(self, whom: str) -> None:
        advice = self.world.advice
        waited = time.monotonic() - self._began
        if waited > self._timeout_seconds:
            raise Unavailable(
                f"greentrain gave up waiting for {whom} after {waited:.0f} s. {advice}; "
                "if some are just slow, raise start_timeout"
            )
        if waited > _WARN_AFTER_SECONDS and not self._has_warned:
            self._has_warned = True
            if self.board.count("hints", 1) <= 2:  # of thousands of ranks, two will do
                warn(f"Still waiting for {whom}. {advice}.")
