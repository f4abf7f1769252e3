"""`greentrain report` together with other processes."""

import json
import subprocess
import sys

from tests.tools import greentrain, need_program
from tests.unit.report.ledgers import write_attempt, write_full_run
from tests.unit.report.test_formats import rows_of, run


def test_codecarbon_takes_our_file_for_its_own(tmp_path):
    """Its writer reads the file, and would move one with other columns aside."""
    full = write_full_run(tmp_path / "full")
    run("report", full, "--region", "Tennessee", "-o", "emissions.csv")
    code = """
import pandas
from codecarbon.output_methods.emissions_data import EmissionsData
from codecarbon.output_methods.file import FileOutput
ours = EmissionsData(**pandas.read_csv("emissions.csv").iloc[0].to_dict())
output = FileOutput("emissions.csv", ".", "update")
assert output.has_valid_headers(ours)
print(ours.country_iso_code, ours.region, round(ours.energy_consumed, 6))
ours.run_id = "theirs"
output.out(ours, ours)
"""
    offline = [need_program("unshare"), "--map-root-user", "--net", sys.executable, "-c", code]
    assert subprocess.check_output(offline, text=True).endswith("USA tennessee 4.8\n")
    run("report", full, "-o", "emissions.csv")
    rows = rows_of((tmp_path / "emissions.csv").read_text())
    assert [row["run_id"] for row in rows] == ["theirs", "abc123"]


def test_many_ledgers_show_a_progress_bar_apart_from_the_output(tmp_path):
    write_attempt(tmp_path, seconds=60, nodes=[f"n{index}" for index in range(8)])
    done = greentrain(
        "report", tmp_path, "--format", "json", env={"FORCE_COLOR": "1", "TERM": "xterm"}
    )
    assert "Reading ledgers" in done.stderr
    assert len(json.loads(done.stdout)["nodes"]) == 8


def test_many_runs_show_a_progress_bar_apart_from_the_comparison(tmp_path):
    for index in range(20):
        write_attempt(tmp_path / f"r{index}", seconds=60, run_id=f"r{index}", first_gpu=2 * index)
    done = greentrain(
        "compare", tmp_path, "--format", "json", env={"FORCE_COLOR": "1", "TERM": "xterm"}
    )
    assert "Reading runs" in done.stderr and "/20" in done.stderr
    assert len(json.loads(done.stdout)["runs"]) == 20
