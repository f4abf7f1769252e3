"""HTTP requests to a server that the user has named. No message from here holds a secret.

The standard library's client is imported by the first request, since most runs make none.
"""

from __future__ import annotations

import ipaddress
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from greentrain.core.errors import GreentrainError
from greentrain.version import __version__

TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 16 << 20
_KEPT_CHARACTERS = 4096  # of a refusal's body
_QUOTED_CHARACTERS = 200


class RemoteError(GreentrainError):
    """A server did not do as asked. `status` is 0 if it gave no HTTP error."""

    def __init__(
        self, message: str, status: int = 0, body: str = "", retry_seconds: float = 0.0
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = body
        self.retry_seconds = retry_seconds

    @property
    def is_refusal(self) -> bool:
        """Whether the request itself is at fault, so that asking again will not help."""
        return self.status in (400, 401, 403, 404, 422)


def request(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes | None = None,
    *,
    secrets: Iterable[str] = (),
    max_bytes: int = MAX_REPLY_BYTES,
) -> bytes:
    """The body of a successful reply. Anything else raises RemoteError, a redirect too."""
    import urllib.request
    from http.client import HTTPException

    # Without a handler for redirects, which would carry the credentials to another host, and
    # without one that raises for an error's status.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler({} if is_loopback(url) else None))
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    headers = {"User-Agent": f"greentrain/{__version__}", **headers}
    try:
        asked = urllib.request.Request(url, body, headers, method=method)
        with opener.open(asked, timeout=TIMEOUT_SECONDS) as reply:
            if 200 <= reply.status < 300:
                if len(content := _read(reply, max_bytes + 1)) > max_bytes:
                    raise RemoteError(f"sends a reply of over {max_bytes >> 20} MiB")
                return content
            text = _read(reply, 2 * _KEPT_CHARACTERS).decode("latin-1")  # HTTP's own default
    except (OSError, HTTPException, ValueError) as error:
        raise RemoteError(why_unreachable(error)) from None
    for secret in filter(None, secrets):
        text = text.replace(os.fsencode(secret).decode("latin-1"), "...")
    retry = reply.headers.get("Retry-After", "")
    retry_seconds = float(retry) if retry.isdecimal() else 0.0
    raise RemoteError(f"HTTP {reply.status}", reply.status, text[:_KEPT_CHARACTERS], retry_seconds)


def _read(reply: Any, most_bytes: int) -> bytes:
    """The socket's timeout alone would let a reply trickle in for ever."""
    deadline, body = time.monotonic() + 3 * TIMEOUT_SECONDS, bytearray()
    while len(body) < most_bytes and (chunk := reply.read1(1 << 16)):
        body += chunk
        if time.monotonic() > deadline:
            raise TimeoutError
    return bytes(body)


def why_unreachable(error: BaseException) -> str:
    """The root cause, from under the layers that HTTP libraries wrap around it."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    advice = "Check the URL, and that this machine may reach it"
    if isinstance(error, TimeoutError):
        return f"does not answer in time. {advice}"
    # Other kinds of error quote the URL or a header, which may hold a secret.
    reason = (error.strerror or error) if isinstance(error, OSError) else type(error).__name__
    return f"cannot be reached ({quoted(reason)}). {advice}"


def quoted(text: object) -> str:
    """A server's own words, as one short line that cannot steer a terminal."""
    line = " ".join(str(text)[: 4 * _QUOTED_CHARACTERS].split())
    return "".join(filter(str.isprintable, line))[:_QUOTED_CHARACTERS]


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def is_loopback(url: str) -> bool:
    """Compute nodes often have a proxy set, and a proxy's loopback is not ours."""
    host = ""
    try:
        host = urlsplit(url).hostname or ""
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
