"""The PUE, intensity and price that apply to an attempt: as recorded, or as asked for now."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.places import world
from greentrain.carbon.prices import open_prices
from greentrain.carbon.sources import intensity_history, names_service
from greentrain.core.errors import GreentrainError, SettingError, did_you_mean
from greentrain.core.io.system_text import without_surrogates
from greentrain.ledger.recorded_settings import recorded_settings, unchecked_settings
from greentrain.ledger.records import Header, JobState
from greentrain.report.analysis.curves import latest_index
from greentrain.settings import Settings
from greentrain.settings.carbon import CarbonSettings
from greentrain.sites import site_settings

REPRICING_SETTINGS = tuple(item.name for item in fields(CarbonSettings))
_SOURCE_SETTINGS = frozenset(
    name for name in REPRICING_SETTINGS if name.startswith(("intensity", "region", "site"))
)
_PRICE_SETTINGS = frozenset(name for name in REPRICING_SETTINGS if name.startswith("price"))
_LOST = "the ledger's record of the intensity is lost"


class RateHistory:
    """A value from each time on. The first also holds before its time, and without any it is 0."""

    def __init__(self, changes: Iterable[tuple[float, float]] = ()) -> None:
        self._times, self._values = array("d"), array("d")
        for time, value in changes:
            self.add(time, value)

    def __len__(self) -> int:
        return len(self._times)

    def add(self, time: float, value: float) -> None:
        """It overrules those from `time` on: an agent that learns the job's place starts anew."""
        kept = bisect_left(self._times, time)
        del self._times[kept:], self._values[kept:]
        self._times.append(time)
        self._values.append(value)

    def at(self, time: float) -> float:
        return self._values[latest_index(self._times, time)] if self else 0.0

    def times_within(self, start: float, end: float) -> array[float]:
        return self._times[bisect_left(self._times, start) : bisect_left(self._times, end)]


class IntensityHistory(RateHistory):
    """Grams per kWh, and where each value is from. Neighbours share one description."""

    def __init__(self, changes: Iterable[tuple[float, Intensity]] = ()) -> None:
        super().__init__()
        self._kinds: list[Intensity] = []
        for time, intensity in changes:
            self.add_intensity(time, intensity)

    def __iter__(self) -> Iterator[Intensity]:
        return map(self.intensity_at, self._times)

    def add_intensity(self, time: float, intensity: Intensity) -> None:
        self.add(time, intensity.grams_per_kwh)
        kind = replace(intensity, grams_per_kwh=0.0)
        self._kinds[len(self) - 1 :] = self._kinds[-1:] if self._kinds[-1:] == [kind] else [kind]

    def intensity_at(self, time: float) -> Intensity:
        index = latest_index(self._times, time)
        return replace(self._kinds[index], grams_per_kwh=self._values[index])


class PriceHistory(RateHistory):
    """What a price series adds to `price`, per joule. `gaps` is 1 where the series has no price."""

    def __init__(self, changes: Iterable[tuple[float, float, bool]] = ()) -> None:
        super().__init__()
        self.gaps = RateHistory()
        for change in changes:
            self.add_price(*change)

    def add_price(self, time: float, surcharge: float, is_gap: bool = False) -> None:
        self.add(time, surcharge)
        self.gaps.add(time, is_gap)


class Rates(NamedTuple):
    """What turns IT joules into facility joules, grams and money."""

    pue: float
    intensities: IntensityHistory  # never empty
    surcharges: PriceHistory


def recovered_intensities(header: Header, job: JobState | None, end: float) -> IntensityHistory:
    """For an attempt whose ledger has lost them. They come from its settings, if they can."""
    settings = recorded_settings(header)
    history = [(header.time, world().intensity)]
    if job and job.grams_per_kwh is not None:
        history = [(header.time, Intensity(job.grams_per_kwh, "the lead node's last value"))]
    if not names_service(settings):  # reading a run never calls the network unasked
        with suppress(GreentrainError):
            history = intensity_history(settings, header.time, end)
    return IntensityHistory((time, replace(value, filled=_LOST)) for time, value in history)


def repriced_settings(recorded: Settings, asked: Mapping[str, Any]) -> Settings:
    """`recorded` under the settings in `asked`. A new place or source replaces the old one."""
    for name in asked:
        if name not in REPRICING_SETTINGS:
            hint = did_you_mean(name, REPRICING_SETTINGS)
            raise SettingError(f"{name} is not a setting that prices a run.{hint}")
    dropped: frozenset[str] = frozenset()
    if asked.keys() & {"region", "site"}:
        dropped = _SOURCE_SETTINGS
        if recorded.price_series and not asked.keys() & {"intensity", "price_series", "site"}:
            dropped -= {"intensity_timezone", "intensity_date_order"}  # that file may need them
    elif "intensity" in asked:
        dropped = _SOURCE_SETTINGS - {"site", "region"}
    defaults = site_settings(str(asked["site"]), explicit=True) if "site" in asked else {}
    if "region" in asked:
        defaults.pop("intensity", None)
    if asked.keys() & {"price", "price_series"}:
        dropped |= _PRICE_SETTINGS - {"price"}
    if "price" not in asked and ("price_series" in asked or recorded.price_series):
        defaults = {**defaults, **{k: v for k, v in recorded.given.items() if k == "price"}}
    new = Settings.parse({**defaults, **asked})
    given = {name: value for name, value in recorded.given.items() if name not in dropped}
    parsed = {name: getattr(recorded, name) for name in given}
    parsed |= {name: getattr(new, name) for name in new.given}
    return unchecked_settings(given | dict(new.given), parsed)


def new_rates(
    settings: Settings, asked: Set[str], start: float, end: float, doubts: list[str] | None = None
) -> dict[str, Any]:
    """The fields of `Rates` that the settings named in `asked` replace, from `start` to `end`.

    What a reader should know about the files is added to `doubts`.
    """
    new: dict[str, Any] = {}
    doubts = [] if doubts is None else doubts
    if asked & _SOURCE_SETTINGS:
        # A source is named after its file, and a file's name need not be valid text.
        new["intensities"] = IntensityHistory(
            (time, replace(value, source=without_surrogates(value.source)))
            for time, value in intensity_history(settings, start, end, doubts)
        )
    if asked & _PRICE_SETTINGS or ("site" in asked and not settings.price_series):
        prices = open_prices(settings)
        new["surcharges"] = PriceHistory(prices.history(start, end) if prices else ())
        doubts += prices.doubts if prices else ()
    elif "region" in asked:
        try:
            if (prices := open_prices(settings)) and prices.is_picked_by_region:
                new["surcharges"] = PriceHistory(prices.history(start, end))
            doubts += prices.doubts if prices else ()
        except SettingError as error:  # the emissions are still worth having
            doubts.append(f"The cost is at the prices that the run had, since {error}")
    if "pue" in asked or ("site" in asked and "pue" in settings.given):
        new["pue"] = settings.pue
    return new
