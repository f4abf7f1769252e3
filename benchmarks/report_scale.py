"""The time and memory that a report takes, on synthetic runs that are large in three ways.

    python -m benchmarks.report_scale [long] [restarted] [wide] [--keep FOLDER]

"wide" writes about 6 GB. With --keep, the ledgers stay in FOLDER and are used again next time.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report_ledgers import Run, write_run

RUNS = {
    "long": Run(nodes=1, days=300),
    "restarted": Run(nodes=1, days=30, attempts=10_000),
    "wide": Run(nodes=384, days=30),
}
LOAD_RUN = "import sys, greentrain as g; print(g.load_run(sys.argv[1]).emissions.operational_grams)"


def measure(label: str, *arguments: object) -> str:
    """Run Python with these arguments, print what that took, and return its output."""
    began = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    print(
        f"  {label}: {time.monotonic() - began:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s "
        f"of CPU, {usage.ru_maxrss / 1024:.0f} MB at the peak"
    )
    return output


def show(run_dir: Path, run: Run) -> None:
    truth, page = run_dir / "true_grams.txt", run_dir / "report.html"
    if not truth.exists():
        # In another process, since a child's peak memory starts from its parent's.
        with multiprocessing.Pool(1) as pool:
            truth.write_text(repr(pool.apply(write_run, (run_dir, run, 2))))
    megabytes = sum(path.stat().st_size for path in run_dir.glob("*/*.jsonl")) / 1e6
    print(f"{run_dir.name}: {run}, {megabytes:.0f} MB of ledgers")
    grams = float(measure("load_run", "-c", LOAD_RUN, run_dir))
    measure("greentrain report", "-m", "greentrain", "report", run_dir, "-o", page)
    print(f"  page: {page.stat().st_size / 1e6:.2f} MB")
    print(f"  emissions: {grams / float(truth.read_text()) - 1:+.5%} from the truth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"of {', '.join(RUNS)}; all by default")
    parser.add_argument("--keep", type=Path, help="write the runs here, and leave them")
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"no such run: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.runs or RUNS:
            show((options.keep or Path(scratch)) / name, RUNS[name])


if __name__ == "__main__":
    main()
