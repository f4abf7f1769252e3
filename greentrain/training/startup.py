"""The start of a run: meet the other ranks, start each node's agent, get the first verdict."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from greentrain.agent.channel import close_listener, listen
from greentrain.agent.protocol import Assignment, Bulletin, Hello, NodeReport, Ready, Refused
from greentrain.control.verdict import BEFORE_FIRST, Verdict, next_verdict
from greentrain.errors import GreentrainError, SettingError, StartError
from greentrain.ledger import layout
from greentrain.ledger.records import Header
from greentrain.settings import Settings
from greentrain.settings.goal import GoalSettings
from greentrain.training.link import AgentKeeper, AgentLink
from greentrain.training.relay import read_bulletin, report_keys
from greentrain.training.rendezvous import Meeting, Offer, Unavailable
from greentrain.training.run_dir import OpenAttempt, open_attempt
from greentrain.training.store import Board
from greentrain.training.world import World

# Rank 0's values hold for all: a launcher that passes variables to some ranks only must not leave
# the others deaf to verdicts. Nothing that names a command or an address travels through the store.
_JOB_WIDE = (
    *(item.name for item in fields(GoalSettings)),
    *("total_steps", "total_tokens", "replicas", "pue", "price"),
)
_UNLESS_GIVEN_HERE = ("power_caps", "sensors")
_AGENT_START_SECONDS = 120.0
_PROCESS_TOKEN = os.urandom(8).hex()


class Started(msgspec.Struct, frozen=True):
    settings: Settings
    run_dir: Path
    header: Header
    board: Board
    link: AgentLink
    node_index: int | None  # set on the rank that speaks for its node
    node_count: int
    verdict: Verdict
    bulletin: Bulletin


class Startup:
    """Either every rank's `run` returns, or every rank's raises the same kind of error."""

    def __init__(self, settings: Settings, world: World) -> None:
        self.settings = settings
        self._world = world
        self._meeting = Meeting(world, settings.start_timeout)
        self._node = settings.node_name or socket.gethostname()
        self._undo = ExitStack()
        self._attempt: OpenAttempt | None = None
        self._takes_over = False

    def run(self, ring: int, greeter: Callable[[Settings], Callable[[], Hello]]) -> Started:
        try:
            with self._undo:
                started = self._start(ring, greeter)
                self._undo.pop_all()
                return started
        except Exception as cause:
            error = cause if isinstance(cause, GreentrainError) else Unavailable(repr(cause))
            with suppress(Exception):  # the store may be what has failed
                self._meeting.fail(error)
            raise error from (None if error is cause else cause)

    def _start(self, ring: int, greeter: Callable[[Settings], Callable[[], Hello]]) -> Started:
        meeting = self._meeting
        offer = self._host() if self._world.rank == 0 else meeting.accept()
        if offer.header is None:
            meeting.wait_for_verdict()  # raises what rank 0 has failed with
        assert offer.header is not None
        self._adopt(offer.shared_settings)
        self._takes_over = offer.takes_over
        self.settings.check_exports()
        run_dir = Path(json.loads(offer.run_dir))
        header = replace(offer.header, node=self._node, lead=self._world.rank == 0)
        link = self._link(run_dir, header, ring, greeter(self.settings))
        board = meeting.board
        node_index = board.count("nodes", 1) - 1 if link.keeper else None
        board.count(f"size/{self._node}", 1)
        board.count("joined", 1)
        node_count = 0
        if link.keeper:
            meeting.wait_for_count("joined", self._world.size, "the other ranks")
            node_count = board.count("nodes")
            self._bring_up(link, link.keeper, run_dir, header, node_index or 0, node_count)
        verdict = meeting.wait_for_verdict()
        bulletin = read_bulletin(board)
        if node_index:
            link.send(bulletin)
        return Started(
            self.settings, run_dir, header, board, link, node_index, node_count, verdict, bulletin
        )

    def _host(self) -> Offer:
        offer = Offer(meeting=os.urandom(8).hex())
        self._meeting.host(offer)  # first, so that a failure below has a place to be told
        lobby = Board(self._world.store)
        token, _, last_run = (lobby.peek("last-run") or b"").decode().partition(" ")
        restarted_run = Path(json.loads(last_run)) if last_run and token != _PROCESS_TOKEN else None
        self._attempt = open_attempt(self.settings, self._world, self._node, restarted_run)
        self._undo.callback(self._attempt.abandon)
        run_dir = json.dumps(str(self._attempt.run_dir))  # a path need not be UTF-8
        lobby.post("last-run", f"{_PROCESS_TOKEN} {run_dir}".encode())
        given = self.settings.given
        shared = {name: given[name] for name in (*_JOB_WIDE, *_UNLESS_GIVEN_HERE) if name in given}
        offer = replace(
            offer,
            run_dir=run_dir,
            header=self._attempt.header,
            shared_settings=shared,
            takes_over=self._attempt.takes_over,
        )
        self._meeting.host(offer)
        return offer

    def _adopt(self, shared: dict[str, Any]) -> None:
        if self._world.rank != 0:
            names = (*_JOB_WIDE, *_UNLESS_GIVEN_HERE)
            own = {key: value for key, value in self.settings.given.items() if key not in _JOB_WIDE}
            self.settings = Settings.parse({k: v for k, v in shared.items() if k in names} | own)

    def _link(
        self, run_dir: Path, header: Header, ring: int, hello: Callable[[], Hello]
    ) -> AgentLink:
        """Connect to the node's agent. The first rank to ask starts it, and rank 0 asks first."""
        listener, address = listen()
        self._undo.callback(close_listener, listener)
        claim = self._meeting.claim_node(self._node, address)
        keeper = None
        if claim.rank == self._world.rank:
            log_path = layout.node_file(run_dir, header.attempt, self._node, layout.LOG_SUFFIX)
            keeper = AgentKeeper(listener, log_path)
            self._undo.callback(keeper.take_log)
        else:
            close_listener(listener)
        try:
            link = AgentLink(claim.address, keeper, ring, hello)
        except (ConnectionError, FileNotFoundError):
            raise StartError(
                f"cannot reach the agent that rank {claim.rank} started on {self._node}. If two "
                "machines or containers have that host name, give each its own node_name"
            ) from None
        self._undo.callback(link.close)
        return link

    def _bring_up(
        self,
        link: AgentLink,
        keeper: AgentKeeper,
        run_dir: Path,
        header: Header,
        index: int,
        count: int,
    ) -> None:
        meeting, board = self._meeting, self._meeting.board
        assignment = Assignment(
            run_dir=str(run_dir),
            header=header,
            settings=dict(self.settings.given),
            local_ranks=board.count(f"size/{self._node}"),
            clock_offset=time.time() - time.monotonic(),
            node_index=index,
            takes_over=self._takes_over,
        )
        if self._attempt:
            meeting.wait_for_count("reported", count - 1, "the other nodes")
            assignment = replace(
                assignment,
                earlier=self._attempt.earlier,
                reports=board.read_posted(report_keys(count)),
            )
        keeper.assignment = assignment
        link.send(assignment)
        first_word = self._first_word(link, keeper)
        if isinstance(first_word, Bulletin):
            board.post("bulletin", msgspec.json.encode(first_word))
            meeting.conclude(next_verdict(BEFORE_FIRST, first_word.orders))
        else:
            board.post(f"report/{index}", msgspec.json.encode(first_word))
            board.count("reported", 1)

    def _first_word(self, link: AgentLink, keeper: AgentKeeper) -> Bulletin | NodeReport:
        give_up = time.monotonic() + _AGENT_START_SECONDS
        first_word = None
        while time.monotonic() < give_up:
            try:
                message = link.receive(1.0)
            except EOFError:
                raise Unavailable(f"its agent ended at the start: {keeper.take_log()}") from None
            if isinstance(message, Refused):
                kind = SettingError if message.setting else StartError
                raise (kind if message.bad_input else Unavailable)(message.text)
            if isinstance(message, Bulletin | NodeReport):
                first_word = message
            elif isinstance(message, Ready) and first_word:
                return first_word
        raise Unavailable(f"its agent did not answer within {_AGENT_START_SECONDS:.0f} s")
