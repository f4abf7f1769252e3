"""The figures of the whole run, which only the lead node knows."""

from __future__ import annotations

from typing import get_args

from greentrain.allowance.months import month_span
from greentrain.control.types import ActionKind
from greentrain.core import gpus
from greentrain.core.units import JOULES_PER_KWH
from greentrain.ledger.records import AllowanceState, JobState, Snapshot, Status
from greentrain.settings import Settings
from greentrain.settings.goal import PRECISIONS
from greentrain_exporters.metrics import catalog as m
from greentrain_exporters.metrics.catalog import Values

BOUNDS = ("low", "mid", "high")


def run_values(snapshot: Snapshot, job: JobState, settings: Settings) -> Values:
    yield from _identity(snapshot, job, settings)
    yield from _spending(snapshot, job, settings)
    yield from _work(snapshot, job, settings)
    yield from _stalls(job)
    yield from _control(snapshot, job)
    yield from _budgets(job)
    yield from _forecast(job)
    if job.allowance:
        yield from _allowance(job.allowance)


def _identity(snapshot: Snapshot, job: JobState, settings: Settings) -> Values:
    header = snapshot.header
    owners = (header.project or "", header.user or "", header.account or "")
    yield m.RUN_INFO, (header.name, *owners, settings.scope, header.job_id or "", header.version), 1
    for status in get_args(Status):
        yield m.RUN_STATUS, (status,), status == snapshot.status
    for part, methods in (("gpu", job.methods), ("host", job.host_methods)):
        for method in sorted(set(methods)):
            yield m.RUN_METHOD, (part, method), 1
    yield m.RUN_UPDATED, (), snapshot.time
    yield m.RUN_STARTED, (), header.run_started
    yield m.RUN_ATTEMPT, (), header.attempt
    yield m.RUN_NODES, (), job.nodes
    yield m.RUN_SILENT, (), len(job.silent_nodes)
    yield m.RUN_GPUS, (), job.devices


def _spending(snapshot: Snapshot, job: JobState, settings: Settings) -> Values:
    # Without what was carried over, or a sum over runs would count that twice.
    totals = job.runs.get(snapshot.header.run_id, job.totals)
    energy = totals.energy
    yield m.RUN_GPU_JOULES, (), energy.gpu_joules
    yield m.RUN_HOST_JOULES, (), energy.host_joules
    if energy.it_joules is not None:
        yield m.RUN_IT_JOULES, (), energy.it_joules
        yield m.RUN_FACILITY_JOULES, (), totals.facility_joules
        yield m.RUN_GRAMS, (), totals.facility_grams
    yield m.RUN_CARRIED_JOULES, (), job.carried.facility_joules if job.carried else None
    yield m.RUN_SECONDS, (), totals.seconds
    yield m.RUN_NODE_SECONDS, (), totals.node_seconds
    yield m.RUN_GPU_SECONDS, (), totals.gpu_seconds
    if price := settings.price:
        yield m.RUN_COST, (price.currency,), totals.usage(settings.scope, price).cost
    yield m.RUN_WATTS, (), job.it_watts
    yield m.RUN_GPU_WATTS, (), job.gpu_watts
    yield m.RUN_PUE, (), snapshot.header.pue
    yield m.RUN_INTENSITY, (), job.grams_per_kwh and job.grams_per_kwh / JOULES_PER_KWH


def progress_ratio(job: JobState, settings: Settings) -> float | None:
    if settings.total_steps:
        return job.steps / settings.total_steps
    return job.tokens / settings.total_tokens if settings.total_tokens else None


def token_joules(job: JobState) -> float | None:
    return _joules_each(job, job.tokens_per_second)


def sample_joules(job: JobState) -> float | None:
    return _joules_each(job, job.samples_per_second)


def _joules_each(job: JobState, per_second: float | None) -> float | None:
    if job.step_joules and job.step_seconds and per_second:
        return job.step_joules / (job.step_seconds * per_second)
    return None


def mfu_ratio(snapshot: Snapshot, job: JobState, settings: Settings) -> float | None:
    flops_per_token = settings.flops_per_token or job.workload.flops_per_token
    name = next((meter.name for meter in snapshot.meters if meter.covers == "gpu"), "")
    precision = job.precision if job.precision in gpus.PRECISIONS else "bf16"  # as the report does
    peak = gpus.peak_flops(name, precision)
    if not (job.tokens_per_second and flops_per_token and job.devices and peak):
        return None
    return job.tokens_per_second * flops_per_token / (job.devices * peak)


