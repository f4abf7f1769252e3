"""A Pushgateway's HTTP API.

prometheus_client's own push takes any 200 for success, a login page's included.
"""

from __future__ import annotations

import base64
import json
import time
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from greentrain_exporters.metrics.exposition import CONTENT_TYPE
from greentrain_exporters.transport import remote
from greentrain_exporters.transport.remote import RemoteError, quoted

JOB = "greentrain"
_MAX_REPLY_BYTES = 256 << 20
_LOGIN = "answers with a web page, as a login does. Give a URL that reaches the gateway itself"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any) -> None:
        """A redirect leads to a login page, and would take the password along."""


class Gateway:
    def __init__(self, url: str) -> None:
        self.url = remote.without_password(url).removesuffix("/metrics")
        self._headers = {"Content-Type": CONTENT_TYPE}
        parts = urlsplit(url)
        if parts.username is not None:
            secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        proxies = urllib.request.ProxyHandler({} if remote.is_loopback(url) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def replace_group(self, key: Mapping[str, str], page: bytes) -> None:
        self._change("PUT", key, page)

    def delete_quiet_groups(self, older_seconds: float) -> list[dict[str, str]]:
        """Delete greentrain's groups that have not been pushed to for a while, and name them."""
        try:
            groups = json.loads(self._call("GET", "/api/v1/metrics"))["data"]
            quiet = [
                {name: value for name, value in group["labels"].items() if name != "job"}
                for group in groups
                if group["labels"].get("job") == JOB
                and time.time() - float(group["push_time_seconds"]["metrics"][0]["value"])
                > older_seconds
            ]
        except (ValueError, LookupError, TypeError):
            raise self.error(_LOGIN) from None
        for key in quiet:
            self._change("DELETE", key)
        return quiet

    def error(self, what: str) -> RemoteError:
        return RemoteError(f"The Pushgateway at {self.url} {what}")

    def _change(self, method: str, key: Mapping[str, str], page: bytes | None = None) -> None:
        path = "".join(
            f"/{name}@base64/{base64.urlsafe_b64encode(value.encode()).decode() or '='}"
            for name, value in key.items()
        )
        if self._call(method, f"/metrics/job/{JOB}{path}", page, limit=1024).strip():
            raise self.error(_LOGIN)  # a gateway's yes has no body

    def _call(
        self, method: str, path: str, body: bytes | None = None, limit: int = _MAX_REPLY_BYTES
    ) -> bytes:
        request = urllib.request.Request(self.url + path, body, self._headers, method=method)
        try:
            try:
                with self._opener.open(request, timeout=remote.TIMEOUT_SECONDS) as reply:
                    return bytes(reply.read(limit))
            except HTTPError as refusal:
                with refusal:
                    status, text = refusal.code, refusal.read(1024).decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise self.error(remote.why_unreachable(error)) from None
        raise self.error(_why_refused(status, text))


def _why_refused(status: int, text: str) -> str:
    if status in (401, 403):
        return f"refuses the login ({status}). Give it in the URL, as https://USER:PASSWORD@HOST"
    if status < 400:
        return _LOGIN
    if status in (404, 405):
        return f"has no push API ({status}). Give the gateway's base URL"
    said = "" if "<" in text or not text.strip() else f": {quoted(text)}"
    return f"answers {status}{said}. Its log may say why"
