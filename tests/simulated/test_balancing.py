"""A cap for each GPU and a power limit, on simulated pipelines."""

import json
import math
import random
from contextlib import nullcontext
from dataclasses import replace

import msgspec
import pytest
from click.testing import CliRunner

from greentrain.agent.ipc.gpu_levels import node_levels, pack
from greentrain.carbon.sources import open_intensity
from greentrain.cli.commands.simulate import command
from greentrain.control.estimator.slack import Slack, drag_at, level_at
from greentrain.control.policies.balancing.gpu_power import GpuPower
from greentrain.control.policies.balancing.stage_detection import stages_by_layout
from greentrain.control.types import Sharing
from greentrain.core.energy import Lever
from greentrain.core.errors import SettingError
from greentrain.settings import Settings
from greentrain.simulation.pipeline import (
    Straggler,
    read_pipelines,
    schedule_seconds,
)
from greentrain.simulation.run import Job, SimulatedAttempt
from greentrain.simulation.scenario import Scenario
from tests.simulated.jobs import pipeline, run, said, sweep

STEPS = 2000


def train(goal, job=None, steps=STEPS, **scenario):
    job = job or pipeline()
    return run(goal, job.sweep(), steps, pipeline=job, **scenario)


def redrawn(job, change):
    """With `change(stage, one)` in place of each pass."""
    stages = (tuple(change(at, one) for one in stage) for at, stage in enumerate(job.stages))
    return replace(job, stages=tuple(stages))


def searches(outcome):
    return [one for one in outcome.actions if "for slack" in one.reason]


def uncapped(job=None, factors=None, steps=STEPS):
    job = job or pipeline()
    seconds, watts = job.step([300.0] * job.gpus, factors)
    return steps * seconds, steps * seconds * sum(watts)


def test_the_schedule_matches_cases_worked_by_hand():
    assert schedule_seconds(((1, 2),) * 4, 8) == (8 + 3) * 3
    assert schedule_seconds(((1, 2), (2, 4)), 5) == 3 + 5 * 6
    assert schedule_seconds(((1, 2),) * 4, 1) == 12
    assert schedule_seconds(((2, 4), (1, 2)), 2) == 2 + 1 + 2 + 4 + 4


@pytest.mark.parametrize("seed", [0, 2])
def test_light_stages_save_what_one_cap_cannot(seed):
    seconds, joules = uncapped()
    outcome = train({"max_slowdown": "2%"}, seed=seed)
    one_cap = run({"max_slowdown": "2%"}, pipeline().sweep(), STEPS, seed=seed)
    assert outcome.seconds <= 1.02 * seconds
    assert joules - outcome.spent.joules > 2 * (joules - one_cap.spent.joules) > 0
    assert outcome.balance.busiest == (1,)
    assert outcome.balance.groups[0].level < 0.85 < outcome.balance.groups[-1].level
    assert 0.7 < outcome.balance.recovered_joules / (joules - outcome.spent.joules) < 1.2


@pytest.mark.parametrize("names_stages", [False, True])
def test_learning_takes_no_longer_with_more_replicas(names_stages):
    job = pipeline(replicas=32)
    outcome = train({"max_slowdown": "2%"}, job, names_stages=names_stages)
    assert [group.gpus for group in outcome.balance.groups] == [32, 64, 32]
    assert searches(outcome)[-1].step < 300
    assert outcome.spent.joules < 0.93 * uncapped(job)[1]


@pytest.mark.parametrize("goal", [{"max_slowdown": "5%"}, {"share": 0.93}, {}])
def test_gpus_that_are_all_alike_run_as_under_one_cap(goal):
    job = pipeline(work=(1.0,), replicas=8)
    each, together = train(goal, job), run(goal, job.sweep(), STEPS)
    assert each.balance is None
    assert not any("GPUs: " in one.reason for one in each.actions)
    assert each.seconds == pytest.approx(together.seconds, rel=0.004)
    assert each.spent.joules == pytest.approx(together.spent.joules, rel=0.006)


def test_what_a_watched_run_waited_is_reported_whenever_it_ends():
    job = redrawn(
        pipeline(work=(0.95, 1.0)),
        lambda _, one: one._replace(forward_seconds=0.004, backward_seconds=one[2] / 10),
    )
    assert all(train({}, job, steps=steps).balance for steps in range(290, 360, 14))


