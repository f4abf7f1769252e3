"""A Monitor inside hosts that fork, pickle, rerun cells and pass it nonsense."""

import gc
import logging
import os
import pickle
import signal
import threading
import time
from pathlib import Path

import pytest

from greentrain import Monitor, SettingError, StartError, load_run
from greentrain.training.session import Session
from tests.jobs.harness.jobs import busy_gpus, python, torchrun, wait_for_agents
from tests.tools import need_package, wait_until

SIMULATED = {"sensors": "simulated:a100@5ms"}


def open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("greentrain")]


def test_a_laptop_gets_a_labelled_estimate_and_a_summary(capfd):
    with Monitor(run_dir="run") as monitor:
        for _ in range(20):
            sum(range(300_000))
            monitor.step()
        assert (monitor.summary()["status"], monitor.summary()["steps"]) == ("running", 20)

    report = monitor.summary()
    assert report["energy"]["gpu_joules"] is None and report["energy"]["host_joules"] > 0
    assert {device["method"] for device in report["devices"]} <= {"estimated"}
    assert monitor.live.totals.energy.host_joules == pytest.approx(
        report["energy"]["host_joules"], abs=0.01
    )
    assert "run completed after 20 steps" in capfd.readouterr().err


def test_nothing_is_left_in_the_host():
    with Monitor(quiet=True):
        pass
    wait_until(lambda: not our_threads(), "the threads to end")
    gc.collect()
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    descriptors = open_descriptors()

    with Monitor(budget="1 kWh", **SIMULATED) as monitor:
        monitor.step()
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    wait_for_agents(monitor.run_dir)
    wait_until(lambda: not our_threads(), "the threads to end")
    del monitor
    gc.collect()

    assert open_descriptors() <= descriptors


def test_calls_in_any_order_keep_the_totals_right(caplog):
    monitor = Monitor(run_dir="run", **SIMULATED)
    monitor.step(tokens=5)
    monitor.stop()
    for _ in range(2):
        monitor.start()
        monitor.start()
        with monitor.phase("eval"), monitor.phase("checkpoint"):
            pass
        monitor.step(tokens=5)
        monitor.stop()
        monitor.stop()
        monitor.step(tokens=5)

    report = monitor.summary()
    assert caplog.text.count("before start()") == 1
    assert (report["attempts"], report["steps"], report["tokens"], monitor.steps) == (2, 2, 10, 2)


def test_nonsense_arguments_are_reported_once_and_never_raised(caplog):
    import numpy
    import torch

    with Monitor(budget="1 kWh", precisions="fp32,bf16", **SIMULATED) as monitor:
        for tokens in (
            numpy.int64(3),
            torch.tensor(4),
            5.0,
            "many",
            -1,
            float("nan"),
            [1],
            10**400,
        ):
            monitor.step(tokens=tokens, loss=object())
        wait_until(lambda: "Reading the loss" in caplog.text, "the warning")

    assert monitor.summary()["tokens"] == 12
    assert caplog.text.count("Counting tokens") == caplog.text.count("Reading the loss") == 1


def test_numpys_numbers_count_as_plain_ones(caplog):
    import numpy

    with Monitor(budget="1 kWh", **SIMULATED) as monitor:
        monitor.describe_model(numpy.float64(6e9), numpy.float64(1e9))
        monitor.worked(numpy.float64(0.5))
        monitor.step(tokens=numpy.float64(4), loss=numpy.float64(2))

    assert (monitor.summary()["status"], monitor.summary()["tokens"]) == ("completed", 4)
    assert monitor.live.workload.parameters == 10**9
    assert "failed" not in caplog.text


def test_a_fault_of_our_own_does_not_reach_the_loop(monkeypatch, caplog):
    with Monitor(budget="1 kWh", **SIMULATED) as monitor:
        monkeypatch.setattr(Session, "check", lambda *_: 1 / 0)
        for _ in range(20):
            monitor.step()

    assert monitor.summary()["steps"] == 20
    assert caplog.text.count("ZeroDivisionError") == 1


def test_without_an_agent_a_budget_is_refused_and_plain_measuring_is_skipped(monkeypatch, caplog):
    Path("sitecustomize.py").write_text("import os; os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))

    with pytest.raises(StartError, match="cannot keep a budget"):
        Monitor(budget="1 kWh").start()
    for settings in ({}, {"precisions": "bf16,fp8"}):  # FP8 is allowed, not demanded
        with Monitor(**settings) as monitor:
            monitor.step()

    assert caplog.text.count("will not be measured") == 2
    assert not monitor.should_stop


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run_dir": "file"}, "a file is in the way"),
        ({"run_dir": "file/run"}, "a file is in the way"),
        ({"run_dir": "/proc/run"}, "cannot record to /proc/run"),
        ({"sensors": "simulated:a101"}, "a100"),
        ({"sensors": "nvidai"}, "sensors"),
        ({"intensity": "missing.csv"}, "missing.csv"),
    ],
)
def test_a_bad_start_names_its_cause_and_leaves_nothing(settings, message):
    Path("file").write_text("mine")

    with pytest.raises(SettingError, match=message):
        Monitor(**settings).start()

    assert {path.name for path in Path().iterdir()} <= {"file", "leases"}


