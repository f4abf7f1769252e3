"""The few lines that a user reads when a run starts, acts and ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from greentrain.core.energy import Method, Scope
from greentrain.core.formatting import (
    format_carbon,
    format_duration,
    format_energy,
    format_lever,
    format_loss,
    percent,
    plural,
)
from greentrain.core.units import JOULES_PER_KWH, Amount
from greentrain.ledger.records import Action, AllowanceState, Header, JobState, Snapshot
from greentrain.report.coverage import describe_coverage, partial_coverage
from greentrain.settings import Settings

_ENDINGS = {
    "completed": "completed",
    "budget_exhausted": "stopped at its budget",
    "interrupted": "was interrupted",
}
_SCOPES: dict[Scope, str] = {"gpu": " for the GPUs alone", "it": " before PUE", "facility": ""}


def opening(header: Header, job: JobState, settings: Settings, run_dir: Path) -> str:
    watched = (
        f"{plural(job.devices, 'GPU')} ({_basis(job.methods)})"
        if job.devices
        else f"the host (no GPU is in use{' yet' if header.wrapper else ''})"
    )
    text = f"Watching {watched} on {plural(job.nodes, 'node')}. Recording to {run_dir}."
    if header.attempt > 1 or job.carried is not None:
        spent = _budgets(job, settings) or format_energy(job.totals.facility_joules)
        text += f" Resuming at step {job.steps} as attempt {header.attempt}, having spent {spent}."
    elif job.budgets:
        budgets = (_in_scope(state.budget, settings) for state in job.budgets)
        text += f" The budget is {' and '.join(budgets)}."
    if job.allowance:
        text += f" It draws on {_allowance(job.allowance)}."
    return text


def describe(action: Action) -> str:
    if action.kind == "goal":
        return f"Step {action.step}: {action.reason}."
    if isinstance(action.value, int | float):
        what = f"{action.kind.replace('_', ' ')} {format_lever(action.kind, action.value)}"
    else:
        what = f"{action.kind}{' until' * (action.kind == 'pause')} {action.value or ''}".strip()
    return f"Step {action.step}, {what}: {action.reason}."


def closing(snapshot: Snapshot, job: JobState, settings: Settings, run_dir: Path) -> str:
    """Energy and carbon are shown as a budget for them shows its parts, where there is one."""
    import shlex

    totals = job.totals
    formats = {state.budget.dimension: state.budget.format for state in job.budgets}
    energy, carbon = formats.get("joules", format_energy), formats.get("grams", format_carbon)
    grams_per_kwh = totals.facility_grams / max(totals.facility_joules, 1e-9) * JOULES_PER_KWH
    ending = "paused" if job.resume_time else _ENDINGS[snapshot.status]
    if job.stop == "allowance":
        ending = "was stopped by its allowance"
    elif job.stop == "request" and job.requests:
        ending = f"was stopped by {job.requests.stopped_by}"
    ending = "was aborted in a stall" if job.stall and job.stall.aborted else ending
    parts = _energy_parts(job, snapshot.header.pue, energy)
    lines = [
        f"{snapshot.header.name} {ending} after {plural(job.steps, 'step')} "
        f"and {format_duration(totals.seconds)}.",
        f"  energy  {energy(totals.facility_joules)} ({', '.join(parts)})",
        f"  carbon  {carbon(totals.facility_grams)} (estimated at {grams_per_kwh:.0f} g/kWh)",
    ]
    if job.budgets:
        lines.append(f"  budget  {_budget_outcome(job, settings)}: {_budgets(job, settings)}")
    if job.allowance:
        lines.append(f"  shared  {_allowance(job.allowance)}")
    losses = {"in training": job.loss, "held out": job.eval_loss}
    if known := [f"{format_loss(x)} {kind}" for kind, x in losses.items() if x is not None]:
        lines.append(f"  loss    {', '.join(known)}")
    if coverage := partial_coverage(snapshot.header, job):
        lines.append(f"  covers  {describe_coverage(coverage)}")
    lines.append(f"  report  greentrain report {shlex.quote(str(run_dir))}")
    return "\n".join(lines)


def _energy_parts(job: JobState, pue: float, energy: Callable[[float], str]) -> Iterator[str]:
    gpu_joules, host_joules = job.totals.energy.gpu_joules, job.totals.energy.host_joules
    if gpu_joules is not None:
        yield f"GPUs {energy(gpu_joules)} {_basis(job.methods)}"
    elif "unmeasured" in job.methods:
        yield "GPUs unmeasured"
    if host_joules is not None:
        yield f"host {energy(host_joules)} {_basis(job.host_methods)}"
    if pue != 1:
        yield f"times PUE {pue:g}"
    if job.filled_joules > 0.01 * (gpu_joules or 0.0):
        yield f"with {energy(job.filled_joules)} estimated for gaps in the GPUs' readings"
    if job.silent_nodes:
        yield f"with an estimate for {plural(len(job.silent_nodes), 'node')} that stopped reporting"


def _budget_outcome(job: JobState, settings: Settings) -> str:
    if not any(state.spent for state in job.budgets):
        return "nothing that it counts was measured"
    if any(state.spent > state.budget.value for state in job.budgets):
        return "EXCEEDED"
    needs_meters = any(state.budget.counts_energy(settings.price) for state in job.budgets)
    if needs_meters and "unmeasured" in job.methods:
        return "NOT CHECKED, as a GPU was not measured"
    return "kept"


def _budgets(job: JobState, settings: Settings) -> str:
    return "; ".join(
        f"{state.budget.format(state.spent)} of {_in_scope(state.budget, settings)} "
        f"({percent(state.spent / state.budget.value)})"
        for state in job.budgets
    )


def _allowance(state: AllowanceState) -> str:
    uses = (f"{one.budget.format(one.spent)} of {one.budget}" for one in state.budgets)
    spent = f"spent {' and '.join(uses)}{' this month' if state.month else ''}"
    news = f"have {spent}" if state.in_sight else f"had {spent} when it last answered"
    return f"the allowance {state.folder}, where runs {news}"


def _in_scope(budget: Amount, settings: Settings) -> str:
    """Says what a budget leaves out, or the run's energy could seem to exceed it."""
    return f"{budget}{_SCOPES[settings.scope] if budget.counts_energy(settings.price) else ''}"


def _basis(methods: tuple[Method, ...]) -> str:
    bases = {"measured" if method in ("counter", "integrated") else method for method in methods}
    return " and ".join(sorted(bases)) or "unmeasured"
