"""What greentrain, Zeus and CodeCarbon each cost a training process, over the same stand-in GPUs.

    python -m benchmarks.overhead [--quick]

Each measurement has a process of its own, with torch already imported, inside a network namespace
with no way out. A peer's "step" is its own way to measure one: a Zeus window without
synchronisation, or a CodeCarbon task.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

GPUS = 8
LATENCIES = (0.0, 500e-6)
MEGABYTE = 1e6
STARTS = 5


def open_greentrain():
    from greentrain import Monitor

    monitor = Monitor(budget="100 kWh", total_steps=10**8, quiet=True).start()
    return monitor, "monitor.step(tokens=4096, loss=2.5)", monitor.stop


def open_zeus(gpus):
    from zeus.monitor import ZeusMonitor

    step = "monitor.begin_window('step', False); monitor.end_window('step', False)"
    return ZeusMonitor(gpu_indices=list(range(gpus)), cpu_indices=[]), step, lambda: None


def open_codecarbon():
    from codecarbon import OfflineEmissionsTracker

    monitor = OfflineEmissionsTracker(country_iso_code="USA", log_level="critical")
    monitor.start()
    return monitor, "monitor.start_task(); monitor.stop_task()", monitor.stop


TOOLS = {
    "greentrain": open_greentrain,
    "Zeus, 1 GPU": lambda: open_zeus(1),
    "Zeus, 8 GPUs": lambda: open_zeus(GPUS),
    "CodeCarbon": open_codecarbon,
}


def cpu_seconds(process):
    """To the nanosecond, where psutil counts in hundredths of a second."""
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def paced(step, seconds):
    """The CPU time of a loop of 100 ms steps."""
    began = time.process_time()
    for _ in range(int(seconds * 10)):
        time.sleep(0.1)
        step(1)
    return time.process_time() - began


def measure_start(tool):
    import torch  # noqa: F401

    began = time.perf_counter()
    *_, close = TOOLS[tool]()
    seconds = time.perf_counter() - began
    close()
    return seconds


def median_starts(gpus):
    """The tools take turns, since the machine's speed drifts."""
    rounds = [[isolated(gpus, "measure_start", tool) for tool in TOOLS] for _ in range(STARTS)]
    return dict(zip(TOOLS, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def measure(tool, seconds, long_run):
    """Runs in the process that is measured."""
    import timeit

    import torch  # noqa: F401

    process = psutil.Process()
    memory = process.memory_info().rss
    monitor, statement, close = TOOLS[tool]()
    step = timeit.Timer(statement, globals={"monitor": monitor}).timeit
    step(3)
    figures = {"memory": process.memory_info().rss - memory}
    batch = max(1, min(100_000, int(0.1 / (step(5) / 5))))
    step(min(100 * batch, max(batch, 100_000 * (tool == "greentrain"))))
    figures["step"] = statistics.median(step(batch) / batch for _ in range(11))

    if long_run:
        watched = [process]
        if tool == "greentrain":
            watched.append(psutil.Process(monitor._session.link.supervisor.pid))
        before, steps = [one.memory_info().rss for one in watched], 0
        give_up = time.monotonic() + seconds
        while steps < 1_000_000 and time.monotonic() < give_up:
            step(batch := min(batch, 1000))
            steps += batch
            time.sleep(0.01 * (tool == "greentrain"))  # so that its agent works throughout
        growth = [one.memory_info().rss - rss for one, rss in zip(watched, before, strict=True)]
        figures |= {"steps": steps, "growth": growth}
    close()
    return figures


def measure_at_training_pace(seconds):
    import torch  # noqa: F401

    idle = paced(lambda _: None, seconds / 2) * 2
    monitor, _, close = open_greentrain()

    def step(_):
        monitor.step(tokens=4096, loss=2.5)

    agent = psutil.Process(monitor._session.link.supervisor.pid)
    paced(step, seconds / 2)
    agent_before = cpu_seconds(agent)
    figures = {
        "rank": (paced(step, seconds) - idle) / seconds,
        "agent": (cpu_seconds(agent) - agent_before) / seconds,
        "agent_memory": agent.memory_info().rss,
    }
    close()
    return figures


def isolated(gpus, function, *arguments):
    call = f"import json, benchmarks.overhead as o; print(json.dumps(o.{function}(*{arguments!r})))"
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, **gpus.env, "HOME": folder, "GREENTRAIN_LEASE_DIR": folder}
        env["PYTHONPATH"] = str(Path(__file__).parent.parent)
        command = ["unshare", "--net", "--map-root-user", sys.executable, "-c", call]
        result = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def main(seconds):
    from tests.standins import StandInNode

    # pip has compiled the peers; an editable install is only compiled if Python may write there.
    compileall.compile_dir(Path(__file__).parent.parent / "greentrain", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        gpus = StandInNode(folder, gpus=GPUS)
        for latency in LATENCIES:
            gpus.set_latency(latency)
            print(f"\n{latency * 1e6:.0f} us per driver call")
            print(
                f"{'':14}{'step, us':>12}{'ratio':>9}{'start, s':>10}{'ratio':>7}{'MB':>7}  growth"
            )
            ours, starts = None, median_starts(gpus)
            for tool in TOOLS:
                row = isolated(gpus, "measure", tool, seconds, latency == 0) | {
                    "start": starts[tool]
                }
                ours = ours or row
                growth = " and ".join(f"{size / MEGABYTE:.1f}" for size in row.get("growth", ()))
                print(
                    f"{tool:14}{row['step'] * 1e6:12.2f}{row['step'] / ours['step']:9.0f}"
                    f"{row['start']:10.2f}{row['start'] / ours['start']:7.1f}"
                    f"{row['memory'] / MEGABYTE:7.1f}  "
                    + (f"{growth} MB in {row['steps']:,} steps" if growth else ""),
                    flush=True,
                )
            row = isolated(gpus, "measure_at_training_pace", seconds)
            print(
                f"greentrain at 100 ms steps: {row['rank']:.3%} of a core in the rank; "
                f"the agent {row['agent']:.2%} and {row['agent_memory'] / MEGABYTE:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="shorter, and noisier")
    main(12 if parser.parse_args().quick else 24)
