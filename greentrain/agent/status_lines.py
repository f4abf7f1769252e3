"""The few lines that a user reads when a run starts, acts and ends."""

from __future__ import annotations

from pathlib import Path

from greentrain.core.energy import LeverKind, Method
from greentrain.core.formatting import (
    format_carbon,
    format_duration,
    format_energy,
    format_lever,
    percent,
    plural,
)
from greentrain.core.units import JOULES_PER_KWH, parse_price
from greentrain.ledger.records import Action, Header, JobState, Snapshot
from greentrain.report.coverage import describe_coverage, partial_coverage

_BASIS: dict[Method, str] = {
    "counter": "measured",
    "integrated": "measured",
    "estimated": "estimated",
    "simulated": "simulated",
    "unmeasured": "unmeasured",
}
_ENDINGS = {
    "completed": "completed",
    "budget_exhausted": "stopped at its budget",
    "interrupted": "was interrupted",
}


def opening(header: Header, job: JobState, run_dir: Path) -> str:
    gpus = (
        f"{plural(job.devices, 'GPU')} ({_basis(job.methods)})"
        if job.devices
        else f"the host (no GPU is in use{' yet' if header.wrapper else ''})"
    )
    text = f"Watching {gpus} on {plural(job.nodes, 'node')}, recording to {run_dir}."
    if header.attempt == 1 and job.carried is None:
        return text
    spent = _budgets(job) or format_energy(job.totals.facility_joules)
    return f"{text} Resuming at step {job.steps} as attempt {header.attempt}, having spent {spent}."


def describe(action: Action) -> str:
    if isinstance(action.value, int | float):
        kind: LeverKind = "power_cap" if action.kind == "power_cap" else "clock"
        what = f"{kind.replace('_', ' ')} {format_lever(kind, action.value)}"
    else:
        what = f"{action.kind}{' until' * (action.kind == 'pause')} {action.value or ''}".strip()
    return f"Step {action.step}, {what}: {action.reason}."


def closing(snapshot: Snapshot, job: JobState, run_dir: Path) -> str:
    totals, energy = job.totals, job.totals.energy
    parts = [
        f"{name} {format_energy(joules)} {_basis(methods)}"
        for name, joules, methods in (
            ("GPUs", energy.gpu_joules, job.methods),
            ("host", energy.host_joules, job.host_methods),
        )
        if joules is not None
    ]
    unread = "unmeasured" in job.methods
    if unread and energy.gpu_joules is None:
        parts.insert(0, "GPUs unmeasured")
    if snapshot.header.pue != 1:
        parts.append(f"times PUE {snapshot.header.pue:g}")
    if job.filled_joules > 0.01 * (energy.gpu_joules or 0.0):
        parts.append(f"{format_energy(job.filled_joules)} of the GPUs' estimated")
    if job.silent_nodes:
        parts.append(f"{plural(len(job.silent_nodes), 'silent node')} estimated")
    grams_per_kwh = totals.facility_grams / max(totals.facility_joules, 1e-9) * JOULES_PER_KWH
    carbon = format_carbon(totals.facility_grams)
    ending = "paused" if job.resume_time else _ENDINGS[snapshot.status]
    lines = [
        f"{snapshot.header.name} {ending} after {plural(job.steps, 'step')} "
        f"and {format_duration(totals.seconds)}.",
        f"  energy  {format_energy(totals.facility_joules)} ({', '.join(parts)})",
        f"  carbon  {carbon} (estimated at {grams_per_kwh:.0f} g/kWh)",
    ]
    if job.budgets:
        kept = all(state.spent <= state.budget.value for state in job.budgets)
        verdict = "kept" if kept else "EXCEEDED"
        price = parse_price(snapshot.header.settings.get("price", 0)) if unread else None
        if kept and unread and any(state.budget.counts_energy(price) for state in job.budgets):
            verdict = "NOT CHECKED, as a GPU was not measured"
        if not any(state.spent for state in job.budgets):
            verdict = "nothing that it counts was measured"
        lines.append(f"  budget  {verdict}: {_budgets(job)}")
    if coverage := partial_coverage(snapshot.header, job):
        lines.append(f"  covers  {describe_coverage(coverage)}")
    lines.append(f"  report  greentrain report {_quoted(run_dir)}")
    return "\n".join(lines)


def _budgets(job: JobState) -> str:
    return "; ".join(
        f"{state.budget.format(state.spent)} of {state.budget} "
        f"({percent(state.spent / state.budget.value)})"
        for state in job.budgets
    )


def _basis(methods: tuple[Method, ...]) -> str:
    return " and ".join(sorted({_BASIS[method] for method in methods})) or "unmeasured"


def _quoted(path: Path) -> str:
    import shlex

    return shlex.quote(str(path))
