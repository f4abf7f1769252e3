"""The figures that go into a framework's own loggers, beside the loss."""

from __future__ import annotations

from greentrain.core.units import JOULES_PER_KWH
from greentrain.ledger.records import JobState

PREFIX = "greentrain/"


def job_metrics(job: JobState | None) -> dict[str, float]:
    """For the whole job and all its attempts. A figure that is not known is left out."""
    if job is None or job.totals.energy.it_joules is None:
        return {}
    gpu_joules = job.totals.energy.gpu_joules
    methods = {*job.methods, *job.host_methods}
    used = [state.spent / state.budget.value for state in job.budgets]
    values = {
        "facility_kwh": job.totals.facility_joules / JOULES_PER_KWH,
        # A counter that has yet to tick has measured nothing.
        "gpu_kwh": gpu_joules / JOULES_PER_KWH if gpu_joules else None,
        "kg_co2e": job.totals.facility_grams / 1000,
        "it_watts": job.it_watts,
        "tokens_per_second": job.tokens_per_second,
        "budget_used": max(used, default=None),
        # Loggers take only numbers, so this is how a chart says what it rests on.
        "estimated": "estimated" in methods or bool(job.silent_nodes),
        "simulated": "simulated" in methods,
    }
    return {PREFIX + name: float(value) for name, value in values.items() if value is not None}
