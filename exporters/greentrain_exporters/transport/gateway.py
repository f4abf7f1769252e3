"""A Pushgateway's HTTP API.

prometheus_client's own push takes any 200 for success, a login page's included.
"""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from greentrain.core.io import http
from greentrain.core.io.http import RemoteError, quoted
from greentrain_exporters.metrics.exposition import CONTENT_TYPE

JOB = "greentrain"
_MAX_LIST_BYTES = 256 << 20
_LOGIN = "answers with a web page, as a login does. Give a URL that reaches the gateway itself"


class Gateway:
    def __init__(self, url: str) -> None:
        self.url = http.without_password(url).removesuffix("/metrics")
        self._headers = {"Content-Type": CONTENT_TYPE}
        parts = urlsplit(url)
        self._secrets: list[str] = []
        if parts.username is not None:
            password = unquote(parts.password or "")
            login = base64.b64encode(f"{unquote(parts.username)}:{password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
            self._secrets = [login, password]

    def replace_group(self, key: Mapping[str, str], page: bytes) -> None:
        self._change("PUT", key, page)

    def delete_quiet_groups(self, older_seconds: float) -> list[dict[str, str]]:
        """Delete greentrain's groups that have not been pushed to for a while, and name them."""
        try:
            groups = json.loads(self._call("GET", "/api/v1/metrics", limit=_MAX_LIST_BYTES))["data"]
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
        if self._call(method, f"/metrics/job/{JOB}{path}", page).strip():
            raise self.error(_LOGIN)  # a gateway's yes has no body

    def _call(
        self, method: str, path: str, body: bytes | None = None, limit: int = http.MAX_REPLY_BYTES
    ) -> bytes:
        url, headers = self.url + path, self._headers
        try:
            return http.request(method, url, headers, body, secrets=self._secrets, max_bytes=limit)
        except RemoteError as error:
            why = _why_refused(error.status, error.body) if error.status else str(error)
            raise self.error(why) from None


def _why_refused(status: int, text: str) -> str:
    if status in (401, 403):
        return f"refuses the login ({status}). Give it in the URL, as https://USER:PASSWORD@HOST"
    if status < 400:
        return _LOGIN
    if status in (404, 405):
        return f"has no push API ({status}). Give the gateway's base URL"
    said = "" if "<" in text or not text.strip() else f": {quoted(text)}"
    return f"answers {status}{said}. Its log may say why"
