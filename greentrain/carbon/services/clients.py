"""The requests of Electricity Maps, WattTime and NESO. Nothing here runs unless one is named."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, ClassVar
from urllib.parse import urlencode

import msgspec

from greentrain.carbon.places import is_grid_zone, known_place
from greentrain.carbon.services import replies
from greentrain.carbon.services.replies import BadReply, Reply, parse_reply
from greentrain.core.errors import SettingError, naming
from greentrain.core.formatting import utc
from greentrain.core.io import http
from greentrain.core.io.http import RemoteError
from greentrain.core.units import DAY
from greentrain.settings.carbon import CarbonSettings
from greentrain.settings.codecarbon import codecarbon_token

_HALF_HOUR = 1800.0
# What a service says of a refusal, if that is short and printable.
_SERVICE_MESSAGE = re.compile(r'"(?:message|error|detail)"\s*:\s*"([ !#-\[\]-~]{1,200})"')


class Service(ABC):
    """One service's requests for one zone. Constructing it checks settings, and asks nothing."""

    title: ClassVar[str]
    default_url: ClassVar[str]
    url_variable: ClassVar[str]  # for a site's mirror
    poll_seconds: ClassVar[float] = 600.0
    longest_range_seconds: ClassVar[float]
    credentials = "the credentials"  # what to call them, if they are refused

    def __init__(self, zone: str, settings: CarbonSettings, environ: Mapping[str, str]) -> None:
        self.url = (environ.get(self.url_variable) or self.default_url).rstrip("/")
        self.zone = zone
        self._secrets: list[str] = []
        is_local = self.url.startswith("http://") and http.is_loopback(self.url)
        if not is_local and not self.url.startswith("https://"):
            raise SettingError(f"{self.url_variable} must start with https://")
        self._configure(settings, environ)

    @property
    def key(self) -> str:
        """Equal for two services only if they give the same values."""
        return f"{self.title} {self.zone} {self.url}"

    @abstractmethod
    def _configure(self, settings: CarbonSettings, environ: Mapping[str, str]) -> None: ...

    @abstractmethod
    def current(self, now: float) -> Reply:
        """The present value, and whatever else comes with it."""

    def recent(self, now: float) -> Reply:
        """The latest days, to learn the daily pattern from."""
        return self.past(now - self.longest_range_seconds, now)

    def forecast(self) -> Reply | None:
        """None if it comes with the present value."""
        return None

    @abstractmethod
    def past(self, start: float, end: float) -> Reply:
        """The values over at most `longest_range_seconds`."""

    def _get(self, path: str, headers: Mapping[str, str], **query: str) -> bytes:
        url = f"{self.url}{path}{'?' * bool(query)}{urlencode(query)}"
        headers = {"Accept": "application/json", **headers}
        try:
            return http.request("GET", url, headers, secrets=self._secrets)
        except RemoteError as error:
            said = _SERVICE_MESSAGE.findall(error.body)
            message = f"{error}, {said[-1]!r}" if said else str(error)
            raise RemoteError(message, error.status, retry_seconds=error.retry_seconds) from None

    def _checked(self, parser: Callable[[Any], Reply], body: bytes) -> Reply:
        reply = parse_reply(parser, body)
        if reply.kind.place != self.zone:
            raise BadReply(f"the reply is for {reply.kind.place}, not for {self.zone}")
        return reply

    def _keep_token(self, token: str) -> str:
        if not re.fullmatch(r"[!-~]+", token):
            raise SettingError(f"the {self.title} token has spaces or other odd characters in it")
        self._secrets.append(token)
        return token


class ElectricityMaps(Service):
    title = "Electricity Maps"
    default_url = "https://api.electricitymaps.com/v4"
    url_variable = "ELECTRICITYMAPS_API_URL"
    longest_range_seconds = 9 * DAY
    token_variables = (
        "GREENTRAIN_ELECTRICITYMAPS_TOKEN",
        "ELECTRICITYMAPS_API_TOKEN",
        "ELECTRICITYMAPS_TOKEN",
        "ELECTRICITY_MAPS_API_TOKEN",
        "ELECTRICITY_MAPS_TOKEN",
    )

    def _configure(self, settings: CarbonSettings, environ: Mapping[str, str]) -> None:
        self.zone = _electricity_maps_zone(self.zone or settings.region or "")
        token, origin = _first(environ, self.token_variables), "intensity"
        if not token and (theirs := codecarbon_token(environ)):
            token, origin = theirs.text, theirs.origin
            self.credentials = f"the token ({origin})"
        if not token:
            raise SettingError(f"intensity: put your token in {self.token_variables[0]}")
        with naming(origin):
            self._headers = {"auth-token": self._keep_token(token)}
        self._factor = "direct" if settings.intensity_basis == "direct" else "lifecycle"
        self._horizon = {"horizonHours": "48"}

    @property
    def key(self) -> str:
        return f"{super().key} {self._factor}"

    def current(self, now: float) -> Reply:
        return self._ask("latest")

    def recent(self, now: float) -> Reply:
        return self._ask("history")  # the last 24 hours; fewer plans include `past-range`

    def forecast(self) -> Reply:
        """Asks for 48 hours, and for the default length if the subscription refuses that."""
        if self._horizon:
            try:
                return self._ask("forecast", **self._horizon)
            except RemoteError as error:
                if not error.is_refusal:
                    raise
                self._horizon = {}
        return self._ask("forecast")

    def past(self, start: float, end: float) -> Reply:
        return self._ask("past-range", start=_iso(start), end=_iso(end))

    def _ask(self, endpoint: str, **query: str) -> Reply:
        # Without disableCallerLookup, an unknown zone is answered for the caller's address.
        query |= {"emissionFactorType": self._factor, "disableCallerLookup": "true"}
        body = self._get(f"/carbon-intensity/{endpoint}", self._headers, zone=self.zone, **query)
        return self._checked(replies.electricity_maps, body)


