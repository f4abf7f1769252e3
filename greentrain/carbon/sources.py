"""From the settings to the source of intensity that they name.

Every rank checks its settings, so what only a file or a service needs is imported on demand.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from greentrain.carbon.intensity import Basis, ConstantIntensity, Intensity, IntensitySource
from greentrain.carbon.places import Place, find_place, is_grid_zone, world
from greentrain.core.errors import SettingError, did_you_mean, naming
from greentrain.settings import Settings
from greentrain.settings.carbon import parse_grams_per_kwh
from greentrain.settings.declare import parse_path

if TYPE_CHECKING:
    from greentrain.carbon.series import IntensitySeries
    from greentrain.carbon.services.clients import Service
    from greentrain.sites import Site

SERVICE_NAMES = ("electricitymaps", "watttime", "neso")
# A number and perhaps a unit, but not a file such as 2024.csv or 2024/grid.csv.
_CONSTANT = re.compile(r"[-+]?[.,]?\d[\d.,_' ]*(?<![._])([eE][-+]?\d+)?( ?[^\W\d][^.]*)?")


def check_carbon_settings(settings: Settings) -> None:
    """Raises SettingError for an unknown region or a malformed intensity. It reads no series."""
    if not settings.region and settings.intensity is None:
        return
    if _service(settings) or _file(settings):
        _place(settings)
    else:
        _constant(settings)


def open_intensity(
    settings: Settings, warn: Callable[[str, str], None] | None = None
) -> IntensitySource:
    """`warn` takes a key and a text, and is only called on the threads that call this or `at`."""
    tell = warn or (lambda key, text: None)
    _place(settings)  # raises for an unknown region
    if service := _service(settings):
        from greentrain.carbon.services.live import LiveIntensity

        # Without a budget, a run with a goal is paced by carbon too.
        budgets = [budget.dimension for budget in settings.budget]
        looks_ahead = "grams" in budgets or (settings.has_goal and not budgets)
        return LiveIntensity(service, _yearly_mean(settings, service), tell, looks_ahead)
    if series := load_series(settings):
        text = f"{settings.intensity} covers {series.span}, and has no value for now"
        series.on_gap = lambda value: tell("intensity-gap", f"{text}: {value.filled}.")
        series.at(time.time())
        for number, doubt in enumerate(series.doubts):
            tell(f"intensity-file:{number}", doubt)
        return series
    return ConstantIntensity(_constant(settings))


def load_series(settings: Settings) -> IntensitySeries | None:
    """The series in the file that `intensity` names; None if it names no file."""
    if names_service(settings) or (path := _file(settings)) is None:
        return None
    from greentrain.carbon.intensity_files import read_series

    return read_series(path, settings)


def intensity_history(
    settings: Settings, start: float, end: float, doubts: list[str] | None = None
) -> list[tuple[float, Intensity]]:
    """Every change of intensity over a time that is past. A service is asked, if one is named.

    Any doubts about a file are added to `doubts`.
    """
    check_carbon_settings(settings)
    if service := _service(settings):
        from greentrain.carbon.services.live import fetch_past

        return fetch_past(service, start, end).history(start, end)
    series = load_series(settings)
    if series and doubts is not None:
        doubts += series.doubts
    return series.history(start, end) if series else [(start, _constant(settings))]


def names_service(settings: Settings) -> bool:
    return _service_name(settings) in SERVICE_NAMES


def site_of(settings: Settings) -> Site | None:
    """The site that the settings name; None if they name none, or its profile has gone."""
    if settings.site:
        from greentrain.sites import load_site

        with suppress(SettingError):
            return load_site(settings.site)
    return None


def _service_name(settings: Settings) -> str:
    return re.sub(r"[-_ ]", "", (settings.intensity or "").partition(":")[0].lower())


def _service(settings: Settings) -> Service | None:
    if not names_service(settings):
        return None
    from greentrain.carbon.services.clients import SERVICES

    name, zone = _service_name(settings), (settings.intensity or "").partition(":")[2]
    if not zone and not settings.region and name == "electricitymaps":
        zone = (site.grid_zone if (site := site_of(settings)) else None) or ""
    return SERVICES[name](zone.strip().upper(), settings, os.environ)


def _file(settings: Settings) -> Path | None:
    text = (settings.intensity or "").strip()
    if settings.intensity is None or (len(text) < 100 and _CONSTANT.fullmatch(text)):
        return None
    if "://" in text:  # not repeated in the message, since a URL can hold a token
        raise SettingError("intensity: a URL is not fetched. Download the file, or name a service")
    with suppress(OSError, SettingError):
        if (path := parse_path(text)).is_file():
            return path
    hint = did_you_mean(_service_name(settings), SERVICE_NAMES)
    raise SettingError(
        f"intensity: {text.partition(':')[0][:200]!r} is not a number of g/kWh, an existing file "
        f"or a service ({', '.join(SERVICE_NAMES)}).{hint} For a place, set region instead"
    )


def _place(settings: Settings) -> Place | None:
    """Beside an intensity, the region may also be a grid's zone, which the tables do not have."""
    if not settings.region:
        return None
    try:
        return find_place(settings.region)
    except SettingError:
        if settings.intensity is not None and is_grid_zone(settings.region):
            return None
        raise


def _constant(settings: Settings) -> Intensity:
    place = _place(settings)
    if settings.intensity is None:
        return (place or world()).intensity
    with naming("intensity"):
        grams = parse_grams_per_kwh(settings.intensity)
    site = site_of(settings)
    if site and grams == site.intensity:
        return _site_intensity(site, settings) or Intensity(grams, site.title)
    name = place.name if place else settings.region
    basis = settings.intensity_basis or "unknown"
    return Intensity(grams, "a value given in the settings", name, basis=basis)


def _site_intensity(site: Site, settings: Settings) -> Intensity | None:
    direct = settings.intensity_basis == "direct" and site.direct_intensity is not None
    key = "direct_intensity" if direct else "intensity"
    if key not in site.sources:
        return None
    grams, source = getattr(site, key), str(site.sources[key])
    basis: Basis = "direct" if direct else "life-cycle" if "life-cycle" in source else "unknown"
    return Intensity(grams, source, site.grid_zone, "average", basis, resolution="yearly")


def _yearly_mean(settings: Settings, service: Service) -> Intensity:
    """What stands in while a service is silent: the closest place that the tables have."""
    site = site_of(settings)
    if site and site.grid_zone == service.zone and (own := _site_intensity(site, settings)):
        return own
    zone = {"neso": "GB", "electricitymaps": service.zone}.get(_service_name(settings), "")
    for text in filter(None, (settings.region, zone, zone[:2])):
        with suppress(SettingError):
            return find_place(text).intensity
    return world().intensity