def test_a_budget_is_kept_sooner_than_under_one_cap():
    budget = 0.92 * uncapped()[1]
    each, together = train({"share": 0.92}), run({"share": 0.92}, pipeline().sweep(), STEPS)
    assert each.status == "completed"
    assert each.spent.joules <= budget
    assert each.seconds < 0.98 * together.seconds


@pytest.mark.parametrize(
    "goal",
    [
        {},
        {"share": 1.1},
        {"max_slowdown": "2%", "total_steps": None},
        {"power_limit": "2 kW", "scope": "gpu"},
    ],
)
def test_a_run_that_needs_no_cap_is_only_watched(goal):
    outcome = train(goal)
    assert not outcome.actions
    assert outcome.balance.waiting_ratio > 0.02
    assert outcome.balance.recovered_joules == 0


@pytest.mark.parametrize(("slowdown", "saving"), [(0.01, 0.02), (0.02, 0.07)])
def test_a_straggler_is_followed_as_it_comes_moves_and_goes(slowdown, saving):
    job = pipeline(work=(1.0,), replicas=8)
    slow = Straggler(3, 1.15, 301, 900), Straggler(6, 1.15, 901, 1500)
    outcome = train({"max_slowdown": f"{slowdown:.0%}"}, job, stragglers=slow)
    parts = uncapped(job, steps=800), uncapped(job, {3: 1.15}, steps=1200)
    assert outcome.seconds <= (1 + slowdown) * (parts[0][0] + parts[1][0])
    assert outcome.spent.joules < (1 - saving) * (parts[0][1] + parts[1][1])
    assert outcome.balance.changes == 2
    assert not any("GPUs: " in one.reason for one in outcome.actions if one.step > 1530)


@pytest.mark.parametrize(
    "change",
    [
        {"stragglers": (Straggler(0, 1.6, 1, 75),)},
        {"size": lambda step: 1.0 if step < 62 else 0.9},
        {"size": lambda step: 1 + 0.04 * math.exp(-step / 60)},
    ],
    ids=["a straggler goes", "steps get shorter", "a slow warm-up"],
)
def test_a_job_that_gets_faster_during_the_search_keeps_its_slowdown(change):
    outcome, plain = (train(goal, steps=1000, **change) for goal in ({"max_slowdown": "2%"}, {}))
    assert searches(outcome)
    assert outcome.seconds <= 1.02 * plain.seconds


def test_a_gpu_that_draws_least_and_is_the_slowest_does_not_cost_a_short_run_its_limit():
    def frugal(stage, one):
        return one._replace(busy_watts=one.busy_watts * (0.45 if stage == 1 else 1))

    job = redrawn(pipeline(), frugal)
    outcome = train({"max_slowdown": "1%"}, job, steps=200, noise=0.0025)
    assert searches(outcome)
    assert outcome.seconds <= 1.01 * uncapped(job, steps=200)[0]


def test_a_search_leaves_a_tight_deadline_alone():
    seconds = 1.004 * uncapped(steps=400)[0]
    outcome = train({"max_slowdown": "20%", "deadline": f"{seconds}s"}, steps=400)
    assert outcome.seconds <= seconds


def test_no_search_for_a_slowdown_that_nothing_would_hold_afterwards():
    goal = {"max_slowdown": "0.5%", "total_steps": None, "power_limit": "2 kW", "scope": "gpu"}
    assert not train(goal, steps=300).actions


def test_a_search_whose_caps_do_not_take_effect_gives_way_to_the_controller():
    outcome = train({"max_slowdown": "5%"}, steps=600, stuck_below=0.85)
    assert said(outcome, "level_refused").step < 80


def test_doubt_about_lost_time_outlives_a_resume():
    settings = Settings.parse({"total_steps": 600, "max_slowdown": "5%"})
    scenario = Scenario(sweep=sweep(), steps=600)
    job = Job(scenario, settings, open_intensity(settings))
    first = SimulatedAttempt(job, None, nullcontext)
    first.run(300)
    memory = first.controller.memory()
    assert memory["doubtful_seconds"] > 0.2
    assert (
        SimulatedAttempt(job, memory, nullcontext).controller.memory()["doubtful_seconds"]
        >= memory["doubtful_seconds"]
    )


