"""A stop by `greentrain run` keeps the work of a script that has made no arrangements for it."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from greentrain import Monitor, load_run
from greentrain.core.errors import StartError
from greentrain.training.startup import attempt, wrapper_turns
from tests.jobs.harness.jobs import ENV, FOREVER, TICK_SECONDS, busy_gpus, snapshots
from tests.tools import ROOT, free_port, need_package, wait_until

SCRIPT = ROOT / "tests/jobs/programs/unhandled.py"
PYTHON = sys.executable
FOLDER = Path("run/attempt-0001")
BUDGET_JOULES = 600
# Two GPUs at this draw, which no cap lowers, take 15 s to spend it. The grace leaves time to save.
SLOW_WATTS, GRACE = 20, ("--grace", "9s")
MONITOR = """
import sys, time, greentrain
for _ in range(int(sys.argv[1])):
    with greentrain.Monitor(budget=sys.argv[3], scope="gpu") as monitor:
        for _ in range(int(sys.argv[2])):
            if not monitor.should_stop:
                time.sleep(0.02); monitor.step(tokens=10)
"""


class Wrapped:
    """Its GPUs draw next to nothing until `spend`, so start-up may take as long as it likes."""

    def __init__(self, folder, *words, env=None, node=0):
        self.gpus, self._errors = busy_gpus(folder, node=node), folder / "errors"
        self.gpus.configure(None, low=0.001, high=0.001)
        self._before_joules = sum(self.gpus.true_joules())  # at full load, while they were set up
        env = {"CUDA_VISIBLE_DEVICES": "0,1", **(env or {})}
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [PYTHON, "-m", "greentrain", "run", "--run-dir", "run", *map(str, words)],
                env={**os.environ, **ENV, **self.gpus.env, **env},
                stderr=errors,
                start_new_session=True,
            )

    @property
    def errors(self):
        return self._errors.read_text()

    @property
    def true_joules(self):
        """What the GPUs have drawn since the command line was started."""
        return sum(self.gpus.true_joules()) - self._before_joules

    def wait_for(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition(), "the command", 200)
        assert condition(), self.errors

    def spend(self, from_step=0, watts=300):
        self.wait_for(lambda: job() and job().steps >= from_step)
        self.gpus.configure(None, low=watts, high=watts)

    def wait(self):
        return self.process.wait(200)

    def run_into_budget(self, from_step=0):
        """Its exit code. All that the GPUs truly drew until it exited must fit the budget."""
        self.spend(from_step, SLOW_WATTS)
        code = self.wait()
        assert 0.25 * BUDGET_JOULES < self.true_joules <= BUDGET_JOULES, self.errors
        return code


@pytest.fixture
def wrap(tmp_path):
    started = []

    def start(*words, budget=f"{BUDGET_JOULES} J", env=None):
        flags = ("--budget", budget, "--scope", "gpu") if budget else ()
        node = len(started)
        started.append(Wrapped(tmp_path / f"node{node}", *flags, *words, env=env, node=node))
        return started[-1]

    yield start
    for wrapped in started:
        with suppress(ProcessLookupError):
            os.killpg(wrapped.process.pid, 9)


def job():
    return next((snapshot.job for snapshot in snapshots("run") if snapshot.job), None)


def torchrun(*flags):
    place = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return (PYTHON, "-m", "torch.distributed.run", *place, *flags)


def assert_holds_whole_steps(state):
    assert state["steps"] == load_run("run").steps > 0
    assert {float(x) for weights in state["models"][0].values() for x in weights} == {
        -state["steps"]
    }


@pytest.mark.parametrize("flags", [(), ("--total-steps", 5)], ids=["open", "total"])
def test_a_command_that_has_done_its_steps_saves_in_peace(wrap, flags):
    wrapped = wrap(*flags, "--", PYTHON, SCRIPT, "slow_save", 5, budget="300 J")
    wrapped.wait_for(Path("final").exists)

    wrapped.spend(from_step=5)
    wrapped.wait_for(lambda: job().budgets[0].spent > 700)
    Path("go").touch()

    assert wrapped.wait() == 0
    report = load_run("run")
    assert Path("final").read_text() == "first half\nsecond half\n"
    assert (report.status, report.actions) == ("completed", [])
    assert "EXCEEDED" in wrapped.errors


def test_a_loop_that_replays_a_graph_is_counted_and_saved(wrap):
    wrapped = wrap(*GRACE, "--", PYTHON, SCRIPT, "graphed", FOREVER)

    assert wrapped.run_into_budget(from_step=5) == 143
    assert_holds_whole_steps(torch.load(FOLDER / "state.pt"))


def test_a_plain_loop_is_saved_between_two_steps(wrap):
    chain = f"{PYTHON} {SCRIPT} two_stages {FOREVER} && touch went-on"
    wrapped = wrap(*GRACE, "--", "sh", "-c", chain)

    assert wrapped.run_into_budget(from_step=3) == 143
    state = torch.load(FOLDER / "state.pt")
    first, second = state["models"][0].values()
    assert first.tolist() == second.tolist() == [-state["schedulers"][0]["last_epoch"]] * 4
    assert len(state["optimizers"]) == 3
    assert load_run("run").status == "budget_exhausted" and not Path("went-on").exists()
    assert f"torch.load('{FOLDER.absolute()}/state.pt', weights_only=False)" in wrapped.errors
    assert "nothing" not in wrapped.errors


def test_the_copies_of_ddp_are_saved_once(wrap):
    wrapped = wrap(*GRACE, "--", *torchrun("--nproc-per-node=2"), SCRIPT, "ddp", FOREVER)

    wrapped.run_into_budget(from_step=3)

    assert [path.name for path in FOLDER.glob("*state*")] == ["state.pt"]
    state = torch.load(FOLDER / "state.pt")
    assert list(state["models"][0]) == ["first", "second"]
    assert_holds_whole_steps(state)


def test_the_shards_of_two_nodes_are_saved_at_one_step(wrap):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    nodes = [
        wrap(
            *GRACE,
            *("--node-name", f"node{rank}", "--", PYTHON, SCRIPT, "sharded", FOREVER),
            env={**group, "RANK": str(rank)},
        )
        for rank in range(2)
    ]

    assert nodes[1].run_into_budget(from_step=3) == nodes[0].wait() == 143
    for rank in range(2):
        state = torch.load(FOLDER / f"state-rank{rank}.pt", weights_only=False)
        state["models"][0] = {key: part.to_local() for key, part in state["models"][0].items()}
        assert_holds_whole_steps(state)


def test_a_command_that_cannot_be_saved_is_told_early_and_at_its_end(wrap):
    wrapped = wrap(*GRACE, "--total-steps", 10, "--", "sleep", 1000)
    wrapped.wait_for(lambda: "a stop would save nothing" in wrapped.errors)

    assert wrapped.run_into_budget() == 143
    assert wrapped.errors.endswith("greentrain: stopped, nothing saved\n")


def test_a_transformers_trainer_gets_the_callback_under_torchrun(wrap):
    need_package("transformers")
    wrapped = wrap(*GRACE, "--", *torchrun("--nproc-per-node=2"), SCRIPT, "transformers", 10**6)

    assert wrapped.run_into_budget(from_step=3) == 0, wrapped.errors
    report = load_run("run")
    checkpoint = Path(f"out/checkpoint-{report.steps}")
    assert json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] > 0
    assert (report.status, report.attempts, report.total_steps) == ("budget_exhausted", 1, 10**6)
    assert report.tokens == report.throughput.processed_tokens == 2 * 64 * report.steps
    assert f"Saved {checkpoint};" in wrapped.errors and wrapped.errors.count("  energy  ") == 1


def test_a_lightning_trainer_gets_the_callback_unless_it_has_it(wrap):
    need_package("lightning")
    wrapped = wrap(*GRACE, "--", PYTHON, SCRIPT, "lightning", 10**6, env={"OWN_CALLBACK": "1"})

    assert wrapped.run_into_budget(from_step=5) == 0, wrapped.errors
    report = load_run("run")
    (path,) = Path().glob("**/last-step*.ckpt")
    assert torch.load(path)["global_step"] == report.steps
    assert report.status == "budget_exhausted"
    assert report.throughput.processed_tokens == 64 * (3 + report.steps)


def test_a_trainer_in_an_environment_without_greentrain_is_saved_as_a_plain_loop(wrap):
    need_package("lightning")
    without = (
        "import runpy, sys; sys.modules['greentrain'] = None; del sys.argv[0]\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    wrapped = wrap(*GRACE, "--", PYTHON, "-c", without, SCRIPT, "lightning", 10**6)

    assert wrapped.run_into_budget(from_step=3) == 143
    assert "install greentrain in that environment" in wrapped.errors
    assert_holds_whole_steps(torch.load(FOLDER / "state.pt"))


def test_what_follows_the_monitors_is_counted_once(wrap):
    Path("train.py").write_text(MONITOR)
    train = f"{PYTHON} train.py 2 5 1kWh"
    wait = "until [ -e {} ]; do sleep 0.05; done".format
    chain = f"{wait('start')}; {train} && touch trained && {wait('go')}; exit 5"
    wrapped = wrap("--", "sh", "-c", chain, budget=None)
    wrapped.spend()
    began = time.time()
    Path("start").touch()
    wrapped.wait_for(lambda: Path("trained").exists() and snapshots("run")[0].header.wrapper)
    before = job().totals.energy.gpu_joules

    wrapped.wait_for(lambda: job().totals.energy.gpu_joules > before + 300)
    least = 600 * (time.time() - began - 0.3)
    Path("go").touch()

    assert wrapped.wait() == 5
    report = load_run("run")
    assert report.status == "interrupted"  # by the command's exit code
    assert (report.attempts, report.steps, report.tokens) == (1, 10, 100)
    assert (report.throughput.processed_steps, report.attempt_list[0].first_step) == (10, 0)
    joules, tick = report.energy.gpu_joules, 600 * TICK_SECONDS
    assert before + 300 < joules == pytest.approx(report.budgets[0].spent)
    assert least < joules < min(wrapped.true_joules, 600 * report.duration_seconds) + tick
    assert wrapped.errors.count("  energy  ") == 1
    lines = wrapped.errors.splitlines()
    assert len(set(lines)) == len(lines)
    wait_until(Path("run/report.html").exists, "the page")


def test_what_follows_a_budget_stop_ends_with_the_budget(wrap):
    Path("train.py").write_text(MONITOR)
    chain = f"{PYTHON} train.py 1 {10**6} 900J && touch copied && sleep 1000"
    wrapped = wrap("--", "sh", "-c", chain, budget=None)

    wrapped.spend(from_step=3)

    assert wrapped.wait() == 143
    report = load_run("run")
    assert Path("copied").exists() and "nothing saved" not in wrapped.errors
    assert report.status == "budget_exhausted"
    assert [action.kind for action in report.actions].count("stop") == 1


def test_two_nodes_take_the_run_back_together(wrap):
    Path("train.py").write_text(MONITOR)
    chain = f"{PYTHON} train.py 1 5 1kWh && touch trained && until [ -e go ]; do sleep 0.05; done"
    nodes = [
        wrap("--task", f"{task}/2", "--node-name", f"node{task}", "--", "sh", "-c", command)
        for task, command in enumerate([chain, "until [ -e go ]; do sleep 0.05; done"])
    ]

    def both_measure():
        states = [(item.header.wrapper, item.status) for item in snapshots("run")]
        return Path("trained").exists() and states == [(True, "running")] * 2

    nodes[0].wait_for(both_measure)
    Path("go").touch()

    assert [node.wait() for node in nodes] == [0, 0]
    report = load_run("run")
    assert (report.status, report.steps, report.gpus) == ("completed", 5, 4)


def test_a_script_ends_before_a_trainer_that_follows_a_stop(wrap):
    need_package("transformers")
    wrapped = wrap(*GRACE, "--", PYTHON, SCRIPT, "stages", 10**6)

    assert wrapped.run_into_budget(from_step=8) == 143, wrapped.errors
    report = load_run("run")
    assert report.steps == 2 + 3 + int(Path("final").read_text()) >= 8
    assert report.status == "budget_exhausted" and f"after {report.steps} steps" in wrapped.errors
    assert "nothing saved" not in wrapped.errors and "Without total_steps" not in wrapped.errors


def test_a_monitor_covers_the_whole_command_and_the_other_workers_stop_with_it(wrap):
    # It holds on to the run after its stop, as a slow checkpoint would.
    saving = "        while not os.path.exists('go'): time.sleep(0.02)\n"
    script = MONITOR.replace("import sys", "import os, sys").replace("if not", "if")
    script = script.replace("should_stop:\n    ", "should_stop: break\n")
    Path("train.py").write_text(script + saving)
    first = f"CUDA_VISIBLE_DEVICES=0 {PYTHON} train.py 1 {10**6} 600J"
    second = f"CUDA_VISIBLE_DEVICES=1 {PYTHON} {SCRIPT} beside {FOREVER}; touch ended"
    wrapped = wrap("--", "sh", "-c", f"{first} & {second}; wait")
    wrapped.wait_for(lambda: Path("stepped").exists() and not snapshots("run")[0].header.wrapper)

    wrapped.spend(from_step=3)
    wrapped.wait_for(Path("ended").exists)

    assert (job().devices, job().covered_ranks) == (2, 1)
    assert torch.load(FOLDER / "state.pt")["steps"] > 0
    Path("go").touch()
    wrapped.wait()
    assert load_run("run").status == "budget_exhausted"


def test_another_job_is_refused_the_folder_between_two_turns(monkeypatch):
    monkeypatch.setattr(attempt, "_PREVIOUS_JOB_SECONDS", 0.3)
    with Monitor(run_dir="run"):
        pass
    turns = wrapper_turns.Turns(Path("run").absolute(), snapshots("run")[0].header, is_first=True)
    turns.let_go()

    with pytest.raises(StartError, match="in use"):
        Monitor(run_dir="run").start()

    turns.close()
    Monitor(run_dir="run").start().stop()


def test_a_resume_says_nothing_of_a_total_before_it_has_stepped(wrap):
    with Monitor(run_dir="run", budget="1 kWh", total_steps=1000) as monitor:
        for _ in range(100):
            time.sleep(0.02)
            monitor.step()

    wrapped = wrap("--", "sleep", 1.5, budget="1 kWh")

    assert wrapped.wait() == 0 and "Without total_steps" not in wrapped.errors


def test_the_grace_holds_for_a_monitor_in_the_command(wrap):
    Path("train.py").write_text(MONITOR)
    command = (PYTHON, "train.py", 1, 10**6, "30 kJ")
    wrapped = wrap("--grace", "45s", "--", *command, budget="30 kJ")  # 27 kJ at 600 W

    wrapped.spend(from_step=3)

    assert wrapped.wait() == 0
    report = load_run("run")
    assert report.status == "budget_exhausted" and report.budgets[0].spent < 20e3
    assert wrapped.true_joules <= 30e3
