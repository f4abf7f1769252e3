"""A rank's connection to its node's agent. The rank that started the agent also restarts it."""

from __future__ import annotations

import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from greentrain.agent.ipc.channel import Channel, close_listener, connect
from greentrain.agent.ipc.protocol import (
    AnyMessage,
    Assignment,
    Done,
    Hello,
    LeadUpdate,
    Message,
    Ready,
    Reports,
)
from greentrain.agent.ipc.spawn import spawn_agent
from greentrain.core.processes import birth, is_running
from greentrain.ledger.records import JobState
from greentrain.training.log import warn

# An agent sends a message at least every five seconds.
_HUNG_AFTER_SECONDS = 60.0
_MAX_RESTARTS = 5
_RESTARTS_FORGOTTEN_AFTER_SECONDS = 600.0


class AgentSupervisor:
    """Starts the node's agent, replaces it if it dies or hangs, and owns its listening socket.

    One rank on each node has one.
    """

    def __init__(self, listener: socket.socket, log_path: Path) -> None:
        self.assignment: Assignment | None = None
        # The newest that have passed to and from a lead, for its replacement to go on from:
        self.reports: list[str] = []
        self.job: JobState | None = None
        self.pid: int | None = None
        self.born: float | None = None
        self.listener = listener
        self._log_path = log_path
        self._cwd = "/"
        with suppress(OSError):  # it may have been deleted
            self._cwd = str(Path.cwd())
        self._restarts: list[float] = []
        try:
            log_path.parent.mkdir(parents=True, exist_ok=True)
            self._log = log_path.open("ab")
        except OSError:  # the agent says that it cannot record, and keeps the budget all the same
            self._log = Path(os.devnull).open("ab")  # noqa: SIM115

    def spawn(self) -> Channel:
        return spawn_agent(self.listener, self._log.fileno(), self._cwd)

    def next_assignment(self) -> Assignment | None:
        """The assignment for a replacement agent, or None if agents keep dying."""
        now = time.monotonic()
        self._restarts = [t for t in self._restarts if now - t < _RESTARTS_FORGOTTEN_AFTER_SECONDS]
        if self.assignment is None or len(self._restarts) >= _MAX_RESTARTS:
            warn(
                "The agent keeps failing, so this node is no longer measured. Run `greentrain "
                f"restore` here in case a cap was left lowered, and see {self._log_path}."
            )
            self.close()
            return None
        self._restarts.append(now)
        self.assignment = replace(self.assignment, restarts=self.assignment.restarts + 1)
        reports = [*self.assignment.reports, *self.reports]  # two of a node give its power
        return replace(self.assignment, reports=reports, last_job=self.job)

    def send_signal(self, number: int) -> None:
        if self.pid is not None and is_running(self.pid, self.born):
            with suppress(OSError):
                os.kill(self.pid, number)

    def take_log(self) -> str:
        """The last line that a failed start left, removing the file."""
        with suppress(OSError):
            lines = self._log_path.read_text(errors="backslashreplace").strip().splitlines()
            self._log_path.unlink()
            return lines[-1] if lines else ""
        return ""

    def close(self) -> None:
        close_listener(self.listener)
        self._log.close()


class AgentLink:
    """Owns one rank's socket to the agent, and reconnects when the agent is replaced."""

    def __init__(
        self,
        address: str,
        supervisor: AgentSupervisor | None,
        ring: int,
        hello: Callable[[], Hello],
    ) -> None:
        self.supervisor = supervisor
        self.done = threading.Event()  # the agent has sent `Done`, or is lost
        self.closed = threading.Event()
        self._address = address
        self._ring = os.dup(ring)  # kept for an agent's replacement
        self._hello = hello
        self._leaving = False
        self._inbox: list[AnyMessage] = []
        self._channel = self._open()

    def send(self, message: Message) -> None:
        if isinstance(message, Reports) and self.supervisor:
            self.supervisor.reports = message.encoded
        self._channel.send(message)

    def receive(self, seconds: float) -> AnyMessage | None:
        """The next message, if one comes in time. Raises EOFError when the agent is gone."""
        if not self._inbox:
            with selectors.PollSelector() as selector:
                sending = selectors.EVENT_WRITE * self._channel.flush()
                selector.register(self._channel, selectors.EVENT_READ | sending)
                events = selector.select(seconds)
            if any(mask & selectors.EVENT_READ for _, mask in events):
                messages = self._channel.receive()
                if messages is None:
                    raise EOFError
                self._inbox += messages
        message = self._inbox.pop(0) if self._inbox else None
        if isinstance(message, Ready) and self.supervisor:
            self.supervisor.pid, self.supervisor.born = message.pid, birth(message.pid)
        elif isinstance(message, LeadUpdate) and self.supervisor:
            self.supervisor.job = message.job
        return message

    def listen(self, deliver: Callable[[AnyMessage], None]) -> None:
        """Pass on messages until the end. This is the body of a thread."""
        try:
            while not self._leaving:
                try:
                    self._listen_to_one_agent(deliver)
                except EOFError:
                    if self._leaving or self.done.is_set() or not self._reopen():
                        return
        finally:
            self.done.set()
            self.close()

    def hang_up(self) -> None:
        self._leaving = True
        self._channel.hang_up()

    def close(self) -> None:
        self._channel.close()
        if self.supervisor:
            self.supervisor.close()
        os.close(self._ring)
        self.closed.set()

    def close_in_child(self) -> None:
        """Drop a forked child's copies, without closing the parent's connection."""
        self._channel.close()
        if self.supervisor:
            self.supervisor.listener.close()

    def _listen_to_one_agent(self, deliver: Callable[[AnyMessage], None]) -> None:
        # Counted in waits, not by the clock, so that a job that was suspended kills nothing.
        quiet_waits = 0
        while True:
            began = time.monotonic()
            if (message := self.receive(_HUNG_AFTER_SECONDS / 3)) is not None:
                quiet_waits = 0
                deliver(message)
                if isinstance(message, Done):
                    self.done.set()
            elif time.monotonic() - began >= _HUNG_AFTER_SECONDS / 3:
                quiet_waits += 1
                if quiet_waits == 3 and self.supervisor:
                    self.supervisor.send_signal(signal.SIGKILL)

    def _open(self) -> Channel:
        channel = self.supervisor.spawn() if self.supervisor else connect(self._address)
        channel.send_descriptor(self._ring)
        channel.send(self._hello())
        return channel

    def _reopen(self) -> bool:
        assignment = self.supervisor.next_assignment() if self.supervisor else None
        if self.supervisor and assignment is None:
            return False
        dead = self._channel
        try:
            self._channel = self._open()
        except OSError:
            return False
        dead.close()
        # Again, in case the rank's state changed while it was still talking to the dead agent.
        self.send(self._hello().state)
        if assignment:
            self.send(assignment)
        return True
