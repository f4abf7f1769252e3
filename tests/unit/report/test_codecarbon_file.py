"""CodeCarbon's file of runs, with its columns in any order."""

import csv
import random

import pytest
from pytest import approx

from greentrain.report.build import load_run
from greentrain.report.compare.codecarbon_runs import read_codecarbon
from greentrain.report.render.codecarbon import CODECARBON_COLUMNS, add_to_codecarbon
from tests.unit.report.ledgers import KWH, write_attempt


@pytest.mark.parametrize("seed", range(3))
def test_a_row_is_added_and_read_in_the_files_own_order(tmp_path, seed):
    columns = CODECARBON_COLUMNS.split(",")
    random.Random(seed).shuffle(columns)
    theirs = {"run_id": "old", "duration": 1800, "emissions": 0.5, "energy_consumed": 4}
    path = tmp_path / "emissions.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerow({**theirs, "gpu_count": 6})
    report = load_run(write_attempt(tmp_path / "run", region="us-east-1"))

    add_to_codecarbon(path, report)
    add_to_codecarbon(path, report)

    runs, notes = read_codecarbon(path)
    found = [(run.facility_joules / KWH, run.operational_grams, run.gpu_hours) for run in runs]
    assert found == [approx((4, 500, 3)), approx((1, 100, 2))] and not notes
    _, ours = csv.DictReader(path.read_text().splitlines())
    assert list(ours) == columns
    assert (ours["cloud_provider"], ours["cloud_region"]) == ("aws", "us-east-1")