def _work(snapshot: Snapshot, job: JobState, settings: Settings) -> Values:
    yield m.RUN_STEPS, (), job.steps
    yield m.RUN_TOKENS, (), job.tokens or None  # none counted is not none processed
    yield m.RUN_SAMPLES, (), job.samples or None
    yield m.RUN_PLANNED_STEPS, (), settings.total_steps
    yield m.RUN_PLANNED_TOKENS, (), settings.total_tokens
    yield m.RUN_PROGRESS, (), progress_ratio(job, settings)
    yield m.RUN_STEP_SECONDS, (), job.step_seconds
    yield m.RUN_STEP_JOULES, (), job.step_joules
    yield m.RUN_TOKEN_JOULES, (), token_joules(job)
    yield m.RUN_TOKEN_RATE, (), job.tokens_per_second
    yield m.RUN_SAMPLE_JOULES, (), sample_joules(job)
    yield m.RUN_SAMPLE_RATE, (), job.samples_per_second
    yield m.RUN_LOSS, (), job.loss
    yield m.RUN_EVAL_LOSS, (), job.eval_loss
    if job.not_finite_losses or job.loss is not None:
        yield m.RUN_BAD_LOSSES, (), job.not_finite_losses
    yield m.RUN_MFU, (), mfu_ratio(snapshot, job, settings)


def _stalls(job: JobState) -> Values:
    yield m.RUN_STALLED, (), job.stall is not None
    yield m.RUN_STALL_SECONDS, (), job.time - job.stall.start if job.stall else 0
    is_measured = job.totals.energy.it_joules is not None
    yield m.RUN_STALLED_JOULES, (), job.stalled_joules if is_measured else None


def _control(snapshot: Snapshot, job: JobState) -> Values:
    if job.lever:
        yield m.RUN_LEVEL, (job.lever.kind,), job.level
    if job.precision:
        for precision in PRECISIONS:
            yield m.RUN_PRECISION, (precision,), precision == job.precision
    for kind in get_args(ActionKind):
        yield m.RUN_ACTIONS, (kind,), snapshot.action_counts.get(kind, 0)
    for action in {action.kind: action for action in snapshot.actions}.values():
        yield m.RUN_ACTION_TIME, (action.kind,), action.time
        yield m.RUN_ACTION_STEP, (action.kind,), action.step
    yield m.RUN_DEADLINE, (), job.deadline


def _budgets(job: JobState) -> Values:
    for state in job.budgets:
        dimension, limit = state.budget.dimension, state.budget.value
        yield m.BUDGET_LIMIT[dimension], (), limit
        yield m.BUDGET_SPENT[dimension], (), state.spent
        yield m.BUDGET_USED, (dimension,), state.spent / limit
        if expected := job.forecast and job.forecast.spent.get(dimension):
            for bound in BOUNDS:
                yield m.BUDGET_FORECAST, (dimension, bound), getattr(expected, bound) / limit


def _forecast(job: JobState) -> Values:
    if (forecast := job.forecast) is None:
        return
    yield m.FORECAST_FITS, (), forecast.fits
    yield m.FORECAST_UNCONTROLLED, (), forecast.uncontrolled_joules
    for bound in BOUNDS:
        yield m.FORECAST_END, (bound,), getattr(forecast.end_time, bound)
        for dimension, expected in forecast.spent.items():
            if dimension in m.FORECAST and expected.high > 0:
                yield m.FORECAST[dimension], (bound,), getattr(expected, bound)


def _allowance(allowance: AllowanceState) -> Values:
    yield m.ALLOWANCE_REACHABLE, (allowance.folder,), allowance.in_sight
    month_end = month_span(allowance.time)[1] if allowance.month else None
    held = allowance.reserved or [0.0] * len(allowance.budgets)
    for state, reserved in zip(allowance.budgets, held, strict=False):
        dimension, limit = state.budget.dimension, state.budget.value
        terms = (allowance.folder, allowance.month or "", dimension, str(state.budget))
        yield m.ALLOWANCE_UPDATED, terms, allowance.time
        yield m.ALLOWANCE_USED, terms, state.spent / limit
        yield m.ALLOWANCE_RESERVED, terms, reserved / limit
        yield m.ALLOWANCE_LIMIT[dimension], terms, limit
        yield m.ALLOWANCE_MONTH_END, terms, month_end
