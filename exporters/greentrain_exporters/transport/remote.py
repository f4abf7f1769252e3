"""What the clients of Pushgateway and Grafana share: how to say that a server failed."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from greentrain.core.errors import GreentrainError

TIMEOUT_SECONDS = 10.0
_QUOTED_CHARACTERS = 200


class RemoteError(GreentrainError):
    """A server did not do as asked. The message holds no secret."""


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def is_loopback(url: str) -> bool:
    """Compute nodes often have a proxy set, and a proxy's loopback is not ours."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def quoted(text: object) -> str:
    """A server's own words, as one short line that cannot steer a terminal."""
    line = " ".join(str(text)[: 4 * _QUOTED_CHARACTERS].split())
    return "".join(filter(str.isprintable, line))[:_QUOTED_CHARACTERS]


def why_unreachable(error: BaseException) -> str:
    """The root cause, from under the layers that HTTP libraries wrap around it."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return "does not answer in time. Check the URL, and that this machine may reach it"
    reason = quoted(getattr(error, "strerror", None) or error)
    return f"cannot be reached ({reason}). Check the URL, and that this machine may reach it"
