"""An hour on two GPUs of 400 W and a host of 200 W, at one step a second."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from greentrain.agent.ipc.marks import Mark
from greentrain.agent.measuring.timeline import Timeline
from greentrain.core.energy import Energy, PhaseTotal
from greentrain.ledger.lines import encode_line
from greentrain.ledger.reader import ledger_files, read_node
from greentrain.ledger.records import Action, Activity, Stall, Workload
from greentrain.report.build import load_run
from greentrain.report.render.formats import render
from greentrain.report.text.waste import summary_lines
from tests.unit.report.ledgers import KWH, START, write_attempt

GPUS = [f"GPU-00000000-0000-0000-0000-{index:012x}" for index in range(3)]
SWITCHED = Action(time=START, step=10, kind="precision", reason="", value="bf16")


def spent(count, seconds, gpu_watts):
    return PhaseTotal(count, seconds, Energy(gpu_watts * seconds, 200 * seconds))


def at_mfu(mfu, peak=989e12):
    return {"workload": Workload(mfu * 2 * peak / 1000)}


def stall(start, seconds, **facts):
    return Stall(time=START + start, start=START + start, end=START + start + seconds, **facts)


def run_with(folder, phases=None, shape=None, **activity):
    shape, phases = shape or {}, phases or {}
    known = {
        "precision": "bf16",
        "idle_watts": dict.fromkeys(GPUS[: len(shape.get("gpu_watts", "ab"))], 70.0),
        "start_up": spent(1, 2, 400),
        "resolved_seconds": {name: phase.seconds for name, phase in phases.items()},
    }
    snapshot = {"phases": phases, "activity": Activity(**known | activity)}
    return load_run(write_attempt(folder, snapshot=snapshot, **shape))


def only(run):
    (waste,) = run.waste
    return waste


def test_a_clean_job_gets_none(tmp_path):
    phases = {"checkpoint": spent(4, 60, 140), "eval": spent(4, 100, 700)}
    assert not run_with(tmp_path, phases, {"job": at_mfu(0.4)}, data_seconds=30).waste


def test_a_trial_is_told_only_of_its_stalls(tmp_path):
    shape = {"seconds": 25, "job": at_mfu(0.02), "events": [stall(5, 10, step=5)]}
    run = run_with(tmp_path, {"eval": spent(5, 8, 800)}, shape, precision="fp32", data_seconds=7)
    assert only(run).kind == "stalls"


def test_a_ledger_of_an_earlier_release_gets_advice_only_on_what_it_recorded(tmp_path):
    snapshot = {"phases": {"checkpoint": spent(60, 900, 300)}}
    assert only(load_run(write_attempt(tmp_path, snapshot=snapshot))).kind == "checkpoint"


def test_waits_for_data_cost_idle_power_and_reach_every_output(tmp_path):
    run = run_with(tmp_path, shape={"pue": 1.5}, data_seconds=1200)
    waste = only(run)
    assert (waste.gpu_joules, waste.host_joules) == pytest.approx((1200 * 140, 1200 * 200))
    assert (waste.joules, waste.basis) == (pytest.approx(0.17 * KWH), "estimated")
    line = run.advice[0]
    assert line.startswith("The GPUs waited 20 min 0 s for data. Raise the DataLoader")
    assert line.endswith("That could save 0.17 kWh (11% of the run, estimated).")
    assert summary_lines(run.waste) == f"\n  advice  {line}"
    assert "waited 20 min" in render(run, "table") and "Waiting for data" in render(run, "html")
    assert json.loads(render(run, "json"))["waste"][0]["remedy"] in line


def test_gpus_that_have_one_address_on_each_node_are_told_apart(tmp_path):
    run_with(tmp_path, shape={"nodes": ("n0", "n1")}, data_seconds=1200)
    lead, other = (read_node(path) for path in ledger_files(tmp_path, 1))
    snapshot = replace(other.snapshot, activity=replace(lead.snapshot.activity, data_seconds=0))
    ledger_files(tmp_path, 1)[1].with_suffix(".latest.json").write_bytes(
        encode_line(replace(snapshot, time=snapshot.time + 1))
    )
    assert only(load_run(tmp_path)).gpu_joules == pytest.approx(1200 * 4 * 70)


def test_start_up_is_what_the_first_step_took_beyond_a_usual_one(tmp_path):
    waste = only(run_with(tmp_path, start_up=spent(1, 601, 800)))
    assert (waste.kind, waste.basis) == ("start_up", "measured + estimated")
    assert waste.joules == pytest.approx(600 * 1000, rel=1e-3)


@pytest.mark.parametrize("name", ["checkpoint", "eval", "<b>upload"])
def test_a_phase_is_thinned_to_a_hundredth_of_the_time(tmp_path, name):
    run = run_with(tmp_path, {name: spent(100, 1000, 400)})
    waste = only(run)  # 2.6 visits of 10 s fit into 1% of 2,600 s
    assert (waste.name, waste.every_steps) == (name, 1300)
    assert waste.joules == pytest.approx(600 * 10 * (100 - 3600 / 1300))
    assert "every 1,300 steps" in waste.remedy and "<b>upload" not in render(run, "html")


def test_the_only_checkpoint_and_phases_inside_the_steps_are_no_waste(tmp_path):
    phases = {"checkpoint": spent(1, 900, 400), "forward": spent(3600, 1000, 800)}
    assert not run_with(tmp_path, phases, step_phases=("forward",)).waste


@pytest.mark.parametrize(("name", "watts"), [("eval", 500), ("checkpoint", 140)])
def test_a_phase_shorter_than_a_sample_is_told_from_the_steps(tmp_path, name, watts):
    """The agent's timeline, with a visit of 0.7 s in every 4.3 s, and a sample each second."""

    def energy(time):
        inside = time // 4.3 * 0.7 + min(time % 4.3, 0.7)
        return Energy(800 * time + (watts - 800) * inside, 200 * time)

    timeline = Timeline(0, 0, energy(0), {})
    edges = ((0, name.encode()), (0.7, b""))
    marks = [Mark(0, 4.3 * n + at, 0, label) for n in range(837) for at, label in edges]
    for second in range(1, 3601):
        timeline.add(second, energy(second), marks if second == 1 else ())
    shape = {"gpu_watts": (energy(3600).gpu_joules / 7200,) * 2}
    run = run_with(tmp_path, timeline.phases, shape, resolved_seconds=timeline.resolved_seconds)
    waste = only(run)
    assert timeline.phases[name].energy.gpu_joules > 1.2 * watts * 837 * 0.7
    assert waste.gpu_joules / waste.seconds == pytest.approx(watts, rel=0.01)
    assert waste.basis == "estimated"
    training, phase = run.phases
    assert phase.it_joules / phase.seconds == pytest.approx(watts + 200, rel=0.01)
    assert training.it_joules + phase.it_joules == pytest.approx(run.energy.it_joules)
    assert phase.estimated and "By phase (estimated)" in render(run, "html")


