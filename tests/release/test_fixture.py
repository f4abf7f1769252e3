"""A run that this format's first release recorded: two nodes, killed once, resumed and stopped.

Never regenerate it. Every later version must read the same figures from it, and resume it.
"""

import shutil

import pytest

from greentrain import Monitor, load_run
from tests.tools import ROOT

FIXTURE = ROOT / "tests/fixtures/format-1"


def test_it_opens_whole():
    run = load_run(FIXTURE)

    assert (run.status, run.attempts, run.steps, run.tokens) == ("budget_exhausted", 2, 114, 22800)
    assert run.energy.gpu_joules == pytest.approx(2338.127)
    assert run.energy.facility_joules == pytest.approx(2819.2068)
    assert run.emissions.operational_grams == pytest.approx(0.032452203)
    assert [action.kind for action in run.actions] == [
        "power_cap",
        "power_cap",
        "power_cap",
        "power_cap",
        "stop",
    ]


def test_it_resumes():
    shutil.copytree(FIXTURE, "run")

    with Monitor(run_dir="run", budget="1 kWh") as monitor:
        assert monitor.steps == 114
        job = monitor.live  # a slow machine has already spent some more
        assert job.budgets[0].spent - job.attempt_energy.it_joules == pytest.approx(2819.2068)