class WattTime(Service):
    title = "WattTime"
    default_url = "https://api.watttime.org"
    url_variable = "WATTTIME_API_URL"
    poll_seconds = 300.0
    longest_range_seconds = 30 * DAY

    def _configure(self, settings: CarbonSettings, environ: Mapping[str, str]) -> None:
        if not re.fullmatch(r"[A-Z][A-Z0-9_]{1,29}", self.zone):
            raise SettingError("intensity: name the region, as in 'watttime:CAISO_NORTH'")
        user, password = environ.get("WATTTIME_USER"), environ.get("WATTTIME_PASSWORD")
        token = _first(environ, ("GREENTRAIN_WATTTIME_TOKEN", "WATTTIME_TOKEN"))
        self._login = self._token = ""
        if user and password:
            self._login = b64encode(os.fsencode(f"{user}:{password}")).decode()
            self._secrets += [password, self._login]
        elif token:
            self._token = self._keep_token(token)
        else:
            raise SettingError("intensity: WattTime needs WATTTIME_USER and WATTTIME_PASSWORD")

    def current(self, now: float) -> Reply:
        return self._ask("forecast", horizon_hours="24")

    def recent(self, now: float) -> Reply:
        return self.past(now - 7 * DAY, now)

    def past(self, start: float, end: float) -> Reply:
        return self._ask("historical", start=_iso(start), end=_iso(end))

    def _ask(self, endpoint: str, **query: str) -> Reply:
        def ask() -> Reply:
            headers = {"Authorization": f"Bearer {self._token}"}
            body = self._get(f"/v3/{endpoint}", headers, **query)
            return self._checked(replies.watttime, body)

        query |= {"region": self.zone, "signal_type": "co2_moer"}
        if self._token:
            try:
                return ask()
            except RemoteError as error:
                if error.status != 401 or not self._login:  # a token lasts 30 minutes
                    raise
        self._log_in()
        return ask()

    def _log_in(self) -> None:
        body = self._get("/login", {"Authorization": f"Basic {self._login}"})
        try:
            self._token = self._keep_token(msgspec.json.decode(body)["token"])
        except (ValueError, KeyError, TypeError):
            raise BadReply("logging in gave no token") from None


class Neso(Service):
    title = "NESO"
    default_url = "https://api.carbonintensity.org.uk"
    url_variable = "NESO_API_URL"
    longest_range_seconds = 13 * DAY

    def _configure(self, settings: CarbonSettings, environ: Mapping[str, str]) -> None:
        if self.zone in ("", "GB"):
            self._path = "/intensity/{}"
        elif re.fullmatch(r"[1-9]|1[0-7]", self.zone):
            self._path = f"/regional/intensity/{{}}/regionid/{self.zone}"
        elif match := re.fullmatch(r"([A-Z]{1,2}\d[A-Z\d]?)( \d[A-Z]{2})?", self.zone):
            self._path = f"/regional/intensity/{{}}/postcode/{match[1]}"
        else:
            raise SettingError(
                "intensity: write 'neso', or add a region from 1 to 17 or the first half of a "
                "postcode, as in 'neso:RG10'"
            )

    def current(self, now: float) -> Reply:
        start, new_year = _neso_year(now - _HALF_HOUR)
        reply = self._ask(f"{_iso(start)}/fw48h")
        if start + 2 * DAY >= new_year:
            with suppress(RemoteError):  # the present value is worth having without it
                return _joined(reply, self._ask(f"{_iso(new_year)}/fw48h"))
        return reply

    def past(self, start: float, end: float) -> Reply:
        start, new_year = _neso_year(start)
        if end < new_year:
            return self._ask(f"{_iso(start)}/{_iso(max(end, start + _HALF_HOUR))}")
        return _joined(self._ask(f"{_iso(start)}/{_iso(new_year - 60)}"), self.past(new_year, end))

    def _ask(self, span: str) -> Reply:
        return parse_reply(replies.neso, self._get(self._path.format(span), {}))


SERVICES: dict[str, type[Service]] = {
    "electricitymaps": ElectricityMaps,
    "watttime": WattTime,
    "neso": Neso,
}


def _neso_year(start: float) -> tuple[float, float]:
    """Where to ask from, and the New Year at which NESO cuts that answer off.

    A half hour counts by its end, so the last one of a year comes with the next year's.
    """
    year = utc(start + _HALF_HOUR - 1).year
    first, last = (datetime(y, 1, 1, tzinfo=timezone.utc).timestamp() for y in (year, year + 1))
    return max(start, first), last


def _joined(first: Reply, second: Reply) -> Reply:
    return (first if first.points else second)._replace(points=first.points + second.points)


def _electricity_maps_zone(text: str) -> str:
    """The service's own name for a place. A zone that is newer than our tables is sent as it is."""
    place = known_place(text)
    if place is None and is_grid_zone(text):
        return text.upper()
    zones = place.zones if place else ()
    if len(zones) == 1:
        return zones[0]
    choices = " or ".join(f"'electricitymaps:{zone}'" for zone in zones or ("DE", "US-MIDA-PJM"))
    several = (
        f"{place.name} has {len(zones)} zones at Electricity Maps, so " if place and zones else ""
    )
    raise SettingError(f"intensity: {several}name the zone, as in {choices}")


def _first(environ: Mapping[str, str], names: tuple[str, ...]) -> str:
    return next((value for name in names if (value := environ.get(name, "").strip())), "")


def _iso(unix_time: float) -> str:
    return f"{utc(unix_time):%Y-%m-%dT%H:%MZ}"
