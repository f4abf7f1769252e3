"""The hours through real ranks and their agent."""

import time

import pytest

from tests.jobs.carbon.conftest import server
from tests.jobs.carbon.test_services import iso
from tests.jobs.harness.jobs import busy_gpus
from tests.jobs.harness.pipeline import start_pipeline
from tests.jobs.hours.test_real_runs import GOAL

__all__ = ["server"]


def test_a_services_forecast_pauses_all_ranks_at_one_step(server, start_job, monkeypatch):
    now = int(time.time())
    rows = [
        {"datetime": iso(now + 3600 * n), "carbonIntensity": 10 if n else 900} for n in range(9)
    ]
    replies = {"latest": rows[0], "forecast": {"forecast": rows}, "history": {"history": []}}
    server.answer = lambda request: (200, {"zone": "DE", **replies[request.route.split("/")[-1]]})
    monkeypatch.setenv("GREENTRAIN_ELECTRICITYMAPS_TOKEN", "token")
    settings = {**GOAL, "intensity": "electricitymaps:DE", "pause": True}
    job = start_job(ranks=2, steps=2000, program=("tests.jobs.hours.ranks", {}), **settings)

    first, second = job.succeed()

    report = job.report()
    assert first == second and first["until"] == pytest.approx(now + 3600, abs=0.01)
    assert [(one["kind"], one["step"]) for one in report["actions"]] == [("pause", first["steps"])]
    assert report["resume_time"] == first["until"]


def test_caps_follow_the_hours(tmp_path, start_job):
    """On a clock that only steps move. The series' hours are 20 seconds."""
    now, gpus = int(time.time()), busy_gpus(tmp_path, 2)
    found = gpus.caps()
    rows = (f"{now + 20 * n},{value},{value}" for n, value in enumerate([900, 10] * 100))
    grid = tmp_path / "grid.csv"
    grid.write_text("\n".join(["time,actual (g/kWh),forecast (g/kWh)", *rows]))
    job = start_pipeline(start_job, gpus, (1, 1), 400, max_slowdown="15%", intensity=str(grid))

    job.succeed()

    actions = job.report()["actions"]
    dirty, clean = (
        [one["value"] for one in actions if one["reason"].startswith(f"{grams} g/kWh now")]
        for grams in (900, 10)
    )
    assert min(dirty) < 0.9 * max(clean)
    assert gpus.caps() == found
