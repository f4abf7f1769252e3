"""HTTP requests to a server that the user has named. No message from here holds a secret.

The standard library's client is imported by the first request, since most runs make none.
"""

from __future__ import annotations

import ipaddress
import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from greentrain.core.errors import GreentrainError
from greentrain.version import __version__

if TYPE_CHECKING:
    from ssl import SSLContext

TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 16 << 20
BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL itself reads SSL_CERT_FILE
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
    if url.lower().startswith("https:"):
        opener.add_handler(urllib.request.HTTPSHandler(context=tls_context()))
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
        raise RemoteError(why_unreachable(error, url)) from None
    if refusal := proxy_refusal(url, reply.status, text):
        raise RemoteError(refusal)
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


def tls_context() -> SSLContext:
    """Trusts the system's authorities or SSL_CERT_FILE's, and those of the usual other bundles."""
    import ssl

    context = ssl.create_default_context()
    for path in filter(None, map(os.environ.get, BUNDLE_VARIABLES)):
        with suppress(OSError):  # a container inherits such variables, but not their files
            context.load_verify_locations(*((None, path) if Path(path).is_dir() else (path,)))
    return context


def why_unreachable(error: BaseException, url: str = "") -> str:
    """The root cause, from under the layers that HTTP libraries wrap around it."""
    from ssl import SSLCertVerificationError

    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, SSLCertVerificationError):
        return (
            f"has a certificate that is not trusted ({quoted(error.verify_message)}). For a "
            f"private authority, set {BUNDLE_VARIABLES[0]} or SSL_CERT_FILE to a readable PEM file"
        )
    if tunnel := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return _refused_by_proxy(url, int(tunnel[1]))
    through = f" through the proxy {proxy}" if (proxy := _proxy(url)) else ""
    advice = "Check the URL, and that this machine may reach it"
    if isinstance(error, TimeoutError):
        return f"does not answer in time{through}. {advice}"
    # Other kinds of error quote the URL or a header, which may hold a secret.
    reason = (error.strerror or error) if isinstance(error, OSError) else type(error).__name__
    return f"cannot be reached{through} ({quoted(reason)}). {advice}"


def proxy_refusal(url: str, status: int, body: str) -> str:
    """What to say of a reply that is a proxy's own, or else nothing.

    Only plain HTTP lets a proxy answer in the server's place. The APIs we call refuse in JSON.
    """
    is_theirs = status == 407 or (status == 403 and not body.lstrip().startswith("{"))
    if not (is_theirs and url.lower().startswith("http:") and _proxy(url)):
        return ""
    return _refused_by_proxy(url, status, ", or by a server behind it" * (status == 403))


def _refused_by_proxy(url: str, status: int, doubt: str = "") -> str:
    scheme, host = urlsplit(url).scheme, urlsplit(url).hostname
    login = f"Give its login in {scheme}_proxy, as http://USER:PASSWORD@HOST:PORT"
    fix = login if status == 407 else f"Have it let {host} through"
    return (
        f"is refused by the proxy {_proxy(url)} (HTTP {status}){doubt}. "
        f"{fix}, or add {host} to no_proxy"
    )


def _proxy(url: str) -> str:
    """The host and port of the proxy that a request for `url` goes through, if any."""
    from urllib.request import getproxies, proxy_bypass

    with suppress(ValueError):
        parts = urlsplit(url)
        if not is_loopback(url) and not proxy_bypass(parts.netloc.rpartition("@")[2]):
            return quoted(re.sub(r"^(.*@|\w+://)|/$", "", getproxies().get(parts.scheme, "")))
    return ""


def quoted(text: object) -> str:
    """A server's own words, as one short line that cannot steer a terminal."""
    line = " ".join(str(text)[: 4 * _QUOTED_CHARACTERS].split())
    return "".join(filter(str.isprintable, line))[:_QUOTED_CHARACTERS]


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def is_loopback(url: str) -> bool:
    """Compute nodes often have a proxy set, and a proxy's loopback is not ours."""
    from socket import inet_aton

    with suppress(ValueError, OSError):
        host = (urlsplit(url).hostname or "").removesuffix(".")
        if re.fullmatch(r"(.+\.)?localhost|localhost\.localdomain|ip6-localhost", host):
            return True
        address = ipaddress.ip_address(host if ":" in host else inet_aton(host))  # also 127.1
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as theirs
    return False
