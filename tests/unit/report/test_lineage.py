"""Attempts that only a checkpoint told of, in a report. One hour here is 1 kWh at 100 g/kWh."""

from msgspec.structs import replace
from pytest import approx

from greentrain.core.energy import Energy, Totals
from greentrain.ledger.attempts import read_history
from greentrain.ledger.lineage import read_lineage, write_earlier
from greentrain.ledger.records import Lineage, MeterKind, Spending
from greentrain.report.build import load_run
from tests.unit.report.ledgers import KWH, START, write_attempt

GPUS = MeterKind("gpu", "counter", "NVIDIA H100 80GB HBM3", "nvml", 1.0, share=2, devices=2)
HOST = MeterKind("cpu", "estimated", joules=1.0)


def resumed(run_dir, meters=(GPUS, HOST), **more):
    """After an hour just like its own, on a grid three times as dirty."""
    hour = {"seconds": 3600.0, "node_seconds": 3600.0, "gpu_seconds": 7200.0}
    totals = replace(Totals.priced(Energy(0.8 * KWH, 0.2 * KWH), 1.0, 300.0), **hour)
    work = {"steps": 3600, "tokens": 3.6e6, "done_steps": 3600, "done_tokens": 3.6e6}
    first = Spending(id="a", run_id="b", totals=totals, start=START - 7200, meters=meters, **work)
    write_attempt(run_dir, restored_step=3600, carried=totals, budget="3 kWh", **more)
    write_earlier(run_dir, 1, Lineage(time=START, attempts=(first,)))
    return run_dir


def test_it_counts_like_an_attempt_with_a_ledger(tmp_path):
    run, alone = load_run(resumed(tmp_path / "run")), load_run(write_attempt(tmp_path / "alone"))

    assert (run.attempts, run.duration_seconds, run.gpu_hours) == (2, approx(7200), approx(4))
    assert run.emissions.operational_grams == approx(400)
    assert run.emissions.embodied_grams == approx(2 * alone.emissions.embodied_grams)
    assert run.energy.it_range.high == approx(2 * alone.energy.it_range.high)
    assert run.energy.gpu_basis == "measured"
    assert run.throughput.joules_per_token == approx(alone.throughput.joules_per_token)
    assert [share.steps for share in run.shares] == [3600, 3600]


def test_it_is_priced_again_with_the_rest(tmp_path):
    run = load_run(resumed(tmp_path), intensity=50, pue=2)

    assert (run.energy.facility_joules, run.gpu_hours) == (approx(4 * KWH), approx(4))
    assert run.emissions.operational_grams == approx(200)


def test_a_gpu_that_it_could_not_read_leaves_the_budget_unchecked(tmp_path):
    run = load_run(resumed(tmp_path, (GPUS, MeterKind("gpu", "unmeasured"), HOST)))

    assert run.budgets[0].kept is None


def test_its_report_says_if_it_left_out_the_rest_of_the_node(tmp_path):
    def says(run_dir):
        return any("not recorded for part of the run" in text for text in load_run(run_dir).caveats)

    whole = (GPUS, HOST, MeterKind("node", "estimated", joules=1.0))
    assert not says(resumed(tmp_path / "whole", whole, host_covers="node"))
    assert says(resumed(tmp_path / "part", host_covers="node"))
    stored = Totals.priced(Energy(KWH), 1.0, 300.0)  # as the first release's checkpoints give it
    as_sum = {"carried": stored, "job": {"runs": {"b": stored}}}
    assert says(write_attempt(tmp_path / "sum", restored_step=10, host_covers="node", **as_sum))


def test_a_stored_run_that_counted_its_gpus_twice_resumes_with_them_counted_once(tmp_path):
    hour = {"seconds": 3600.0, "node_seconds": 7200.0, "gpu_seconds": 14400.0}
    twice = replace(Totals.priced(Energy(1.6 * KWH, 0.4 * KWH), 1.0, 100.0), **hour)
    boxes = {"nodes": ("n0", "n1"), "containers": True, "host_covers": "node"}
    for attempt, totals in enumerate((twice, twice + twice), start=1):
        job = {"totals": totals, "grams_per_kwh": 100.0}
        write_attempt(tmp_path, attempt, start=START + 7200 * attempt, job=job, **boxes)

    (spent,), run = read_history(tmp_path).runs.values(), load_run(tmp_path)

    assert spent.facility_joules == approx(2 * KWH) == run.energy.facility_joules
    assert (spent.facility_grams, spent.gpu_seconds, spent.node_seconds) == approx(
        (200, 14400, 7200)
    )
    assert [a.totals.facility_joules for a in read_lineage(tmp_path).attempts] == approx([KWH] * 2)
