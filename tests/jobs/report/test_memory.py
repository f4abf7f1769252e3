"""A report's memory does not follow the size of the ledgers."""

import tracemalloc

import pytest

from benchmarks.report_ledgers import Run, write_run
from greentrain import load_run
from greentrain.report.analysis import attempts


def peak_bytes(run_dir, run):
    write_run(run_dir, run, distinct_nodes=1)
    tracemalloc.start()
    try:
        load_run(run_dir, rows=10)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("small", "large", "most_bytes"),
    [
        # 100 bytes for each further change of the grid's intensity, of which a day has 288
        (Run(1, days=2), Run(1, days=8), 100 * 6 * 288),
        # 5 kB for each further attempt, which has its own lines in the report
        (Run(1, days=0.02, attempts=20), Run(1, days=0.1, attempts=100), 5000 * 80),
    ],
    ids=["days", "attempts"],
)
def test_memory_hardly_grows_with_the_run(tmp_path, monkeypatch, small, large, most_bytes):
    monkeypatch.setattr(attempts, "MAX_READINGS", 500)
    peak_bytes(tmp_path / "warm-up", Run(1, days=0.01))
    less, more = peak_bytes(tmp_path / "small", small), peak_bytes(tmp_path / "large", large)
    assert more - less < most_bytes
