"""Many jobs add their rows to one emissions.csv."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from greentrain import load_run
from greentrain.core.io import atomic
from greentrain.report.render.codecarbon import CODECARBON_COLUMNS, add_to_codecarbon
from tests.unit.report.ledgers import write_attempt
from tests.unit.report.test_formats import report, rows_of, run

FILE = Path("emissions.csv")


def test_no_row_is_lost_among_writers_at_the_same_time(tmp_path):
    one, start = load_run(write_attempt(tmp_path / "run")), threading.Barrier(8)

    def write(writer):
        start.wait()
        for number in (0, 1, 2, 0):
            share = replace(one.shares[0], run_id=f"{writer}-{number}")
            add_to_codecarbon(FILE, replace(one, run_id=share.run_id, shares=[share]))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))

    written = sorted(row["run_id"] for row in rows_of(FILE.read_text()))
    assert written == [f"{writer}-{number}" for writer in range(8) for number in range(3)]
    assert not list(Path().glob(".emissions*"))


def test_a_writer_that_stalls_loses_its_turn_and_nobodys_row(monkeypatch):
    monkeypatch.setattr(atomic, "STALE_TURN_SECONDS", 0.0)
    rename, stalls = Path.replace, [True]

    def stalled(draft, target):
        if stalls and stalls.pop():  # at the last moment
            atomic.update_atomically(FILE, lambda content: content + b"quick\n")
        return rename(draft, target)

    monkeypatch.setattr(Path, "replace", stalled)
    atomic.update_atomically(FILE, lambda content: content + b"slow\n")

    assert FILE.read_text() == "quick\nslow\n"


def test_a_row_that_codecarbon_appends_meanwhile_stays():
    def change(content):
        if not content:
            FILE.write_text("theirs\n")
        return content + b"ours\n"

    atomic.update_atomically(FILE, change)

    assert FILE.read_text() == "theirs\nours\n"


@pytest.mark.parametrize(
    "columns",
    [sorted(CODECARBON_COLUMNS.split(",")), ["run_id", "duration", "emissions", "energy_consumed"]],
    ids=["another order", "another release"],
)
def test_the_row_follows_the_files_own_columns(tmp_path, columns):
    run_dir = write_attempt(tmp_path / "run")
    theirs = ",".join(columns).encode() + b'\n"caf\xe9, 1",abc123x\n'
    FILE.write_bytes(theirs)

    for _ in range(2):
        run("report", run_dir, "-o", FILE)

    assert FILE.read_bytes().startswith(theirs)
    (ours,) = rows_of(report(run_dir, "codecarbon"))
    assert rows_of(FILE.read_text("latin-1"))[1:] == [{name: ours[name] for name in columns}]
