"""A power limit, and a cap for each GPU, on real ranks and agents over stand-in GPUs.

Their clock is a `StepClock`, so a busy machine changes no step's measured time or energy.
"""

from statistics import fmean

import pytest

from tests.jobs.harness.jobs import busy_gpus
from tests.jobs.harness.pipeline import STEP_SECONDS, start_pipeline


def test_a_pipeline_on_two_nodes_ends_with_lower_caps_on_its_light_stages(tmp_path, start_job):
    gpus = busy_gpus(tmp_path, 4)
    found = gpus.caps()
    job = start_pipeline(start_job, gpus, (0.6, 1.0, 0.6, 0.6), 500, max_slowdown="10%")
    results = job.succeed()

    steps, report = results[-1]["steps"], job.report()
    caps = [fmean(step["caps"][stage] for step in steps[-100:]) for stage in range(4)]
    assert results[0]["sum"] == 3 * len(steps)
    assert max(caps[0], caps[2], caps[3]) + 50 < caps[1] <= found[1]
    # An agent's thread may set a cap some steps late, so the limit itself is tested in simulation.
    assert fmean(step["seconds"] for step in steps) < 1.2 * STEP_SECONDS
    assert any("looking for slack" in action["reason"] for action in report["actions"])
    assert report["balance"]["recovered_joules"] > 0
    assert [(gpu["node"], gpu["uuid"]) for gpu in report["balance"]["stragglers"]] == [
        ("n0", gpus.uuids[1])
    ]
    assert 0.03 < report["balance"]["waiting_ratio"] < 0.2
    assert gpus.caps() == found


def test_a_power_limit_holds_from_the_first_caps_and_is_then_used(tmp_path, start_job):
    gpus = busy_gpus(tmp_path)
    found = gpus.caps()
    job = start_pipeline(start_job, gpus, (1.0, 1.0), 200, power_limit="0.44 kW")
    steps = job.succeed()[-1]["steps"]

    capped = [step for step in steps if max(step["caps"]) < min(found)]
    assert capped == steps[-len(capped) :]
    assert capped[0]["caps"] == pytest.approx([200, 200], abs=1)
    assert max(step["watts"] for step in capped) <= 440
    assert steps[-1]["watts"] > 420
    assert "power limit of 440 W" in job.report()["actions"][0]["reason"]
    assert gpus.caps() == found


def test_ranks_that_time_their_work_show_a_straggler_that_the_draws_hide(tmp_path, start_job):
    gpus = busy_gpus(tmp_path)
    job = start_pipeline(start_job, gpus, (0.7, 1.0), 120, spins=True)
    job.succeed()

    balance = job.report()["balance"]
    assert [gpu["uuid"] for gpu in balance["stragglers"]] == gpus.uuids[1:]
    assert [group["waiting_ratio"] for group in balance["groups"]] == pytest.approx([0.3, 0])
    assert job.output.count("worked() ignores") == 1
