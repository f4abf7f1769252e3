"""`greentrain compare` finds every run, and counts each joule once."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from greentrain.core.energy import Energy, Totals
from tests.unit.report.ledgers import KWH, START, write_attempt
from tests.unit.report.test_formats import rows_of, run

HOUR = 3600


def compare(*paths):
    data = json.loads(run("compare", *paths, "--format", "json"))
    rows = rows_of(run("compare", *paths, "--format", "csv"))
    for key in ("facility_joules", "operational_grams"):
        assert sum(float(row[key]) for row in rows) == approx(data["total"][key])
    return data


def test_runs_are_found_at_any_depth_and_each_once():
    folders = ["a", "a/inner", "lr/1/greentrain", "lr/2/greentrain", ".hidden/x/y/z", "../linked"]
    for index, folder in enumerate(folders):
        write_attempt(Path("runs", folder), run_id=f"id{index}", start=START + index * HOUR)
    Path("runs/link").symlink_to("../linked")
    Path("runs/lr/circle").symlink_to("..")
    shutil.copytree("runs/lr/1", "runs/backup")
    Path("runs/torn/attempt-0001").mkdir(parents=True)
    Path("runs/torn/attempt-0001/n0.jsonl").write_text("{")

    data = compare("runs", "runs/a")

    assert (data["total"]["facility_joules"], data["shared"]) == (approx(6 * KWH), None)
    assert len({line["name"] for line in data["runs"]}) == 6
    assert "The total may be too low: could not read runs/torn." in data["notes"]


def test_two_runs_that_shared_a_gpu_count_it_once():
    """Of four GPUs at 400 W, they had 0 and 1, and 1 and 2. The host draws 100 W for each."""
    node = {"host_covers": "node", "host_share": 0.5, "pue": 1.5}
    write_attempt(Path("runs/a"), name="a", run_id="a", project="p", **node)
    grid = ((0, 300.0), (1800, 900.0))
    later = {"start": START + HOUR / 2, "first_gpu": 1, "intensities": grid}
    write_attempt(Path("runs/b"), name="b", run_id="b", project="q", **later, **node)

    data = compare("runs/b", "runs/a")

    doubled_kwh = 1.5 * 0.5 * 0.5
    assert [line["facility_joules"] for line in data["runs"]] == [approx(1.5 * KWH)] * 2
    assert [line["facility_joules"] for line in data["projects"]] == [approx(1.5 * KWH)] * 2
    assert data["total"]["facility_joules"] == approx((3 - doubled_kwh) * KWH)
    assert data["total"]["operational_grams"] == approx(150 + 900 - 300 * doubled_kwh)
    assert data["total"]["gpu_hours"] == approx(3.5)
    for name in ("table", "markdown", "latex"):
        text = run("compare", "runs", "--format", name)
        assert "Recorded twice" in text and "2.625 kWh" in text


def test_what_a_jobs_own_containers_shared_is_not_taken_off_again():
    node = {"host_covers": "node", "nodes": ("n0", "n1"), "containers": True}
    write_attempt(Path("runs/a"), run_id="a", **node)
    write_attempt(Path("runs/b"), run_id="b", start=START + HOUR / 2, **node)

    total = compare("runs")["total"]

    assert (total["facility_joules"], total["gpu_hours"]) == (approx(1.5 * KWH), approx(3))


def test_runs_on_other_gpus_of_a_machine_add_up():
    node = {"host_covers": "node", "host_share": 0.5}
    write_attempt(Path("runs/a"), run_id="a", **node)
    write_attempt(Path("runs/b"), run_id="b", first_gpu=2, **node)

    data = compare("runs")

    assert (data["total"]["facility_joules"], data["shared"]) == (approx(2 * KWH), None)


def test_a_run_and_the_one_whose_checkpoint_it_loaded_are_one_job():
    first = Totals(Energy(0.8 * KWH, 0.2 * KWH), KWH, 80, 100, 100, HOUR, HOUR, 2 * HOUR)
    write_attempt(Path("runs/a"), name="a", run_id="a", status="interrupted")
    resumed = {"restored_step": HOUR, "carried": first, "job": {"runs": {"a": first}}}
    write_attempt(Path("runs/b"), name="b", run_id="b", start=START + 2 * HOUR, **resumed)
    run("report", "runs/a", "-o", "emissions.csv")

    for paths in (["runs"], ["runs/b"], ["runs/b", "emissions.csv"]):
        total = compare(*paths)["total"]
        assert (total["facility_joules"], total["steps"]) == (approx(2 * KWH), 2 * HOUR)
    write_attempt(Path("went on"), run_id="a", seconds=HOUR * 3 // 2)  # past its checkpoint
    for source in ("went on", "runs/b"):
        run("report", source, "-o", "emissions.csv")
    for paths in (["emissions.csv"], ["runs/b", "emissions.csv"]):
        assert compare(*paths)["total"]["facility_joules"] == approx(2.5 * KWH)


TASKS = """task_name,timestamp,project_name,run_id,duration,emissions,energy_consumed,gpu_count
tokenize,2025-01-01T10:00:00,p,r1,1800,0.05,0.5,2
fit,2025-01-01T12:00:00,p,r1,3600,0.2,2,2
mean,2025-01-01T12:00:00,p,r1,3600,0.2,2,2
lost,2025-01-01T13:00:00,p,r1,,,,2
Total,,,,9000,0.45,4.5,
"""


@pytest.mark.parametrize(("whole_kwh", "kwh"), [(5, 5), (2, 4.5)])
def test_codecarbons_tasks_add_up_to_one_run(whole_kwh, kwh):
    Path("tasks.csv").write_text(TASKS)
    Path("twice.csv").write_text(TASKS * 2)
    Path("emissions.csv").write_text(
        f"run_id,duration,emissions,energy_consumed\nr1,9,1,{whole_kwh}"
    )

    (line,) = compare("tasks.csv", "twice.csv")["runs"]

    assert (line["facility_joules"], line["operational_grams"]) == (4.5 * KWH, approx(450))
    assert (line["duration_seconds"], line["gpu_hours"]) == (9000, 5)
    assert "figures are missing for 1 task" in run("compare", "tasks.csv")
    assert compare("tasks.csv", "emissions.csv")["total"]["facility_joules"] == kwh * KWH


def test_a_short_row_gives_no_gpu_hours():
    Path("old.csv").write_text(
        "run_id,duration,emissions,energy_consumed,region,gpu_count,gpu_model,ram_total_size\n"
        "whole,3600,0.1,1,,2,2 x T4,32\nshifted,3600,0.1,1,2,2 x T4,32\n"
    )

    data = compare("old.csv")

    assert (data["total"]["facility_joules"], data["total"]["gpu_hours"]) == (2 * KWH, 2)
    assert any("too few cells in line 3" in note for note in data["notes"])


def test_a_run_in_a_folder_whose_name_is_not_utf_8_is_compared():
    write_attempt(Path("caf\udce9"))

    assert compare("caf\udce9")["runs"][0]["path"] == "caf?"


def test_codecarbons_rows_are_dated_by_their_end():
    Path("theirs.csv").write_text(
        "timestamp,run_id,duration,emissions,energy_consumed\n"
        "2025-01-01T01:00:00Z,dated,14400,0.4,4\n,undated,60,0.1,1\n"
    )

    data = compare("theirs.csv", "--since", "2025-01-01")

    assert data["total"]["facility_joules"] == approx(KWH)
    assert "The total may be too low: left out 1 run without a date." in data["notes"]
