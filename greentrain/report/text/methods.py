"""How the figures came about, in words for a paper."""

from __future__ import annotations

from collections.abc import Iterator

from greentrain.core.formatting import (
    format_carbon,
    format_duration,
    format_energy,
    format_large,
    format_number,
    listed,
    percent,
    plural,
)
from greentrain.core.servers import usual_server
from greentrain.report.analysis.footprint import INTENSITY_FACTORS
from greentrain.report.analysis.meters import ESTIMATE_ERROR, SENSOR_ERROR
from greentrain.report.coverage import describe_coverage
from greentrain.report.model import Device, Report
from greentrain.report.text.figures import describe_sources, span_text

MAX_METER_NOTES = 8
_HOST_PARTS = {"cpu": "CPU", "memory": "memory", "module": "the rest of the GPU modules"}
_METHODS = {
    "counter": "read from the devices' energy counters",
    "integrated": "integrated from power readings",
    "estimated": "estimated, not measured",
    "simulated": "simulated by a model, not measured",
}
_SOURCES = {"nvml": "NVML", "amdsmi": "AMD SMI", "rapl": "RAPL", "acpi": "the server's own meter"}
_RESOLUTIONS = {
    "series": "a value from a series",
    "yearly": "a yearly mean or a filled gap",
    "world": "the world mean",
}


def methods_paragraph(report: Report) -> str:
    sentences = (*_work(report), *energy_method(report), *_energy(report), *_carbon(report))
    return " ".join(sentences)


def energy_method(report: Report) -> Iterator[str]:
    """Sentences on how the energy was obtained."""
    energy = report.energy
    yield f"Energy was recorded on each node with greentrain {report.version}."
    if report.coverage:
        yield describe_coverage(report.coverage)
    if how := _how(report.devices):
        yield f"GPU energy was {how}."
    how = _how(report.host_meters)
    covered = {meter.covers for meter in report.host_meters if meter.joules is not None}
    parts = listed([name for key, name in _HOST_PARTS.items() if key in covered])
    parts = "the rest of each node" if "node" in covered else f"{parts} only"
    yield f"Host energy ({parts}) was {how}." if how else "Host energy was not recorded."
    if how and (text := left_out(report)):
        yield text
    if (gaps := energy.filled_joules + energy.covered_joules) and energy.it_joules:
        yield f"Gaps in the record, {percent(gaps / energy.it_joules)} of the energy, were filled."
    if unread := sum(device.joules is None for device in report.devices):
        yield f"{plural(unread, 'GPU')} could not be read, and so went uncounted."
    yield "Network switches and remote storage are not included."


def left_out(report: Report) -> str:
    """What a run lacks if it, or an attempt of it, has no figure for the whole node."""
    meters = [meter for meter in report.host_meters if meter.joules is not None]
    whole = sum(meter.seconds for meter in meters if meter.covers == "node")
    longest: dict[str, float] = {}
    for meter in (*meters, *report.devices):
        longest[meter.node] = max(longest.get(meter.node, 0.0), meter.seconds)
    is_carried_whole = report.carried is None or report.carried.whole_node
    if is_carried_whole and whole >= 0.99 * sum(longest.values()):
        return ""
    when = " for part of the run" if whole else ""
    text = (
        "Fans, switch chips, network cards, installed memory and supply losses were not "
        f"recorded{when}, so the totals and their ranges are too low."
    )
    if report.devices and not report.simulated:
        server = usual_server(report.devices[0].name)
        watts = server.host_watts / server.gpus_per_node
        text += f" A whole host usually draws about {watts:.0f} W for each such GPU."
    return text


def range_assumptions(report: Report) -> list[str]:
    found = [
        f"Ranges are bounds, not confidence intervals. They allow {percent(SENSOR_ERROR)} for a "
        f"sensor and {percent(ESTIMATE_ERROR)} for an estimate or a filled gap, or more where the "
        "meter says so, added up over all meters. The PUE is taken as exact."
    ]
    resolutions = {use.resolution for use in report.emissions.sources}
    if any(use.filled and use.resolution == "series" for use in report.emissions.sources):
        resolutions.add("yearly")
    for key in sorted(resolutions - {"given"}):
        low, high = INTENSITY_FACTORS[key]
        found.append(
            f"The true intensity is taken to be {low:g} to {high:g} times {_RESOLUTIONS[key]}."
        )
    if "given" in resolutions:
        found.append("An intensity given as a number is taken as exact.")
    return found


