"""What a recorded run says about its job's speed, power and place, to plan or simulate from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from greentrain.report.model import Report
from greentrain.settings import Settings
from greentrain.sites import site_names

LEAST_STEADY_STEPS = 20  # a row's step is rounded, which fewer steps would show


@dataclass(frozen=True)
class PilotPoint:
    """A run's steps at one cap and precision."""

    level: float
    precision: str | None
    setting: str
    step_seconds: float
    gpu_watts: float  # per device


def mean_host_watts(run: Report) -> float:
    return (run.energy.host_joules or 0.0) / run.duration_seconds


def measured_points(run: Report) -> list[PilotPoint]:
    """The controller's curve or, if it measured none, the run as one point."""
    pue = run.energy.pue if run.scope == "facility" else 1.0
    host_watts = 0.0 if run.scope == "gpu" else mean_host_watts(run)
    points = []
    for item in run.curve:
        watts = max(0.0, item.step_joules / item.step_seconds / pue - host_watts) / run.gpus
        points.append(
            PilotPoint(item.level, item.precision, item.setting, item.step_seconds, watts)
        )
    return points or [steady_point(run)]


def steady_point(run: Report) -> PilotPoint:
    """Start-up and the last checkpoint are left out where they can be told apart from the steps."""
    attempt = run.attempt_list[-1]
    rows = [
        row
        for row in run.series
        if row.attempt == attempt.number and attempt.first_step < row.step < attempt.last_step
    ]
    steps, seconds = run.throughput.processed_steps, run.duration_seconds
    joules = run.energy.gpu_joules or 0.0
    if rows and rows[-1].step - rows[0].step >= LEAST_STEADY_STEPS:
        steps, seconds = rows[-1].step - rows[0].step, rows[-1].end_time - rows[0].end_time
        joules = sum(row.gpu_joules or 0.0 for row in rows[1:])
    return PilotPoint(1.0, None, "as found", seconds / steps, joules / seconds / run.gpus)


def place_settings(run: Report) -> dict[str, object]:
    """The pilot's site, region, PUE and constant intensity, as far as they were given."""
    given = all(source.resolution == "given" for source in run.emissions.sources)
    grams = run.emissions.grams_per_kwh if given else None
    values = {
        "site": run.site if run.site and run.site.lower() in site_names() else None,
        "region": run.region if grams is None else None,
        "intensity": None if grams is None else f"{grams:g} g/kWh",
        "pue": round(run.energy.pue, 6) if run.energy.pue_source else None,
    }
    return {name: value for name, value in values.items() if value is not None}


def inherited(place: Mapping[str, object], own: Settings) -> dict[str, object]:
    """What is left of a run's `place_settings` beside the user's own settings."""
    taken = {*own.given, *(("region", "intensity") if own.region or own.intensity else ())}
    return {} if own.site else {key: value for key, value in place.items() if key not in taken}
