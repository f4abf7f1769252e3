"""Grafana's HTTP API, through the grafana-api package. Nothing else imports that package.

It takes any JSON for success and trips over an HTML error, so every reply is checked here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit
from zlib import crc32

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.io import http
from greentrain.core.io.http import RemoteError, quoted
from greentrain.settings.export import GRAFANA_TOKEN_VARIABLE

MAX_UID_LENGTH = 40
_NOT_GRAFANA = (
    "answers with a login page or another service's reply. Give Grafana's base URL, "
    "and have its /api let through any single sign-on in front of it"
)


def folder_uid(path: Sequence[str]) -> str:
    """The same for the same path, so that two people who push at once make one folder."""
    text = "/".join(path)
    slug = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if slug == text and len(slug) <= MAX_UID_LENGTH:
        return slug
    return f"{slug[: MAX_UID_LENGTH - 9]}-{crc32(text.encode()):08x}".lstrip("-")


def _tls_adapter() -> Any:
    """Makes `requests` trust what greentrain's other requests trust, beside its own list."""
    from requests.adapters import HTTPAdapter

    class Adapter(HTTPAdapter):
        def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
            conn.conn_kw["ssl_context"] = context
            super().cert_verify(conn, url, True, cert)

    context = http.tls_context()
    return Adapter()


class Grafana:
    def __init__(self, url: str, token: str) -> None:
        from grafana_api.grafana_api import GrafanaAPI

        self.url = url.removesuffix("/api")
        parts = urlsplit(self.url)
        self._api = GrafanaAPI(
            token,
            host=parts.netloc,
            url_path_prefix=f"{parts.path}/".lstrip("/"),
            protocol=parts.scheme,
            timeout=http.TIMEOUT_SECONDS,
        )
        self._api.s.hooks["response"].append(self._check)
        self._api.s.trust_env = not http.is_loopback(url)
        if parts.scheme == "https":
            self._api.s.mount("https://", _tls_adapter())

    def ensure_folder(self, path: Sequence[str]) -> str:
        """The uid of the folder at `path`, made if need be. The top level's is empty."""
        uid = ""
        for depth, title in enumerate(path, start=1):
            parent = uid
            uid = self._find_folder(title, parent) or self._make_folder(path[:depth], parent)
        return uid

    def find_prometheus(self, wanted: str) -> dict[str, Any]:
        """The Prometheus data source with this name or uid."""
        sources = [item for item in self._list("/datasources") if item.get("type") == "prometheus"]
        for source in sources:
            if wanted in (source.get("name"), source.get("uid")):
                return source
        names = [quoted(source.get("name")) for source in sources]
        hint = did_you_mean(wanted, names) or f" It has: {', '.join(names) or 'none'}"
        raise SettingError(f"Grafana has no Prometheus data source {wanted!r}.{hint}")

    def save_dashboard(self, dashboard: Mapping[str, Any], folder: str, message: str) -> str:
        """Create or replace it, and return its address."""
        body = {
            "dashboard": {**dashboard, "id": None},
            "folderUid": folder,
            "overwrite": True,
            "message": message,
        }
        if self._post("/dashboards/db", body, "status") != "success":
            raise self.error(f"did not save {dashboard['title']!r}. Its log may say why")
        return f"{self.url}/d/{dashboard['uid']}"

    def annotate(self, unix_time: float, text: str, tags: Sequence[str]) -> None:
        body = {"time": round(unix_time * 1000), "text": text, "tags": list(tags)}
        self._post("/annotations", body, "id")

    def error(self, what: str) -> RemoteError:
        return RemoteError(f"Grafana at {self.url} {what}")

    def _find_folder(self, title: str, parent: str) -> str | None:
        folders = self._list(f"/folders?parentUid={parent}" if parent else "/folders")
        same = (item for item in folders if str(item.get("title")).lower() == title.lower())
        return next((str(item.get("uid")) for item in same), None)

    def _make_folder(self, path: Sequence[str], parent: str) -> str:
        body = {"uid": folder_uid(path), "title": path[-1]}
        try:
            return str(
                self._post("/folders", body | ({"parentUid": parent} if parent else {}), "uid")
            )
        except RemoteError as refusal:
            if refusal.status not in (409, 412):
                raise
        return self._find_folder(path[-1], parent) or body["uid"]  # made just now, or renamed

    def _list(self, path: str) -> list[dict[str, Any]]:
        reply = self._call("GET", path)
        if not isinstance(reply, list) or not all(isinstance(item, dict) for item in reply):
            raise self.error(_NOT_GRAFANA)
        return reply

    def _post(self, path: str, body: Mapping[str, Any], field: str) -> object:
        reply = self._call("POST", path, body)
        if not isinstance(reply, dict) or field not in reply:
            raise self.error(_NOT_GRAFANA)
        return reply[field]

    def _call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> object:
        try:
            return getattr(self._api, method)(path, json=body)
        except ValueError:
            raise self.error(_NOT_GRAFANA) from None
        except OSError as error:
            raise self.error(http.why_unreachable(error, self.url)) from None

    def _check(self, reply: Any, **_: object) -> None:
        """Sees each reply before the package does, and before any redirect is followed."""
        if reply.status_code >= 300:
            raise RemoteError(str(self.error(self._why_refused(reply))), reply.status_code)

    def _why_refused(self, reply: Any) -> str:
        status = reply.status_code
        if refusal := http.proxy_refusal(self.url, status, reply.text):
            return refusal
        if status < 400:
            secure = self.url.replace("http://", "https://", 1)
            if secure != self.url and reply.headers.get("Location", "").startswith(f"{secure}/api"):
                return f"redirects to HTTPS. Give {secure}"
            return _NOT_GRAFANA
        if status == 401:
            return (
                "does not accept the token (401). "
                f"Set {GRAFANA_TOKEN_VARIABLE} to a service account's token that has not expired"
            )
        try:
            said = f"{status}: {quoted(reply.json()['message']).rstrip('.')}"
        except (ValueError, LookupError, TypeError):
            said = str(status)
        if status == 403:
            return f"does not let this token do that ({said}). Give its account the Editor role"
        if status == 404:
            return f"has no such API or folder ({said}). Give Grafana's base URL"
        return f"answers {said}. Its log, or that of a proxy in front of it, may say why"
