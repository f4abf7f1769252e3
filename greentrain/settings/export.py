"""Settings that turn exporters on, each named like its entry point, and those that tune them."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from greentrain.core.errors import SettingError
from greentrain.core.units import parse_seconds
from greentrain.settings.declare import one_of, parse_path, parse_text, setting

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 9477
GRAFANA_TOKEN_VARIABLE = "GREENTRAIN_GRAFANA_TOKEN"
MAX_URL_LENGTH = 2000
MAX_LINGER_SECONDS = 300.0
_OFF = ("off", "false", "no", "none")
_ADDRESS = r"(?a)(?:(?:\[(?P<six>[^]]+)\]|(?P<host>[^:]*)):)?(?P<port>\d{1,5})"
_HOST = r"(?a)(\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?"

Detail = Literal["auto", "gpu", "node", "run"]


class Address(Struct, frozen=True):
    host: str
    port: int  # 0: any that is free

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_host(text: str) -> bool:
    if ":" not in text and not re.fullmatch(r"[\d.]+", text):
        return re.fullmatch(_HOST, text) is not None
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def parse_address(value: object) -> Address | None:
    """Where to listen. A port alone means loopback, so that nothing is exposed by accident."""
    text = parse_text(value)
    if text.lower() in _OFF:
        return None
    if text.lower() in ("on", "true", "yes"):
        return Address(LOOPBACK, DEFAULT_PORT)
    match = re.fullmatch(_ADDRESS, re.sub(r"^http://|/(metrics)?$", "", text))
    host = match and (match["six"] or match["host"] or LOOPBACK)
    if not match or not host or not _is_host(host):
        raise SettingError(
            f"{text!r} should be an address to listen on, such as '{LOOPBACK}:{DEFAULT_PORT}', "
            f"or '0.0.0.0:{DEFAULT_PORT}' to be reached from other machines"
        )
    port = int(match["port"])
    if port > 65535 or 0 < port < 1024:
        raise SettingError(f"port {port} should lie between 1024 and 65535, or be 0 for any")
    return Address(host, port)


def parse_url(value: object) -> str | None:
    """A server's base URL. Messages leave the value out, since it may hold a password."""
    text = str(value).strip()
    if text.lower() in _OFF:
        return None
    example = "such as 'http://monitor.example.org:9091'"
    if len(text) > MAX_URL_LENGTH or not re.fullmatch(r"[!-~]+", text):
        raise SettingError(f"should be a URL of plain ASCII without spaces, {example}")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.port != 0 and _is_host(parts.hostname or "")
    except ValueError:
        usable = False
    if not usable or (text.isdigit() or text.lower() in ("on", "true", "yes")):
        raise SettingError(f"should be a URL with a valid host and port, {example}")
    if parts.scheme not in ("http", "https"):
        raise SettingError(f"should start with http:// or https://, {example}")
    if parts.query or parts.fragment:
        raise SettingError("should be the server's base URL, with nothing after a '?' or '#'")
    return parts.geturl().rstrip("/")


def parse_grafana_url(value: object) -> str | None:
    url = parse_url(value)
    if url and "@" in urlsplit(url).netloc:
        raise SettingError(
            "should hold no user or password; "
            f"put a service account's token in {GRAFANA_TOKEN_VARIABLE}"
        )
    return url


def parse_linger(value: object) -> float:
    seconds = 0.0 if str(value).strip() == "0" else parse_seconds(value)
    if seconds > MAX_LINGER_SECONDS:
        raise SettingError(f"{value!r} would hold the job's nodes too long; the limit is 5min")
    return seconds


def grafana_token() -> str:
    """The token for Grafana, once it is certain that there is a client to use it."""
    if find_spec("grafana_api") is None:
        raise SettingError("Grafana's client is missing. Run: pip install 'greentrain[grafana]'")
    token = os.environ.get(GRAFANA_TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise SettingError(
            f"{GRAFANA_TOKEN_VARIABLE} should hold the token of a Grafana service account with "
            "the Editor role (Administration > Users and access > Service accounts)"
        )
    return token


def check_folder(name: str, folder: Path) -> None:
    import tempfile

    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SettingError(
            f"{name}: cannot write to {folder} ({error.strerror}). Give a folder that you may use"
        ) from None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ExportSettings:
    """The part of `Settings` about where metrics go."""

    prometheus: Address | None = setting(
        None, parse_address, "Serve /metrics on each node, such as '127.0.0.1:9477'."
    )
    prometheus_sd_dir: Path | None = setting(
        None, parse_path, "A folder that Prometheus watches (file_sd) to find the run's nodes."
    )
    prometheus_linger: float = setting(
        0.0,
        parse_linger,
        "How long the run's end may wait for a last scrape or push, such as '30s'.",
    )
    pushgateway: str | None = setting(None, parse_url, "A Pushgateway's URL.", private=True)
    textfile_dir: Path | None = setting(None, parse_path, "node_exporter's textfile folder.")
    metrics_detail: Detail = setting(
        "auto",
        one_of("auto", "gpu", "node", "run"),
        "The finest series to export: gpu, node or run. auto thins out only large pushes.",
    )
    grafana: str | None = setting(
        None, parse_grafana_url, "A Grafana's URL, to annotate the run's start, actions and end."
    )

    def check_exports(self) -> None:
        """Checks that hold only where the run is, so they are no part of parsing."""
        if self.prometheus_sd_dir and not self.prometheus:
            raise SettingError(
                "prometheus_sd_dir lists addresses to scrape, so it needs prometheus too, "
                "such as prometheus='0.0.0.0:0'"
            )
        for name in ("prometheus_sd_dir", "textfile_dir"):
            if folder := getattr(self, name):
                check_folder(name, folder)
        if self.grafana:
            grafana_token()
