"""Carbon, water and money. Each figure stands apart, and none is added to another."""

from __future__ import annotations

import math
from collections.abc import Sequence

from greentrain.carbon.embodied import embodied_gpu_grams
from greentrain.control.types import Range
from greentrain.core.energy import Totals
from greentrain.core.formatting import format_carbon, format_number, percent
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.units import HOUR, JOULES_PER_KWH
from greentrain.report.analysis.meters import derived_basis
from greentrain.report.analysis.pricing import PricedAttempt
from greentrain.report.model import Emissions, EnergyUse, IntensityUse, MeterUse, RunCost, Water
from greentrain.settings import Settings

YEAR_SECONDS = 365.25 * 24 * HOUR
# Assumed factors between the value used and the truth. The world mean's span most countries.
INTENSITY_FACTORS = {
    "given": (1.0, 1.0),
    "series": (0.9, 1.1),
    "yearly": (0.7, 1.3),
    "world": (0.1, 1.6),
}
_PRICE_UNITS = {
    "joules": (JOULES_PER_KWH, "kWh"),
    "node_seconds": (HOUR, "node-hour"),
    "gpu_seconds": (HOUR, "GPU-hour"),
}


def emissions_of(
    energy: EnergyUse,
    totals: Totals,
    sources: list[IntensityUse],
    meters: Sequence[MeterUse],
    settings: Settings,
) -> Emissions:
    joules = energy.facility_joules
    grams = None if joules is None else totals.facility_grams
    kwh = (joules or 0.0) / JOULES_PER_KWH
    market = settings.market_intensity
    embodied, embodied_source = _embodied(meters, totals, settings)
    return Emissions(
        operational_grams=grams,
        operational_range=_grams_range(energy.facility_range, totals.facility_grams, sources),
        basis="unmeasured" if grams is None else derived_basis(energy.it_basis),
        grams_per_kwh=round(totals.facility_grams / kwh, 9) if kwh else None,
        location_based_grams=None if any(use.signal == "marginal" for use in sources) else grams,
        market_based_grams=None if market is None or joules is None else kwh * market,
        market_grams_per_kwh=market,
        embodied_grams=embodied,
        embodied_source=embodied_source,
        sources=sources,
    )


def _grams_range(joules: Range | None, grams: float, sources: list[IntensityUse]) -> Range | None:
    if joules is None or not joules.mid:
        return None
    low = high = 0.0
    for use in sources:
        loose = use.filled and use.resolution == "series"
        factors = INTENSITY_FACTORS["yearly" if loose else use.resolution]
        low += use.grams * factors[0]
        high += use.grams * factors[1]
    return Range(min(grams, low * joules.low / joules.mid), grams, high * joules.high / joules.mid)


def _embodied(
    meters: Sequence[MeterUse], totals: Totals, settings: Settings
) -> tuple[float | None, str]:
    """Total x (time reserved / service life) x (share reserved), as SCI defines it."""
    gram_seconds, parts = 0.0, {}
    gpus = [meter for meter in meters if meter.covers == "gpu"]
    given = None if settings.embodied_gpu is None else (settings.embodied_gpu, "as given")
    for gpu in gpus:
        if (known := given or embodied_gpu_grams(gpu.name)) is None:
            return None, f"no published figure for {gpu.name}; set embodied_gpu"
        gram_seconds += known[0] * gpu.share * gpu.seconds
        parts[f"{format_carbon(known[0])} per GPU ({known[1]})"] = True
    if seen_seconds := sum(gpu.torch_devices * gpu.seconds for gpu in gpus):
        gram_seconds *= totals.gpu_seconds / seen_seconds  # nodes without a file count too
    if settings.embodied_node is not None:
        shares = [meter.share for meter in meters if meter.covers != "gpu"] or [1.0]
        gram_seconds += settings.embodied_node * totals.node_seconds * sum(shares) / len(shares)
        parts[f"{format_carbon(settings.embodied_node)} per node (as given)"] = True
    if not parts:
        return None, "set embodied_node to count the host"
    life = f"over {format_number(settings.hardware_years)} years"
    left_out = ", hosts left out" if settings.embodied_node is None else ""
    grams = gram_seconds / (settings.hardware_years * YEAR_SECONDS)
    return grams, f"{' and '.join(parts)} {life}{left_out}"


def water_of(energy: EnergyUse, settings: Settings) -> Water | None:
    if settings.wue is None or energy.facility_joules is None:
        return None
    litres = energy.facility_joules / JOULES_PER_KWH * settings.wue
    return Water(litres=litres, litres_per_kwh=settings.wue)


def cost_of(
    totals: Totals, settings: Settings, attempts: Sequence[PricedAttempt] = ()
) -> RunCost | None:
    """A price per kWh applies to the facility's energy, whatever the budget's scope."""
    price = settings.price
    if price is None or (price.per == "joules" and totals.energy.it_joules is None):
        return None
    scale, unit = _PRICE_UNITS[price.per]
    amount, mean, origin = totals.usage("facility", price).cost, price.value, ""
    if settings.price_series and totals.facility_joules:
        mean = amount / totals.facility_joules
        name = without_surrogates(settings.price_series.name)
        origin = f" on average, by {name}"
        unlisted = sum(attempt.unlisted_joules for attempt in attempts) / totals.facility_joules
        if math.isclose(unlisted, 1):
            origin = f" ({name} covers none of the run)"
        elif unlisted:
            usual = f"{format_number(price.value * scale, 4)} {price.currency}/{unit}"
            origin += f" ({usual} for the {percent(unlisted)} of the energy that it does not cover)"
    text = f"{format_number(mean * scale, 4)} {price.currency}/{unit}{origin}"
    return RunCost(amount=amount, currency=price.currency, price=text)