def test_rank_timing_finds_the_slack_of_gpus_that_spin_while_they_wait():
    job = redrawn(pipeline(), lambda _, one: one._replace(wait_watts=one.busy_watts))
    blind, timed = (
        train({"max_slowdown": "2%"}, job, steps=800, times_work=given) for given in (False, True)
    )
    seconds, joules = uncapped(job, steps=800)
    assert (blind.balance, timed.balance.busiest) == (None, (1,))
    assert timed.seconds <= 1.02 * seconds
    assert joules - timed.spent.joules > 2 * (joules - blind.spent.joules)


def test_a_light_stage_that_draws_like_the_busiest_is_split_from_it():
    def hungry(stage, one):
        return one._replace(busy_watts=one.busy_watts * (1.17 if stage == 2 else 1))

    job = redrawn(pipeline(), hungry)
    watts = job.step([300.0] * 4)[1]
    assert len(GpuPower(watts, [None] * 4, 0.0).groups()[-1]) == 2
    assert train({"max_slowdown": "2%"}, job, steps=800, draw_spread=0).balance.busiest == (1,)


def test_losing_the_lever_in_mid_search_still_keeps_the_budget():
    outcome = train({"share": 0.92}, lever_lost_at=90)
    assert outcome.spent.joules <= 0.92 * uncapped()[1]


@pytest.mark.parametrize("goal", [{}, {"max_slowdown": "5%"}, {"share": 0.92}])
def test_a_power_limit_holds_with_the_host_and_beside_other_goals(goal):
    outcome = train({"power_limit": "1.5 kW", "pue": 1.2, **goal}, host_watts=80)
    assert outcome.peak_watts <= 1500 * 1.01
    assert outcome.spent.joules / outcome.seconds <= 1500
    assert not said(outcome, "power_limit_exceeded")


def test_a_power_limit_goes_to_the_busiest_stage():
    goal = {"power_limit": "840 W", "scope": "gpu"}
    each, together = train(goal), run(goal, pipeline().sweep(), STEPS)
    for outcome in (each, together):
        assert 0.975 * 840 < outcome.spent.joules / outcome.seconds < 840
    assert each.seconds < 0.99 * together.seconds


def test_a_power_limit_follows_a_workload_that_comes_to_draw_more():
    outcome = run({"power_limit": "190 W"}, later_sweep=(1000, sweep(watts=260.0)))
    assert 1000 <= next(one.step for one in outcome.actions if one.step >= 1000) <= 1005
    assert 0.97 * 190 < sweep(watts=260.0).at(outcome.history[-1].cap_watts).watts <= 190


@pytest.mark.parametrize(("can_cap", "enough"), [(True, "105 W"), (False, "225 W")])
def test_a_power_limit_out_of_reach_is_announced_at_once(can_cap, enough):
    notice = said(run({"power_limit": "60 W"}, can_cap=can_cap), "power_limit_exceeded")
    assert notice.step < 10
    assert f"A limit of {enough} would do" in notice.text


@pytest.mark.parametrize("kind", ["power_cap", "clock"])
def test_shares_have_the_mean_that_was_asked_for(kind):
    lever, groups = Lever(kind, 300.0, 0.4), [[0, 1, 2], [3]]
    assert level_at(lever, drag_at(lever, 0.7)) == pytest.approx(0.7)
    shares = Slack(lever, groups, [0.2, 0.0])
    for mean in (1.0, 0.95, shares.knee, 0.6, 0.4):
        light, busy = shares.share(mean).levels
        assert shares.share(mean).mean == pytest.approx(mean)
        assert 0.4 <= light <= busy <= 1
        assert (busy == pytest.approx(1)) == (mean >= shares.knee)


def test_one_straggler_shows_among_thousands():
    chance = random.Random(1)
    watts = [chance.gauss(270, 1.0) for _ in range(3072)]
    assert len(GpuPower(watts, [None] * 3072, 0.002).groups()) == 1
    watts[1234] = 290
    assert GpuPower(watts, [None] * 3072, 0.002).groups()[-1] == [1234]


