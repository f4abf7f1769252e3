"""The ranks of this node, as the agent knows them."""

from __future__ import annotations

import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from greentrain.agent.ipc.channel import Channel, is_own
from greentrain.agent.ipc.marks import Mark
from greentrain.agent.ipc.protocol import AnyMessage, Flush, Hello, RankState
from greentrain.agent.measuring.mark_reader import MarkReader
from greentrain.core.processes import is_running, machine_id
from greentrain.hardware.interface import DeviceRef

_NEWEST_MARKS = 4


class Rank(Struct):
    hello: Hello
    channel: Channel
    marks: MarkReader
    state: RankState
    lost: bool = False
    workers_moved_at: float = 0.0

    @property
    def moved_at(self) -> float:
        """The monotonic time of its latest step or change of phase, on the CPU or the GPU."""
        marks = self.marks
        return max(marks.newest.monotonic, marks.finished.monotonic, self.workers_moved_at)

    @property
    def devices(self) -> tuple[DeviceRef, ...]:
        return self.hello.view.devices + self.state.devices

    @property
    def ended(self) -> bool:
        return self.lost or self.state.outcome != "running"


class Ranks:
    """Owns the channels to the node's ranks, and each rank's newest state.

    `first` is the channel of the rank that started the agent; it also relays to the store.
    """

    def __init__(self, first: Channel, listener: socket.socket) -> None:
        self.first = first
        self.first_is_gone = False
        self.all: list[Rank] = []
        self.on_node = 1  # ranks that were seen here, with or without a Monitor
        self.awaiting_flush: list[Channel] = []
        self.needs_orders = False  # a rank has begun to wait for orders
        self._listener = listener
        self._by_channel: dict[Channel, Rank] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(first, selectors.EVENT_READ, first)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    @property
    def timing(self) -> Rank:
        """The rank whose steps and phases stand for the node."""
        return self._by_channel.get(self.first, self.all[0])

    @property
    def ended(self) -> bool:
        return all(rank.ended for rank in self.all)

    @property
    def has_failure(self) -> bool:
        return any(rank.ended and rank.state.outcome != "completed" for rank in self.all)

    def poll(self, seconds: float) -> Iterator[AnyMessage]:
        """Wait for news. Ranks' own states are kept here; other messages are passed on."""
        if self.first.flush():
            seconds = min(seconds, 0.01)
        for key, _ in self._selector.select(max(0.0, seconds)):
            if key.data is None:
                self._accept()
            else:
                yield from self._receive(key.data)

    def read_marks(self, now: float, final: bool = False) -> list[Mark]:
        """Catch up with every rank, and return those of the timing rank's new marks that matter.

        However fast the steps come, these are only the changes of phase and the newest steps.
        """
        for rank in self.all:
            if rank is not self.timing:
                rank.marks.read(now, final)
        marks = self.timing.marks.read(now, final)
        newest = sum(mark.monotonic <= now for mark in marks) - _NEWEST_MARKS
        return [
            mark
            for index, mark in enumerate(marks)
            if index == 0 or index >= newest or mark.phase != marks[index - 1].phase
        ]

    def count(self, unit: str, step: int | None = None) -> float:
        """All ranks' tokens or samples. One that is not at `step` is taken at its mean rate."""
        marks = [rank.marks.newest for rank in self.all]
        total: float = sum(
            getattr(mark, unit)
            if step is None or mark.step in (0, step)
            else getattr(mark, unit) * step / mark.step
            for mark in marks
        )
        return total

    def find_the_dead(self) -> None:
        """A forked child can hold a killed rank's socket open, so its end alone will not do."""
        for rank in self.all:
            visible = rank.hello.machine == machine_id()
            if visible and not rank.ended and not is_running(rank.hello.view.pid):
                rank.lost = True
                self.first_is_gone |= rank.channel is self.first

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            if not is_own(connection):
                connection.close()
                return
            channel = Channel(connection)
            self._selector.register(channel, selectors.EVENT_READ, channel)

    def _receive(self, channel: Channel) -> Iterator[AnyMessage]:
        messages = channel.receive()
        if messages is None:
            self._selector.unregister(channel)
            channel.close()
            self.first_is_gone |= channel is self.first
            if channel in self._by_channel:
                self._by_channel[channel].lost = True
        for message in messages or ():
            if isinstance(message, Hello) and channel.descriptors:
                marks = MarkReader(channel.descriptors.popleft())
                self._by_channel[channel] = Rank(message, channel, marks, message.state)
                self.all.append(self._by_channel[channel])
            elif isinstance(message, RankState) and channel in self._by_channel:
                rank = self._by_channel[channel]
                self.needs_orders |= message.waiting_at not in (None, rank.state.waiting_at)
                if set(message.workers) - set(rank.state.workers):
                    rank.workers_moved_at = time.monotonic()
                rank.state = message
            elif isinstance(message, Flush):
                self.awaiting_flush.append(channel)
            elif channel is self.first:
                yield message
