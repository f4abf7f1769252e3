"""The cap to ask the scheduler for, at a site that takes one when a job is submitted."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from greentrain.core.formatting import format_power, percent
from greentrain.core.sweeps import OFFERED_LEVELS, TYPICAL
from greentrain.report.model import Report
from greentrain.sites import Site

_USUAL_SLOWDOWN = 0.06
_ALREADY_CAPPED = 0.95  # of the highest cap that the site takes


def submission_advice(report: Report, site: Site, max_slowdown: float | None) -> Iterator[str]:
    """For a run that could try no cap, so that the effect is that of published sweeps."""
    found = [gpu.found_cap_watts for gpu in report.devices if gpu.found_cap_watts]
    if found and max(found) < _ALREADY_CAPPED * (site.highest_cap_watts or 0.0):
        yield (
            f"The GPUs began under a cap of {format_power(round(max(found)))}. Submit with "
            f"{site.submission_flag(max(found))} to keep it."
        )
        return
    if max_slowdown is None:
        max_slowdown = 1.0 if report.status == "budget_exhausted" else _USUAL_SLOWDOWN
    allowed = [
        level for level in OFFERED_LEVELS if TYPICAL.slowdown(level) <= 1 + max_slowdown + 1e-9
    ]
    drawn = [watts for row in report.series if (watts := report.gpu_watts(row))]
    gpu, host = report.energy.gpu_joules, report.energy.host_joules or 0.0
    if not allowed or not drawn or not gpu:
        return
    capped, uncapped = TYPICAL.at(min(allowed)), TYPICAL.top
    # The cap and the power under it, over the uncapped draw; and the time, over the uncapped time.
    cap, power = capped.cap_watts / uncapped.watts, capped.watts / uncapped.watts
    time = capped.step_seconds / uncapped.step_seconds
    watts = 5 * round(cap * median(drawn) / 5)
    saved = 1 - time * (power * gpu + host) / (gpu + host)
    if saved > 0 and watts >= (site.lowest_cap_watts or 1):
        yield (
            f"Submit with {site.submission_flag(watts)} to cap the GPUs, which mostly drew "
            f"{median(drawn):.0f} W. By published sweeps, that saves an estimated "
            f"{percent(round(saved, 2))} of the energy for {percent(time - 1)} more time."
        )