def assumptions(report: Report) -> list[str]:
    """What the ranges and the smaller figures rest on."""
    found = range_assumptions(report)
    if report.emissions.embodied_grams is None:
        found.append(f"Embodied carbon is left out: {report.emissions.embodied_source}.")
    else:
        found.append(
            "Embodied carbon is the hardware's total times the share of its life that the run "
            "held it. Published totals differ by up to four times."
        )
    if report.saving:
        found.append(
            "The uncontrolled run never took place. It is worked out from the steps that this run "
            "did with nothing changed."
        )
    meters = (*report.devices, *report.host_meters)
    notes = (f"{meter.name}: {meter.note.rstrip('.')}." for meter in meters if meter.note)
    return found + list(dict.fromkeys(notes))[:MAX_METER_NOTES]


def _how(meters: list[Device]) -> str:
    ways: dict[str, dict[str, None]] = {}
    for meter in meters:
        if meter.method != "unmeasured":
            sources = ways.setdefault(meter.method, {})
            if meter.method in ("counter", "integrated"):
                sources[_SOURCES.get(meter.source, meter.source)] = None
    parts = [
        _METHODS[method] + (f" ({', '.join(sources)})" if sources else "")
        for method, sources in ways.items()
    ]
    return listed([f"partly {part}" for part in parts] if len(parts) > 1 else parts)


def _work(report: Report) -> Iterator[str]:
    tokens = f" ({format_large(report.tokens)} tokens)" if report.tokens else ""
    hours = f" ({format_large(report.gpu_hours)} GPU-hours)" if report.gpu_hours else ""
    attempts = f" over {report.attempts} attempts" if report.attempts > 1 else ""
    steps = f" for {plural(report.steps, 'step')}" if report.steps_counted else ""
    yield (
        f"Training ran{steps}{tokens} on {report.hardware}, and took "
        f"{format_duration(report.duration_seconds)}{hours}{attempts}."
    )
    if report.status in ("interrupted", "running"):
        yield "The run had not finished when these figures were taken."
    if report.carried:
        joules = format_energy(report.carried.facility_joules)
        yield f"It continued from a checkpoint whose {joules} is included below."


def _energy(report: Report) -> Iterator[str]:
    energy = report.energy
    if energy.it_joules is None or energy.facility_joules is None:
        return
    span = span_text(energy.it_range, format_energy)
    total = f"The IT equipment used {format_energy(energy.it_joules)}" + f" ({span})" * bool(span)
    if energy.pue == 1:
        yield f"{total}; no facility overhead was added (PUE 1)."
    else:
        facility = format_energy(energy.facility_joules)
        yield f"{total}, or {facility} at a PUE of {format_number(energy.pue, 4)}."
    if report.repeated:
        yield (
            f"This includes {format_energy(report.repeated.it_joules)} for "
            f"{plural(report.repeated.steps, 'step')} repeated after restarts."
        )


def _carbon(report: Report) -> Iterator[str]:
    emissions = report.emissions
    if emissions.operational_grams is None or emissions.grams_per_kwh is None:
        return
    varied = any(use.resolution == "series" for use in emissions.sources)
    grams = f"{format_number(emissions.grams_per_kwh, 4)} g CO2e/kWh"
    how = f"interval by interval, at {grams} on average" if varied else f"at {grams}"
    yield f"Energy was converted to emissions {how}."
    yield f"The intensity is from {describe_sources(report)}."
    if filled := sum(use.facility_joules for use in emissions.sources if use.filled):
        share = percent(filled / (report.energy.facility_joules or filled))
        yield f"The intensity was filled in for {share} of the energy."
    kind = "marginal" if emissions.location_based_grams is None else "location-based"
    span = span_text(emissions.operational_range, format_carbon)
    total = format_carbon(emissions.operational_grams) + f" ({span})" * bool(span)
    yield f"The {kind} operational emissions are {total}."
    if emissions.market_based_grams is not None:
        yield f"Market-based emissions are {format_carbon(emissions.market_based_grams)}."
    if emissions.embodied_grams is not None:
        yield (
            f"Embodied emissions add {format_carbon(emissions.embodied_grams)}, taking "
            f"{emissions.embodied_source}."
        )
    if report.water:
        yield f"Water use is estimated at {format_large(report.water.litres)} L."