@pytest.mark.parametrize(("visits", "resolved"), [(4, 1), (400, 200)])
def test_a_phase_that_is_rare_or_well_resolved_is_reported_as_measured(tmp_path, visits, resolved):
    phases = {"checkpoint": spent(visits, visits / 2, 500)}
    run = run_with(tmp_path, phases, resolved_seconds={"checkpoint": resolved})
    assert (run.phases[1].it_joules, run.phases[1].estimated) == (700 * visits / 2, False)


@pytest.mark.parametrize(("saving", "kind"), [(10, "repeated"), (600, None), (3000, "checkpoint")])
def test_checkpoints_are_weighed_against_the_steps_done_again(tmp_path, saving, kind):
    write_attempt(tmp_path, status=None, start=START - 4000)
    shape = {"attempt": 2, "first_step": 3600, "restored_step": 3000}
    run = run_with(tmp_path, {"checkpoint": spent(100, saving, 800)}, shape)
    assert [waste.kind for waste in run.waste] == [kind] * bool(kind)


def test_an_unused_gpu_is_promised_once_and_is_no_straggler(tmp_path):
    phases, shape = {"eval": spent(100, 1000, 860)}, {"gpu_watts": (400, 400, 60)}
    run = run_with(tmp_path, phases, shape, unused_gpus={GPUS[2]: 60.0, "GPU-other": 50.0})
    evaluation, unused = run.waste
    assert (unused.count, unused.joules, unused.uncounted_joules) == (2, 110 * 3600, 50 * 3600)
    assert unused.basis == "measured" and "partly outside the run's total" in run.advice[1]
    assert evaluation.gpu_joules / evaluation.seconds == pytest.approx(800)
    assert "throttled" not in " ".join(run.advice)