@pytest.mark.parametrize("row", [1, 8, 96])
def test_stages_are_told_from_the_order_of_the_gpus(row):
    chance, stages = random.Random(1), [gpu // row % 4 for gpu in range(384)]
    watts = [chance.gauss((273, 282, 277, 281)[stage], 4) for stage in stages]
    assert stages_by_layout(watts) == stages
    chance.shuffle(watts)
    assert stages_by_layout(watts) is None
    assert stages_by_layout([270.0] * 16) is stages_by_layout(watts[:7]) is None


def test_stage_numbers_keep_peers_together_despite_their_meters():
    watts, stages = [250, 256, 262, 260, 266, 272], [0, 0, 0, 1, 1, 1]
    assert [sorted(one) for one in GpuPower(watts, stages, 0.0).groups()] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(("shuffled", "most_bytes"), [(False, 250), (True, 2600)])
def test_orders_for_3072_gpus_stay_small(shuffled, most_bytes):
    members = [gpu // 384 for gpu in range(3072)]
    if shuffled:
        random.Random(1).shuffle(members)
    levels = tuple(1 - group / 16 for group in range(8))
    packed = pack(Sharing(bytes(members), levels), (8,) * 384)
    assert len(msgspec.json.encode(packed)) < most_bytes
    assert node_levels(packed, 200) == tuple(levels[group] for group in members[1600:1608])
    assert node_levels(packed, 384) == node_levels(Sharing(b"junk", levels), 0) == ()


def table(path, job=None, change=lambda rows: rows):
    job = job or pipeline()
    rows = [
        ",".join(map(str, (job.microbatches, stage, *one)))
        for stage, passes in enumerate(job.stages)
        for one in passes
    ]
    header = "microbatches,stage,power_limit_w,forward_seconds,backward_seconds,busy_power_w"
    path.write_text("\n".join([f"{header},wait_power_w", *change(rows)]))
    return ["--pipeline", str(path), "--total-steps", "600"]


def test_the_command_simulates_a_pipeline(tmp_path):
    flags = [*table(tmp_path / "stages.csv"), "--data-parallel", "2", "--straggler", "5:10%"]
    flags += ["--max-slowdown", "3%", "--host-watts", "0"]
    answer = json.loads(CliRunner().invoke(command, [*flags, "--json"]).output)
    seconds, joules = uncapped(replace(pipeline(), replicas=2), {5: 1.1}, 600)
    assert answer["alternatives"]["uncontrolled"]["joules"] == pytest.approx(joules)
    assert (answer["steps"], answer["gpus"], answer["balance"]["busiest"]) == (600, 8, [5])
    assert answer["seconds"] <= 1.03 * seconds
    assert answer["joules"] < answer["alternatives"]["hindsight"]["joules"]
    assert "Draw under one cap" in CliRunner().invoke(command, flags).output


def test_a_misspelt_name_is_given_as_a_cause_of_a_missing_row(tmp_path):
    path = tmp_path / "stages.csv"
    table(path)
    header, *rows = path.read_text().splitlines()
    names = ["gpu", "a1000", *["a100"] * (len(rows) - 1)]
    path.write_text("\n".join(map(",".join, zip(names, [header, *rows], strict=True))))
    with pytest.raises(SettingError, match=r"no row for 175 W.*spelt alike"):
        read_pipelines(path)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda rows: rows[1:], [], "stage 0 has no row for 175 W"),
        (lambda rows: rows[:6] + rows[12:], [], "stage 1 is missing"),
        (lambda rows: ["9" + rows[0], *rows[1:]], [], "'microbatches' changes"),
        (lambda rows: ["99" + row for row in rows], [], "at most 32,768"),
        (list, ["--straggler", "4:10%"], "a GPU from 0 to 3"),
        (list, ["--straggler", "1:10%:9"], "should look like"),
        (list, ["--sweep", "other.csv"], "either --sweep FILE or --pipeline FILE"),
        (list, ["--power-limit", "40 kWh"], "should be a power"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, change, flags, message):
    with pytest.raises(SettingError, match=message):
        arguments = [*table(tmp_path / "stages.csv", change=change), *flags]
        CliRunner().invoke(command, arguments, catch_exceptions=False)
