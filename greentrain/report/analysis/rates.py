"""Which settings, PUE and intensity apply to each attempt: as recorded, or as asked for now."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.places import world
from greentrain.carbon.prices import open_prices
from greentrain.carbon.sources import intensity_history, names_service
from greentrain.core.errors import GreentrainError, SettingError, did_you_mean
from greentrain.ledger.recorded_settings import recorded_settings, unchecked_settings
from greentrain.ledger.records import IntensityChanged, PriceChanged
from greentrain.report.analysis.curves import AttemptTrack
from greentrain.report.analysis.pricing import Tariff
from greentrain.settings import Settings
from greentrain.settings.carbon import CarbonSettings
from greentrain.sites import site_settings

REPRICING_SETTINGS = tuple(item.name for item in fields(CarbonSettings))
_SOURCE_SETTINGS = frozenset(
    name for name in REPRICING_SETTINGS if name.startswith(("intensity", "region", "site"))
)
_LOST = "the ledger's record of the intensity is lost"


def repriced_settings(recorded: Settings, asked: Mapping[str, Any]) -> Settings:
    """`recorded` under the settings in `asked`. A new place or source replaces the old one."""
    for name in asked:
        if name not in REPRICING_SETTINGS:
            hint = did_you_mean(name, REPRICING_SETTINGS)
            raise SettingError(f"{name} is not a setting that prices a run.{hint}")
    dropped: frozenset[str] = frozenset()
    if asked.keys() & {"region", "site"}:
        dropped = _SOURCE_SETTINGS
    elif "intensity" in asked:
        dropped = _SOURCE_SETTINGS - {"site", "region"}
    defaults = site_settings(str(asked["site"]), explicit=True) if "site" in asked else {}
    if "region" in asked:
        defaults.pop("intensity", None)
    if "price" in asked:
        dropped |= {"price_series"}
    elif "price_series" in asked or recorded.price_series:
        defaults = {**defaults, **{k: v for k, v in recorded.given.items() if k == "price"}}
    new = Settings.parse({**defaults, **asked})
    given = {name: value for name, value in recorded.given.items() if name not in dropped}
    parsed = {name: getattr(recorded, name) for name in given}
    parsed |= {name: getattr(new, name) for name in new.given}
    return unchecked_settings(given | dict(new.given), parsed)


def recorded_tariff(track: AttemptTrack) -> Tariff:
    header, lead = track.attempt.header, track.attempt.lead
    records = lead.of_type(IntensityChanged) if lead else []
    changes = [(record.time, record.intensity) for record in records]
    changes.sort(key=lambda change: change[0])
    prices = lead.of_type(PriceChanged) if lead else []
    surcharges = sorted((record.time, record.surcharge_per_joule) for record in prices)
    return Tariff(header.pue, changes or _recovered(track), surcharges)


def repriced_tariffs(
    tracks: list[AttemptTrack], recorded: list[Tariff], settings: Settings, asked: set[str]
) -> list[Tariff]:
    """`asked` names the settings that were given anew."""
    history = None
    if asked & _SOURCE_SETTINGS:
        history = intensity_history(settings, tracks[0].start, tracks[-1].end)
    surcharges = None
    if asked & {"price", "price_series"} or ("site" in asked and not settings.price_series):
        prices = open_prices(settings)
        surcharges = prices.history(tracks[0].start, tracks[-1].end) if prices else []
    new_pue = "pue" in asked or ("site" in asked and "pue" in settings.given)
    return [
        Tariff(
            settings.pue if new_pue else old.pue,
            history or old.changes,
            old.surcharges if surcharges is None else surcharges,
        )
        for old in recorded
    ]


def _recovered(track: AttemptTrack) -> list[tuple[float, Intensity]]:
    settings = recorded_settings(track.attempt.header)
    history = [(track.start, world().intensity)]
    if track.job and track.job.grams_per_kwh is not None:
        history = [(track.start, Intensity(track.job.grams_per_kwh, "the lead node's last value"))]
    if not names_service(settings):  # reading a run never calls the network unasked
        with suppress(GreentrainError):
            history = intensity_history(settings, track.start, track.end)
    return [(time, replace(intensity, filled=_LOST)) for time, intensity in history]
