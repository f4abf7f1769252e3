"""One HTTP request to an intensity service. No message from here holds a secret."""

from __future__ import annotations

import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Mapping
from typing import Any

from greentrain.version import __version__

TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 16 << 20


class ServiceError(Exception):
    def __init__(self, text: str, status: int = 0, retry_seconds: float = 0.0) -> None:
        super().__init__(text)
        self.status = status
        self.retry_seconds = retry_seconds

    @property
    def is_refusal(self) -> bool:
        """Whether the request itself is at fault, so that asking again will not help."""
        return self.status in (400, 401, 403, 404, 422)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the token to another host."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


def get(url: str, headers: Mapping[str, str], secrets: Iterable[str]) -> bytes:
    own = {"Accept": "application/json", "User-Agent": f"greentrain/{__version__}"}
    request = urllib.request.Request(url, headers={**own, **headers})
    try:
        try:
            opener = urllib.request.build_opener(_NoRedirects)
            with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                return _read(response)
        except urllib.error.HTTPError as error:
            with error:
                raise _status_error(error, secrets) from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        text = getattr(cause, "strerror", None) or type(cause).__name__
        raise ServiceError(f"no answer ({text})") from None


def _read(response: Any) -> bytes:
    """The socket's timeout alone would let a reply trickle in for ever."""
    deadline, body = time.monotonic() + 3 * TIMEOUT_SECONDS, bytearray()
    while chunk := response.read1(1 << 16):
        body += chunk
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(body) > MAX_REPLY_BYTES:
            raise ServiceError(f"the reply is over {MAX_REPLY_BYTES >> 20} MiB")
    return bytes(body)


def _status_error(error: urllib.error.HTTPError, secrets: Iterable[str]) -> ServiceError:
    body = _read(error)[:4096].decode(errors="replace")
    for secret in filter(None, secrets):
        body = body.replace(secret, "...")
    said = re.findall(r'"(?:message|error|detail)"\s*:\s*"([ !#-\[\]-~]{1,200})"', body)
    retry = error.headers.get("Retry-After", "")
    text = f"HTTP {error.code}" + (f", {said[-1]!r}" if said else "")
    return ServiceError(text, error.code, float(retry) if retry.isdecimal() else 0.0)