def test_ranks_without_a_store_are_told_what_to_do(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(StartError, match="init_process_group"):
        Monitor(budget="1 kWh").start()
    with Monitor(budget="1 kWh", standalone=True) as monitor:
        assert monitor.live.nodes == 1


def test_one_nodes_refusal_fails_every_rank_before_step_1(tmp_path, start_job):
    job = start_job(
        ranks=3,
        gpus=busy_gpus(tmp_path, settable=False),
        budget="1 kWh",
        rank_env={2: {"GREENTRAIN_NODE_NAME": "other", "GREENTRAIN_POWER_CAPS": "require"}},
    )

    results = job.wait()

    assert all("power_caps" in result["text"] for result in results), results
    assert all("on rank 2" in result["text"] for result in results[:2])
    assert job.steps == 0 and not list(job.run_dir.rglob("*.json*"))


def test_the_hosts_logging_is_respected(caplog, capfd):
    with caplog.at_level(logging.INFO, "greentrain"), Monitor():
        pass
    assert "completed after 0 steps" in caplog.text
    assert capfd.readouterr().err == ""


def test_a_copy_is_inert():
    with Monitor(budget="1 kWh", **SIMULATED) as monitor:
        twin = pickle.loads(pickle.dumps(monitor))
        twin.step()
        twin.stop()
        monitor.step()
    assert twin.settings == monitor.settings
    assert monitor.summary()["steps"] == 1


@pytest.mark.parametrize(("ending", "status"), [("", "completed"), ("1 / 0", "interrupted")])
def test_a_script_that_never_stops_its_monitor(ending, status):
    script = f"import greentrain\nm = greentrain.Monitor(run_dir='run').start()\nm.step()\n{ending}"

    result = python("-c", script)

    wait_for_agents("run")
    assert result.returncode == bool(ending) and ("ZeroDivisionError" in result.stderr) == bool(
        ending
    )
    assert (load_run("run").status, load_run("run").steps) == (status, 1)


# A library that outlives the interpreter and holds modules makes Python set their names to None,
# last imported first. So greentrain's are gone before the script's objects are dropped.
CLEARS_MODULES = """
import atexit, ctypes, sys
late = []
atexit.register(lambda: [call() for call in late])
import greentrain
monitor = greentrain.Monitor(quiet=True, run_dir="run")
ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(sys.modules.values())))
def steps():
    with monitor, monitor.phase("eval"):
        yield monitor.step()
"""


@pytest.mark.parametrize(
    "use",
    [
        "with monitor: monitor.step()",
        "monitor.start().step()",
        "suspended = steps(); next(suspended)",
        "late.append(monitor.start)",
    ],
)
def test_nothing_of_ours_runs_while_python_clears_its_modules(use):
    result = python("-c", CLEARS_MODULES + use)

    wait_for_agents("run")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_scripts_own_modules_do_not_shadow_the_agents():
    for name in ("statistics", "psutil", "json"):
        Path(f"{name}.py").write_text("raise SystemExit('shadowed')")
    script = "import sys; del sys.path[0]; import greentrain.training.monitor, psutil\n"

    result = python(
        "-c", script + "sys.path.insert(0, '')\nwith greentrain.Monitor(budget='1 kWh'): pass"
    )

    assert result.returncode == 0, result.stderr


def test_a_monitor_that_goes_out_of_scope_ends_its_run():
    script = (
        "import greentrain\ndef main(): greentrain.Monitor(run_dir='run').start().step()\nmain()"
    )
    assert "run completed after 1 step " in python("-c", script).stderr


def test_a_burst_of_quick_steps_does_not_commit_a_lone_rank():
    with Monitor(budget="3 node-seconds") as monitor:
        while monitor.live.totals.seconds < 0.5:
            monitor.step()
        quick_steps = monitor.steps
        while not monitor.should_stop and monitor.steps < quick_steps + 200:
            time.sleep(0.1)
            monitor.step()
    assert monitor.steps < quick_steps + 100


def test_a_budget_that_an_evaluation_crosses_is_reported_at_once(caplog):
    with Monitor(budget="30 J", **SIMULATED) as monitor, monitor.phase("eval"):
        wait_until(lambda: "The budget of 30 J is spent" in caplog.text, "the warning")


def test_a_job_that_stops_stepping_stops_showing_throughput(tmp_path, monkeypatch):
    impatient = "import greentrain.agent.lead.step_rates as rates; rates._HUNG_AFTER_SECONDS = 1"
    Path("sitecustomize.py").write_text(impatient)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Monitor(**SIMULATED) as monitor:
        wait_until(lambda: monitor.step(tokens=5) or monitor.live.tokens_per_second, "a rate")
        wait_until(lambda: monitor.live.tokens_per_second == 0, "the rate to fall")


@pytest.mark.parametrize("fault", ["1 / 0", "time.sleep(1000)"], ids=["lost", "silent"])
def test_ranks_that_lose_the_store_a_verdict_apart_still_stop_together(fault):
    Path("train.py").write_text(
        "import pathlib, time, greentrain, torch, torch.distributed as dist\n"
        "from greentrain.training import session\n"
        "from greentrain.training.agreement.relay import Relay\n"
        "session.ANSWER_SECONDS = session.LATE_VERDICT_SECONDS = 0.5\n"
        "dist.init_process_group('gloo')\n"
        "rank, extend = dist.get_rank(), Relay._next_verdict\n"
        "is_up = lambda relay: relay.newest.index < rank\n"
        f"Relay._next_verdict = lambda r, *a: extend(r, *a) if is_up(r) else {fault}\n"
        "with greentrain.Monitor(budget='1 kWh', run_dir='run') as monitor:\n"
        "    while not monitor.should_stop:\n"
        "        dist.all_reduce(torch.ones(1))\n"
        "        monitor.step()\n"
        "pathlib.Path(f'steps-{rank}').write_text(str(monitor.steps))\n"
        "dist.destroy_process_group()\n"
    )

    result = torchrun("train.py")

    assert result.returncode == 0, result.stderr
    assert [Path(f"steps-{rank}").read_text() for rank in (0, 1)] == ["3", "3"]
    report = load_run("run")
    assert report.status == "interrupted" and "did not answer" in report.actions[-1].reason


def test_a_rank_and_its_agent_stay_light():
    script = (
        "import sys, greentrain, pathlib, time\n"
        "with greentrain.Monitor(budget='1 kg CO2e', region='FR', run_dir='run') as monitor:\n"
        "    monitor.step()\n"
        "    agent = monitor._session.link.supervisor.pid\n"
        "    print(pathlib.Path(f'/proc/{agent}/maps').read_text(), *sys.modules)\n"
    )
    loaded = python("-c", script).stdout
    assert "msgspec" in loaded
    assert [
        name
        for name in ("torch", "numpy", "pandas", " codecarbon", " pynvml", " rich")
        if name in loaded
    ] == []


def test_data_loader_workers_forked_and_spawned():
    Path("train.py").write_text(
        "import greentrain, torch\n"
        "class Data(torch.utils.data.Dataset):\n"
        "    def __init__(self, monitor): self.monitor = monitor\n"
        "    def __len__(self): return 6\n"
        "    def __getitem__(self, index):\n"
        "        with self.monitor.phase('load'): self.monitor.step(tokens=1000)\n"
        "        self.monitor.stop()\n"
        "        return index\n"
        "if __name__ == '__main__':\n"
        "    with greentrain.Monitor(run_dir='run', budget='1 kWh') as monitor:\n"
        "        for how in ('fork', 'spawn'):\n"
        "            loader = torch.utils.data.DataLoader(\n"
        "                Data(monitor), num_workers=1, multiprocessing_context=how)\n"
        "            for _ in loader: monitor.step(tokens=1)\n"
    )

    result = python("train.py")

    report = load_run("run")
    assert result.returncode == 0 and "failed" not in result.stderr, result.stderr
    assert (report.status, report.attempts, report.steps, report.tokens) == ("completed", 1, 12, 12)


def test_a_notebook_whose_cells_fail_and_are_run_again(tmp_path, monkeypatch):
    need_package("ipykernel")
    from jupyter_client.manager import KernelManager

    gpus = busy_gpus(tmp_path)
    found = gpus.caps()
    manager = KernelManager(transport="ipc")
    manager.start_kernel(env={**os.environ, **gpus.env})
    client = manager.client()
    client.start_channels()

    def cell(code):
        return client.execute_interactive(code, timeout=120, output_hook=lambda _: None)["content"]

    begin = "monitor = Monitor(run_dir='run', budget='100 kJ', total_steps=10**5).start()\n"
    until_capped = "while monitor.live.level == 1: time.sleep(0.01); monitor.step()\n"
    try:
        client.wait_for_ready(timeout=120)
        assert cell("import time; from greentrain import Monitor")["status"] == "ok"
        assert cell(begin + until_capped + "1 / 0")["evalue"] == "division by zero"
        assert cell(begin + "monitor.step(); monitor.stop()")["status"] == "ok"
        assert gpus.caps() == found
        assert cell(begin + until_capped)["status"] == "ok"
        assert cell("del monitor")["status"] == "ok"
        wait_for_agents("run")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    assert gpus.caps() == found
    assert load_run("run").attempts == 3
