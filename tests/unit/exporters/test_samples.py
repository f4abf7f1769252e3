import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx

from greentrain.core.energy import Energy, MeterState, Totals
from greentrain.ledger.records import Stall
from greentrain.settings import Settings
from greentrain_exporters.metrics import samples
from greentrain_exporters.metrics.catalog import METRICS
from greentrain_exporters.metrics.exposition import render
from greentrain_exporters.metrics.samples import LatestSnapshot, samples_of
from greentrain_exporters.reference import reference_page
from tests.tools import ROOT
from tests.unit.exporters.snapshots import GPU, Page, job_state, snapshot

LIVE = {metric.name for metric in METRICS if metric.live}


def page_of(shot, **given):
    return Page(render(samples_of(shot, Settings.parse(given))))


def test_a_stall_shows_how_long_it_has_lasted():
    job = job_state(500.0, stall=Stall(time=460.0, start=400.0, step=40), stalled_joules=9.0)
    pages = page_of(snapshot()), page_of(snapshot(job=job))

    names = ("run_stalled", "run_stall_duration_seconds", "run_stalled_energy_joules")
    assert [[page.value(name) for name in names] for page in pages] == [[0, 0, 0], [1, 100, 9]]


def test_figures_are_in_base_units():
    page = page_of(snapshot(), total_steps=100, price="0.36 EUR/kWh")
    expected = {
        "run_it_energy_joules_total": 5000,
        "run_facility_energy_joules_total": 6000,
        "run_emissions_grams_total": 0.6,
        "run_cost_total": 0.0006,
        "run_carbon_intensity_grams_per_joule": 1e-4,
        "run_progress_ratio": 0.4,
        "run_token_energy_joules": 0.15,
        "run_mfu_ratio": 4000 * 1.248e11 / (4 * 312e12),
        "budget_used_ratio": 0.3,
        "budget_limit_joules": 20_000,
        "node_gpu_energy_joules_total": 2000,
        "node_host_energy_joules_total": 500,  # the node's meter, less the GPUs inside it
        "node_host_power_watts": 100,
        "node_gpu_power_cap_watts": 500,
        "node_lowered_gpus": 2,
    }
    assert {name: page.value(name) for name in expected} == approx(expected)
    assert page.value("budget_forecast_ratio", bound="high") == 0.85
    assert page.value("gpu_clock_hertz", gpu="1", uuid="GPU-n0-1") == 1.2e9


def test_only_the_lead_speaks_for_the_run():
    page = page_of(snapshot("n1", lead=False))
    assert page.samples and all(sample.labels["node"] == "n1" for sample in page.samples)


def test_what_is_unknown_is_absent_and_never_zero():
    blind = MeterState("unmeasured")
    job = job_state(0.0, totals=Totals(), it_watts=math.nan, tokens=0.0, tokens_per_second=None)
    page = page_of(snapshot(states=(blind,) * 3, job=replace(job, budgets=(), forecast=None)))
    assert page.value("gpu_info", gpu="0", method="unmeasured") == 1
    spending = ("energy_joules_total", "power_watts", "grams_total", "tokens", "mfu_ratio")
    assert {name for name in page.names if name.endswith(spending)} == {
        "greentrain_agent_filled_energy_joules_total"
    }


def test_counters_continue_after_a_resume_on_other_gpus():
    earlier = {"GPU-n0-1": 300.0, "GPU-gone": 700.0, "node": 1100.0}
    page = page_of(snapshot(earlier_joules=earlier, earlier_energy=Energy(1000.0, 100.0)))
    assert [sample.value for sample in page.all("gpu_energy_joules_total")] == [1000, 1300]
    assert page.value("node_gpu_energy_joules_total") == 3000
    assert page.value("node_host_energy_joules_total") == 600


def test_spending_carried_from_another_run_counts_only_in_the_budget():
    own, other = (Totals.priced(Energy(joules), 1.0, 100.0) for joules in (1000.0, 5000.0))
    job = job_state(0.0, totals=own + other, carried=other, runs={"run-1": own, "old": other})
    page = page_of(snapshot(job=job))
    assert page.value("run_facility_energy_joules_total") == 1000
    assert page.value("run_carried_energy_joules") == 5000
    assert page.value("budget_spent_joules_total") == 6000


def test_live_figures_go_when_the_run_ends_or_the_agent_stalls(monkeypatch):
    latest = LatestSnapshot(Settings())
    latest.put(snapshot())
    running = Page(render(latest.samples())).names
    assert "greentrain_gpu_power_watts" in running & LIVE
    assert page_of(snapshot(status="completed")).names == running - LIVE
    monkeypatch.setattr(samples, "STALE_SECONDS", 0.0)
    assert Page(render(latest.samples())).names == running - LIVE


def test_labels_stay_bounded_whatever_the_agent_has_seen():
    faults = {f"read:GPU-{number}": 2 for number in range(300)}
    faults |= {"kind-" + "x" * number: 1 for number in range(50)}
    reasons = ("idle", "software_thermal", "hardware_thermal", "new in some driver")
    page = page_of(snapshot(faults=faults, states=(replace(GPU, throttle_reasons=reasons),)))
    counted = {sample.labels["fault"]: sample.value for sample in page.all("agent_faults_total")}
    assert (len(counted), counted["read"], sum(counted.values())) == (21, 600, 650)
    assert [sample.labels["reason"] for sample in page.all("gpu_throttled")] == ["thermal", "other"]


@pytest.mark.parametrize(("detail", "labels"), [("run", set()), ("node", {"node"})])
def test_a_large_job_can_leave_out_detail(detail, labels):
    latest = LatestSnapshot(Settings.parse({"metrics_detail": detail}))
    latest.put(snapshot())
    seen = {name for sample in Page(render(latest.samples())).samples for name in sample.labels}
    assert seen & {"node", "gpu"} == labels


@given(st.text('an"\\{},= é#', min_size=1))
def test_a_name_stays_text(name):
    assert page_of(snapshot(name=name)).value("run_info", name=name) == 1


def test_the_reference_page_is_current():
    assert (ROOT / "docs/reference/metrics.md").read_text(encoding="utf-8") == reference_page()
