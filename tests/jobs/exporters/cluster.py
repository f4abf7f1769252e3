"""What Prometheus holds of a small cluster, with the traps of a real one."""

from msgspec.structs import replace

from greentrain.control.types import Range
from greentrain.core.energy import Energy, Totals
from greentrain.core.units import Amount, parse_amount
from greentrain.ledger.records import AllowanceState, BudgetState
from greentrain.settings import Settings
from greentrain_exporters.metrics import catalog as m
from greentrain_exporters.metrics.exposition import series_name
from greentrain_exporters.metrics.samples import MetricSample, samples_of
from tests.unit.exporters.snapshots import GPU, job_state, snapshot

NOW = 1_790_000_000.0  # 2026-09-21 14:13:20 UTC
LATER = NOW + 360  # the live run has lost sight of its allowance
HOT = replace(
    GPU,
    watts=180.0,
    clock_hertz=0.6e9,
    temperature_celsius=92.0,
    utilization_ratio=0.02,
    throttle_reasons=("hardware_thermal",),
    failed_reads=3,
    filled_joules=7.0,
)


def allowance(when, used, budget="100 kWh", month="2026-09", folder="/lab/llm"):
    """The runs hold a tenth of it."""
    amounts = [parse_amount(text) for text in budget.split(";")]
    return AllowanceState(
        folder=folder,
        time=when,
        budgets=tuple(BudgetState(amount, used * amount.value) for amount in amounts),
        reserved=tuple(amount.value / 10 for amount in amounts),
        month=month,
    )


def live_run(when):
    job = job_state(when, samples=320, samples_per_second=32, loss=2.5, eval_loss=2.75)
    job = replace(job, allowance=allowance(when, 0.5 + (when - NOW) / 6000))
    forecast = replace(job.forecast, spent=job.forecast.spent | {"grams": Range(1.4, 1.5, 1.7)})
    budgets = (*job.budgets, BudgetState(Amount("grams", 6.0), 0.6))
    other = snapshot("n1", lead=False, time=when, faults={"ledger": 2}, agent_restarts=1)
    return [
        snapshot(time=when, job=replace(job, forecast=forecast, budgets=budgets)),
        replace(other, states=(GPU, HOT, other.states[2])),
    ]


def other_run(run_id, project, when, status, allowance):
    totals = Totals.priced(Energy(3600.0), 1.0, 1000.0) + Totals(gpu_seconds=1800.0)
    job = job_state(when, totals=totals, methods=("simulated",) if project else ())
    job = replace(job, allowance=allowance)
    shot = snapshot(run_id=run_id, name=run_id, time=when, status=status, job=job)
    header = replace(shot.header, project=project, user="user-2", account=None)
    return replace(shot, header=header)


def _served():
    before_a_raise = allowance(NOW - 900, 0.7, "50 kWh")
    killed = job_state(NOW - 900, steps=55, allowance=before_a_raise)
    two_budgets = allowance(NOW - 30, 0.95, "40 kg CO2e; 2000 GPU-hours", None, "/lab/vision")
    old = NOW - 3e6
    gateway = [
        other_run("dead", "llm", NOW - 600, "running", allowance(NOW - 600, 0.4)),
        other_run("done", None, NOW - 30, "completed", two_budgets),
        other_run("last-month", "llm", old, "completed", allowance(old, 0.99, month="2026-08")),
    ]
    for when in (NOW - 60, NOW):
        yield when, "scrape", live_run(when)
        yield when, "second-route", live_run(when)
        yield when, "left-by-a-killed-attempt", [snapshot("gone", time=NOW - 900, job=killed)]
        yield when, "gateway", gateway
    unseen = replace(allowance(NOW, 0.5), in_sight=False)
    corrected = Totals.priced(Energy(3600.0), 1.0, 360.0)  # an estimate has fallen
    blind = job_state(LATER, allowance=unseen, totals=corrected, loss=2.25)
    yield LATER, "scrape", [snapshot(time=LATER, job=blind)]


def history():
    for when, job, shots in _served():
        samples = [s for shot in shots for s in samples_of(shot, Settings(total_steps=100))]
        samples += [MetricSample(m.AGENT_MEMORY, ("run-1", "n0"), 4e7)] * (job == "scrape")
        for metric, labels, value in samples:
            yield f'{series_name(metric, labels)[:-1]},job="{job}"}} {value} {when}\n'
