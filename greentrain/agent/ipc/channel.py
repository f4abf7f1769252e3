"""The private local channel between a rank and its node's agent. Sending never blocks."""

from __future__ import annotations

import os
import socket
import struct
import sys
import threading
from collections import deque
from contextlib import suppress

import msgspec

from greentrain.agent.ipc.protocol import AnyMessage, Message
from greentrain.core.io.system_text import from_json, to_json

MAX_BUFFER_BYTES = 16 << 20
# A host that has given SIGPIPE its default action must not die of writing to a dead agent.
_SEND_FLAGS = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a Unix socket that carries a JSON message a line, and file descriptors."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever default the host has set
        self._socket = connection
        # The first is slow to build. Here, a rank does that while its agent starts.
        self._decoder: msgspec.json.Decoder[AnyMessage] = msgspec.json.Decoder(AnyMessage)
        self._sending = threading.RLock()
        self._unsent = bytearray()
        self._received = b""
        self.descriptors: deque[int] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        """Queue `message` and send what fits. If the peer is gone or far behind, it is dropped."""
        with self._sending:
            if len(self._unsent) < MAX_BUFFER_BYTES:
                self._unsent += to_json(message) + b"\n"
            self.flush()

    def send_descriptor(self, descriptor: int) -> None:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
        with suppress(OSError):
            self._socket.sendmsg([b"\n"], [rights], _SEND_FLAGS)

    def flush(self) -> bool:
        """Send what fits, and say whether anything is still waiting."""
        with self._sending:
            try:
                while self._unsent:
                    del self._unsent[: self._socket.send(self._unsent, _SEND_FLAGS)]
            except BlockingIOError:
                return True
            except OSError:
                self._unsent.clear()
            return False

    def receive(self) -> list[AnyMessage] | None:
        """The messages that have arrived, or None at the end. Call it when it is readable."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        except OSError:
            return None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self.descriptors.append(descriptor)
        if not data or len(self._received) > MAX_BUFFER_BYTES:
            return None
        *lines, self._received = (self._received + data).split(b"\n")
        try:
            return [self._decode(line) for line in lines if line]
        except (ValueError, msgspec.DecodeError):
            return None

    def _decode(self, line: bytes) -> AnyMessage:
        try:
            return self._decoder.decode(line)
        except msgspec.DecodeError:
            message: AnyMessage = from_json(line, AnyMessage)
            return message

    def hang_up(self) -> None:
        """End the conversation for both sides, and wake a thread that waits for it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def listen() -> tuple[socket.socket, str]:
    """A listening socket and its address, which leaves no file behind on Linux."""
    name = f"greentrain-{os.urandom(12).hex()}"
    address = f"\0{name}" if sys.platform == "linux" else f"/tmp/{name}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    if sys.platform != "linux":
        os.chmod(address, 0o600)  # noqa: PTH101
    listener.listen(socket.SOMAXCONN)
    return listener, address


def close_listener(listener: socket.socket) -> None:
    with suppress(OSError):
        if isinstance(address := listener.getsockname(), str):
            os.unlink(address)  # noqa: PTH108
    listener.close()


def connect(address: str) -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(5)
        connection.connect(address)
        if not is_own(connection):
            raise PermissionError("the agent's socket belongs to another user")
    except OSError:
        connection.close()
        raise
    return Channel(connection)


def is_own(connection: socket.socket) -> bool:
    """Whether the peer is this user. Anyone can reach a socket in Linux's abstract namespace."""
    if sys.platform != "linux":
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
