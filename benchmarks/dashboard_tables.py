"""How long Grafana's own code takes over the table of 3,072 GPUs, with each column empty in turn.

    python -m benchmarks.dashboard_tables [--nodes 384] [--dashboard FILE]

The replies are a real Prometheus'. The time is the CPU time of node, from the replies to the
finished table. Exits with 1 if a case takes 2 s.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.dashboard_queries import END, all_samples, back_fill
from greentrain_exporters.bundled import dashboard_file
from tests.jobs.exporters import front_end, servers
from tests.jobs.exporters.boards import View, panels
from tests.jobs.exporters.panel_checks import with_gaps

SECONDS = 30.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=384, help="of 8 GPUs each")
    parser.add_argument("--dashboard", type=Path, default=dashboard_file("gpus"))
    options = parser.parse_args()
    board = json.loads(options.dashboard.read_bytes())
    [table] = [panel for panel in panels(board) if panel["title"] == "Every GPU"]
    with tempfile.TemporaryDirectory() as scratch:
        back_fill(Path(scratch, "data"), all_samples(options.nodes, SECONDS), SECONDS, SECONDS)
        with servers.prometheus(Path(scratch)) as server:
            views = (View(server, END - SECONDS, END, run) for run in ("large", "no-such-run"))
            cases = list(with_gaps(table, *views))
    titles = table["transformations"][-1]["options"]["renameByName"]
    names = ["none", *(titles[f"Value #{target['refId']}"] for target in table["targets"]), "all"]
    print(f"{'empty column':<16}{'rows':>6}{'CPU':>9}")
    worst = 0.0
    for name, replies in zip(names, cases, strict=True):
        [shown] = front_end.display([(table, replies)])  # a new process, so nothing is warm
        rows = len(shown["frames"][0][0]["values"])
        print(f"{name:<16}{rows:>6}{shown['cpu_seconds']:>7.2f} s", flush=True)
        worst = max(worst, shown["cpu_seconds"])
    print(f"The slowest case took {worst:.2f} s; the target is under 2 s.")
    return int(worst >= 2.0)


if __name__ == "__main__":
    raise SystemExit(main())
