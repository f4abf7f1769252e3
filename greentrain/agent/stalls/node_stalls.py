"""What the agent's loop does about a standstill of its node's ranks."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import (
    Assignment,
    LeadUpdate,
    NodeReport,
    NodeStandstill,
    Say,
    Trainee,
)
from greentrain.agent.lead.lead import Lead
from greentrain.agent.measuring.node import Node
from greentrain.agent.measuring.ranks import Rank
from greentrain.agent.stalls.file_exchange import FileExchange
from greentrain.agent.stalls.stack_sampler import StackSampler
from greentrain.control.types import Notice
from greentrain.core.processes import birth, is_running, machine_id
from greentrain.ledger import layout
from greentrain.ledger.records import Stall

_SAMPLING_SHARE = 0.5  # of `stall_after`: how long before a stall the sampling begins
# After so long without a step, the ledger gets a reading, and another when steps resume.
_EDGE_STEPS, _EDGE_SECONDS = 3, 2.0
_EDGES_APART_SECONDS = 60.0
_OTHER_NODES_SECONDS = 15.0  # to hear of an abort, before the lead's ranks take the store along
_LEAVING_SECONDS = 3.0  # for ranks to end by themselves
_DISK_SECONDS = 3.0


class NodeStalls:
    """Owns the samples of the ranks' stacks, the stall that the lead has named, and the abort."""

    def __init__(
        self, assignment: Assignment, node: Node, lead: Lead | None, stall_after: float
    ) -> None:
        self._is_told_to_end = False  # the ranks may be saving on a scheduler's signal
        self._node, self._ranks, self._lead = node, node.ranks, lead
        self._stall_after, self._clock_offset = stall_after, assignment.clock_offset
        self._run_dir = Path(assignment.run_dir)
        self._exchange = FileExchange(layout.attempt_dir(self._run_dir, node.header.attempt))
        self._began = self._heard_at = node.time
        self._update: LeadUpdate | None = None
        self._stall: Stall | None = None
        self._sampler: StackSampler | None = None
        self._written: set[str] = set()
        self._abort_at: float | None = None
        self._edge_at, self._has_edge = float("-inf"), False

    @property
    def must_end(self) -> bool:
        """Whether the node's turn to abort has come. The lead's is last."""
        if self._abort_at is None:
            return False
        nodes = list(self._lead.totals.nodes.values())[1:] if self._lead else ()
        is_awaited = any(node.running and not node.silent for node in nodes)
        return not is_awaited or self._node.time > self._abort_at + _OTHER_NODES_SECONDS

    def hear(self, update: LeadUpdate) -> None:
        if self._update is None or update.job.time > self._update.job.time:
            self._update, self._heard_at, self._stall = update, self._node.time, update.job.stall

    def tick(self, is_told_to_end: bool) -> bool:
        """After each sample. Returns whether a standstill has begun or ended with it."""
        self._is_told_to_end = is_told_to_end
        seconds, limit = self._still_seconds(), self._update and self._update.orders.stall_seconds
        is_near = limit and seconds >= limit - _SAMPLING_SHARE * self._stall_after
        if not (is_near or self._node.is_aborted) or self._is_excused():
            self._ranks.needs_orders |= bool(self._sampler and self._stall)  # it may be over
            self._sampler = None
        else:
            self._sample()
        edge_seconds = max(_EDGE_SECONDS, _EDGE_STEPS * (self._node.timeline.step_seconds or 0.0))
        is_allowed = self._has_edge or self._node.time > self._edge_at + _EDGES_APART_SECONDS
        had_edge, self._has_edge = self._has_edge, bool(limit) and seconds > edge_seconds
        self._has_edge &= is_allowed
        if self._has_edge > had_edge:
            self._edge_at = self._node.time
        return self._has_edge != had_edge

    def report(self) -> NodeReport:
        """The node's, with what the lead must know to tell a stall."""
        trainees = self._trainees()
        standstill = NodeStandstill(
            seconds=round(self._still_seconds(), 3),
            is_excused=self._is_excused(),
            has_finished=not trainees or all(map(_has_finished, self._ranks.all)),
            ranks=tuple(trainee.rank for trainee in trainees),
            groups=self._sampler.groups if self._sampler else (),
        )
        return replace(self._node.report(), standstill=standstill)

    def exchange(self) -> None:
        """Beside the exchange through the store, in case that has come to a halt too."""
        if not (self._sampler and self._update):
            return
        if self._lead:
            if self._exchange.reports:
                self._lead.hear(self._exchange.reports.pop(), self._node.time)
            self._exchange.exchange(self._stall)
        elif self._node.time > self._heard_at + 2 * self._update.orders.observe_seconds + 1:
            self._exchange.exchange(self.report())
            if (left := self._exchange.stall) and left.time > max(self._began, self._heard_at):
                self._stall = left

    def say(self, notice: Notice) -> None:
        """Through the first rank that can still print, or else straight to a rank's stderr."""
        sampler, ranks = self._sampler, [self._ranks.timing, *self._ranks.all]
        if sampler is None:
            self._ranks.first.send(Say(notice=notice))
            return
        living = [rank for rank in ranks if not rank.ended]
        able = [rank for rank in living if not sampler.is_mute(rank.hello.view.pid)]
        (able or ranks)[0].channel.send(Say(notice=notice))
        if living and not able:
            with suppress(OSError):
                flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
                descriptor = os.open(f"/proc/{living[0].hello.view.pid}/fd/2", flags)
                with os.fdopen(descriptor, "wb", 0) as log:
                    log.write(f"\ngreentrain: {notice.text}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        """Before the node's ranks are let go."""
        self.exchange()
        is_last = self._lead and all(one.status != "running" for one in self._lead.totals.reports)
        self._exchange.close(_DISK_SECONDS, tidies=bool(is_last))

    def kill_ranks(self) -> None:
        """Those that could not end by themselves. `greentrain run` ends its own command."""
        ranks = () if self._node.header.wrapper else self._ranks.all
        views = (rank.hello.view for rank in ranks if _is_here(rank) and not rank.ended)
        births = {view.pid: birth(view.pid) for view in views}
        give_up = time.monotonic() + _LEAVING_SECONDS
        while births := {pid: born for pid, born in births.items() if is_running(pid, born)}:
            if time.monotonic() > give_up:
                break
            time.sleep(0.05)
        for pid in births:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _sample(self) -> None:
        self._sampler = sampler = self._sampler or StackSampler(self._stall_after)
        ended = {
            rank.hello.rank: "has ended" if rank.state.outcome != "running" else "has died"
            for rank in self._ranks.all
            if rank.ended and not self._node.header.wrapper
        }
        sampler.advance(self._node.time, self._trainees(), ended)
        if (stall := self._stall) is None:
            return
        if stall.aborted and self._abort_at is None:
            self._abort_at, self._node.is_aborted = self._node.time, True
        if stall.stacks and sampler.groups and stall.stacks not in self._written:
            self._written.add(stall.stacks)
            # A path is never taken from the store.
            folder = layout.stall_dir(self._run_dir, self._node.header.attempt, stall.step)
            name = f"node-{layout.file_stem(self._node.header.node)}.txt"
            self._exchange.write(folder / name, "\n".join([*sampler.in_full(), ""]))
            if self._lead:
                self._exchange.write(folder / "all-ranks.txt", self._lead.stalls.overview)

    def _trainees(self) -> list[Trainee]:
        if self._node.header.wrapper:
            return [worker for rank in self._ranks.all for worker in rank.state.workers]
        return [
            Trainee(rank.hello.rank, rank.hello.view.pid * _is_here(rank), rank.marks.newest.step)
            for rank in self._ranks.all
        ]

    def _still_seconds(self) -> float:
        now = self._node.time - self._clock_offset
        return max(0.0, now - max(rank.moved_at for rank in self._ranks.all))

    def _is_excused(self) -> bool:
        phases = (rank.marks.newest.phase for rank in self._ranks.all if not rank.ended)
        return self._is_told_to_end or any(map(self._node.timeline.is_apart, phases))


def _is_here(rank: Rank) -> bool:
    """Whether its pid means the same to the agent."""
    return rank.hello.machine == machine_id()


def _has_finished(rank: Rank) -> bool:
    return rank.ended or rank.state.stopped_at == rank.marks.newest.step