def test_a_loader_that_hangs_is_a_stall_and_not_a_wait_too(tmp_path):
    events = [stall(600, 900, step=600, place="data.py:7", stacks="stalls/1")]
    run = run_with(tmp_path, shape={"events": events}, data_seconds=910, long_data_seconds=900)
    assert only(run).joules == pytest.approx(900 * 1000)
    assert "stalled for 15 min 0 s after step 600, at data.py:7" in run.advice[0]
    assert "stalls/1" in run.advice[0]


def test_low_mfu_is_priced_at_a_reachable_one_and_a_higher_draw(tmp_path):
    waste = only(run_with(tmp_path, shape={"job": at_mfu(0.06)}))
    assert waste.joules == pytest.approx(3600 * 1000 - 720 * (2 * 630 + 200), rel=0.01)
    assert "MFU was 6% of the bf16 peak" in waste.finding


def test_mfu_that_is_low_only_through_waiting_is_not_advised_on_twice(tmp_path):
    assert only(run_with(tmp_path, shape={"job": at_mfu(0.1)}, data_seconds=2400)).kind == "data"


@pytest.mark.parametrize(
    ("activity", "shape", "ratio"),
    [
        ({}, {"job": at_mfu(0.6, 67e12)}, 1 - 1 / 4.1),
        ({}, {"job": at_mfu(0.25, 67e12)}, (1 - 1 / 4.1) / 2),
        ({"precision": "tf32"}, {"job": at_mfu(0.5, 494.5e12)}, 1 - 1 / 1.9),
        ({}, {}, (800 - 140) / (1260 - 140) * (1 - 1 / 4.1)),  # by its draw
        ({}, {"gpu_name": "RTX 3090", "found_cap_watts": 400.0}, 1 - 1 / 1.9),
        ({}, {"job": at_mfu(1e-5, 67e12)}, None),
        ({}, {"gpu_name": "Tesla V100"}, None),
        ({"has_bf16": False}, {"gpu_name": "Tesla T4", "found_cap_watts": 400.0}, None),
        ({}, {"events": [SWITCHED]}, None),
        ({}, {"gpu_watts": ()}, None),
    ],
)
def test_bf16_is_advised_as_far_as_the_gpus_compute(tmp_path, activity, shape, ratio):
    run = run_with(tmp_path, shape=shape, **{"precision": "fp32"} | activity)
    expected = [("precision", pytest.approx(ratio, rel=0.01))] if ratio else []
    assert [(waste.kind, waste.ratio) for waste in run.waste] == expected


@given(st.lists(st.integers(0, 5000), min_size=5, max_size=5), st.floats(0.001, 0.6))
def test_no_joule_is_promised_twice(tmp_path_factory, seconds, mfu):
    """Even where the parts that a ledger names would add up to more than its run."""
    saving, evaluating, starting, waiting, stalled = seconds
    run = run_with(
        tmp_path_factory.mktemp("run"),
        {"checkpoint": spent(50, saving, 860), "eval": spent(50, evaluating, 860)},
        {
            "gpu_watts": (400, 400, 60),
            "job": at_mfu(mfu, 67e12),
            "events": [stall(10, stalled, step=9)],
        },
        precision="fp32",
        start_up=spent(1, starting, 860),
        data_seconds=waiting,
        unused_gpus={GPUS[2]: 60.0},
    )
    promised = [waste.joules for waste in run.waste]
    assert promised == sorted(promised, reverse=True) and min(promised) > 0
    assert sum(promised) <= run.energy.facility_joules * (1 + 1e-9)
    assert sum(waste.seconds for waste in run.waste) <= 3600 + 1e-6
