"""Real jobs whose meters overlap, or are missing."""

from collections import Counter
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from greentrain import load_run
from greentrain.ledger.attempts import read_history
from tests.jobs.harness.jobs import busy_gpus, snapshots, true_joules
from tests.unit.report.test_formats import run as run_command

BUDGET_JOULES = 8000


def test_two_containers_that_see_the_same_gpus_count_them_once(tmp_path, start_job):
    gpus = busy_gpus(tmp_path, 4, settable=False)
    each = {"CUDA_VISIBLE_DEVICES": "0,1"}
    job = start_job(
        ranks=2,
        gpus=gpus,
        queue_steps=0,
        rank_env={rank: {"GREENTRAIN_NODE_NAME": f"c{rank}", **each} for rank in range(2)},
        budget=f"{BUDGET_JOULES} J",
        host_watts=800,
        textfile_dir=str(tmp_path / "metrics"),
    )
    results = job.succeed()

    run = load_run(job.run_dir)
    truth = true_joules(results, slice(2))
    seconds = max(s.time for s in snapshots(job.run_dir)) - min(
        s.header.time for s in snapshots(job.run_dir)
    )
    # The agents also measure a moment before the first step and after the last.
    assert truth - 120 < run.energy.gpu_joules == approx(600 * seconds, rel=0.06)
    assert run.energy.host_joules == approx(400 * seconds, rel=0.06)
    assert (run.status, run.hardware) == ("budget_exhausted", "2 x NVIDIA A100-SXM4-40GB on 1 node")
    assert 0.7 * BUDGET_JOULES < run.budgets[0].spent <= BUDGET_JOULES
    assert truth * (600 + 400) / 600 <= BUDGET_JOULES  # with the host's share
    assert run.gpu_hours == approx(2 * run.node_hours) == approx(run.duration_seconds / 1800)
    (resumed_at,) = read_history(job.run_dir).runs.values()
    assert resumed_at.facility_joules == approx(run.energy.facility_joules, rel=0.02)
    sums = Counter()
    for path in Path(tmp_path / "metrics").glob("*.prom"):
        for family in text_string_to_metric_families(path.read_text()):
            for sample in family.samples:
                sums[sample.name.removeprefix("greentrain_")] += sample.value
    assert sums["run_gpus"] == 2
    assert sums["run_gpu_energy_joules_total"] == approx(run.energy.gpu_joules, rel=0.02)
    # Those of nodes lack what the second container saw before the first began.
    first = next(s for s in snapshots(job.run_dir) if s.header.lead)
    own = sum(
        s.joules for m, s in zip(first.meters, first.states, strict=True) if m.covers == "gpu"
    )
    assert sums["node_gpu_energy_joules_total"] == approx(own)


def test_a_gpu_without_a_meter_leaves_the_budget_unchecked(tmp_path, start_job):
    """As on a Jetson, whose NVML lists the GPU and gives no power."""
    gpus = busy_gpus(tmp_path, 1, counter=False, settable=False)
    gpus.configure(None, has_power=False)
    job = start_job(steps=20, gpus=gpus, budget="1 kWh")
    job.succeed()

    assert "budget  NOT CHECKED, as a GPU was not measured" in job.output
    assert "GPUs unmeasured" in job.output and "cannot be measured" in job.output
    assert "Budget not checked" in (job.run_dir / "report.html").read_text()
    assert "not checked" in run_command("top", job.run_dir, "--once")
