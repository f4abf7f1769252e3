"""A checkpoint leads back to its run, and every format counts the whole of that run once."""

import csv
import io
import json
import os
import random
import re
import shutil
import sys
import time
from html import unescape
from pathlib import Path

import pytest
import yaml
from pytest import approx

from greentrain import Monitor, SettingError, load_run
from greentrain.core.units import JOULES_PER_KWH, parse_amount
from greentrain.report.compare.runs import compare_runs
from tests.jobs.harness.jobs import snapshots, wait_for_agents
from tests.standins import StandInNode
from tests.tools import greentrain, wait_until
from tests.unit.report.test_formats import report as rendered
from tests.unit.report.test_formats import run as command

SIMULATED = {"sensors": "simulated:a100@10ms", "quiet": True}
WATTS, IDLE_WATTS = 300.0, 0.2


def train(steps, state=None, loads="before", **settings):
    """Returns the monitor, once its agent is gone. `monitor.saved` is its last checkpoint."""
    monitor = Monitor(**{**SIMULATED, **settings})
    if state and loads == "before":
        monitor.load_state_dict(state)
    with monitor:
        if state and loads == "after":
            monitor.load_state_dict(state)
        for _ in range(steps):
            if monitor.should_stop:
                break
            monitor.step(tokens=10)
        monitor.saved = json.loads(json.dumps(monitor.state_dict()))
    wait_for_agents(monitor.run_dir)
    return monitor


def default_runs():
    return sorted(Path("greentrain-runs").absolute().iterdir())


def amount(pattern, text):
    number = r"([\d.,]+(?:e[-+]\d+)? [kmM]?(?:J|Wh|g))"
    found = re.search(
        pattern.replace("#", number), unescape(re.sub(r"<[^>]+>|\\textsub\S*", " ", text))
    )
    assert found, (pattern, text)
    return parse_amount(found[1].replace(",", "")).value


def totals_by_format(run_dir):
    """The facility's joules and the grams that each format states, where it states them."""
    text = {
        name: rendered(run_dir, name)
        for name in (
            "table",
            "html",
            "markdown",
            "latex",
            "sci",
            "eu",
            "json",
            "huggingface",
            "csv",
            "codecarbon",
        )
    }
    whole, card = json.loads(text["json"]), yaml.safe_load(text["huggingface"])["co2_eq_emissions"]
    series, rows = (list(csv.DictReader(io.StringIO(text[n]))) for n in ("csv", "codecarbon"))
    joules = {
        **{n: amount(r"Facility[\s|&]+#", text[n]) for n in ("table", "html", "markdown", "latex")},
        "paragraph": amount(r"or # with data-centre overhead", text["markdown"]),
        "sci": amount(r"E, energy \| #", text["sci"]),
        "eu": amount(r"Energy used for training \| #", text["eu"]),
        "json": whole["energy"]["facility_joules"],
        "card": amount(": #", card["source"]),
        "csv": sum(float(row["facility_joules"]) for row in series),
        "codecarbon": sum(float(row["energy_consumed"]) for row in rows) * JOULES_PER_KWH,
    }
    grams = {
        "paragraph": amount(r"operational emissions of #", text["markdown"]),
        "sci": amount(r"O = E x I \| #", text["sci"]),
        "json": whole["emissions"]["operational_grams"],
        "card": card["emissions"],
        "csv": sum(float(row["operational_grams"]) for row in series),
        "codecarbon": sum(float(row["emissions"]) for row in rows) * 1e3,
    }
    return joules, grams


class Campaign:
    """A job on a stand-in GPU that draws only in its steps, so all of its joules are the job's."""

    PUE, GRAMS_PER_KWH = 1.5, 400

    def __init__(self, gpus, draw):
        self.gpus, self.draw = gpus, draw
        self.state, self.steps, self.run_dir = None, 0, None
        self.known = 0.0  # the joules that the job's last folder can know of
        self.saved = 0.0  # those that its checkpoint knows of
        self.elsewhere = 0.0  # those that only other folders hold

    def work(self, monitor):
        before = self.gpus.true_joules()[0]
        self.gpus.set_load(0, WATTS)
        for _ in range(3):
            time.sleep(self.draw.uniform(0.08, 0.15))
            monitor.step(tokens=10)
        self.gpus.set_load(0, IDLE_WATTS)
        time.sleep(0.25)  # between two readings, a counter is carried on at its last rate
        return self.gpus.true_joules()[0] - before

    def attempt(self, is_last=False, **settings):
        """Only the first names the budget and the place. Most are cut off after a checkpoint."""
        if self.state is None:
            settings |= {"budget": "1 kWh", "intensity": self.GRAMS_PER_KWH, "pue": self.PUE}
        monitor = Monitor(devices="0", host_watts=0, power_caps="off", quiet=True, **settings)
        loads_first = self.draw.random() < 0.5
        if self.state and loads_first:
            monitor.load_state_dict(self.state)
        monitor.start()
        if self.state and not loads_first:
            monitor.load_state_dict(self.state)
        self.saved = self.known = self.known + self.work(monitor)
        self.state, self.steps = monitor.state_dict(), self.steps + 3
        if not is_last and self.draw.random() < 0.7:
            self.known += self.work(monitor)
            monitor.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        monitor.stop()
        wait_for_agents(monitor.run_dir)
        self.run_dir = monitor.run_dir

    def disturb(self, what, aside):
        """Returns the settings of the next attempt."""
        if what == "copied":
            shutil.copytree(self.run_dir, aside)
        elif what == "named":
            return {"run_dir": aside}
        elif what == "followed":
            return {"run_dir": shutil.move(self.run_dir, aside)}
        elif what == "diverged":  # the copy goes on too, and its checkpoint is the one that is used
            shutil.copytree(self.run_dir, aside)
            home = self.run_dir
            self.attempt(run_dir=aside, is_last=True)
            return {"run_dir": home}
        elif what == "moved":
            shutil.move(self.run_dir, aside)
            self.elsewhere += self.known - self.saved
            self.known = self.saved
        elif what == "deleted":
            shutil.rmtree(self.run_dir)
            self.known = self.saved
        return {}


FATES = ["left", "copied", "named", "followed", "diverged", "moved", "deleted"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("LINEAGE_SEEDS", 2))))
def test_however_a_run_is_cut_resumed_moved_or_copied_it_has_one_total(seed, tmp_path, monkeypatch):
    gpus = StandInNode(tmp_path, gpus=1)
    gpus.configure(None, tick=0.0)
    gpus.set_load(0, IDLE_WATTS)
    for name, value in gpus.env.items():
        monkeypatch.setenv(name, value)
    job = Campaign(gpus, random.Random(seed))
    fates = random.Random(seed // 2).sample(FATES, len(FATES))[seed % 2 :: 2]  # two seeds meet all

    job.attempt()
    for number, fate in enumerate(fates, start=1):
        settings = job.disturb(fate, Path(f"archive/{number}").absolute())
        job.attempt(is_last=number == len(fates), **settings)

    run, (joules, grams) = load_run(job.run_dir), totals_by_format(job.run_dir)
    host = run.energy.host_joules or 0.0  # the job's own CPU time, which has no truth to meet
    assert run.energy.gpu_joules == approx(job.known, rel=0.01), fates
    truth = (job.known + host) * job.PUE
    assert joules == approx(dict.fromkeys(joules, truth), rel=0.01)
    assert grams == approx(
        dict.fromkeys(grams, truth / JOULES_PER_KWH * job.GRAMS_PER_KWH), rel=0.01
    )
    assert (run.steps, run.tokens) == (job.steps, 10 * job.steps)
    assert run.budgets[0].spent == approx(truth, rel=0.01)
    assert load_run(job.run_dir, pue=3).energy.facility_joules == approx(2 * truth, rel=0.01)

    everything = compare_runs([Path()])
    shares = {
        s.id: s for line in everything.runs for s in load_run(line.path).shares if not s.carried
    }
    hosts = sum(s.host_joules or 0.0 for s in ({s.id: s for s in run.shares} | shares).values())
    truth = (job.known + job.elsewhere + hosts) * job.PUE
    assert everything.total.facility_joules == approx(truth, rel=0.01), fates
    assert everything.total.steps == job.steps


@pytest.mark.parametrize("loads", ["before", "after"])
def test_a_resume_goes_on_in_its_run_with_its_budget_and_region(loads, caplog):
    first = train(5, budget="1 kWh", scope="gpu", region="FR", total_steps=20)

    second = train(5, first.saved, loads, total_steps=20)

    run = load_run(second.run_dir)
    assert default_runs() == [first.run_dir] == [second.run_dir]
    assert (run.attempts, run.steps, run.tokens, run.carried, run.repeated) == (
        2,
        10,
        100,
        None,
        None,
    )
    assert (run.region, run.scope, str(run.budgets[0].budget)) == ("FR", "gpu", "1 kWh")
    assert [use.place for use in run.emissions.sources] == ["France"]
    assert run.energy.facility_joules == approx(second.live.totals.facility_joules, rel=1e-3)
    assert second.settings.budget == first.settings.budget
    assert caplog.text.count("Keeping the run's") == 1
    assert "budget='1 kWh'" in caplog.text and "region='FR'" in caplog.text


def test_the_time_that_it_takes_to_load_a_checkpoint_goes_with_the_job():
    first = train(1, region="FR")
    with Monitor(**SIMULATED) as monitor, monitor.phase("load"):
        wait_until(lambda: monitor.live.totals.seconds > 1.5, "a slow load")
        before = monitor.live.totals
        monitor.load_state_dict(first.saved)
        assert monitor.live.attempt_energy.gpu_joules >= before.energy.gpu_joules
    wait_for_agents(first.run_dir)

    run = load_run(first.run_dir)
    assert (default_runs(), run.attempts, run.steps) == ([first.run_dir], 2, 1)
    assert run.shares[1].gpu_joules >= before.energy.gpu_joules
    assert (
        run.energy.filled_joules < 0.2 * run.shares[1].facility_joules
    )  # no restart at full power
    assert next(phase.seconds for phase in run.phases if phase.name == "load") > 1
    assert [use.place for use in run.emissions.sources] == ["France"]
    assert run.emissions.operational_grams == approx(monitor.live.totals.facility_grams, rel=0.01)


@pytest.mark.parametrize("folder", ["kept", "gone"])
def test_resubmitting_with_a_spent_budget_spends_no_more(folder, caplog):
    goal = {"budget": "150 J", "scope": "gpu", "total_steps": 10**6, "power_caps": "off"}
    monitor = train(10**6, **goal, sensors="simulated:a100@40ms")
    steps = monitor.steps
    if folder == "gone":
        shutil.rmtree(monitor.run_dir)
        monitor = train(10**6, monitor.saved, "after", **goal)
    spent = load_run(monitor.run_dir).budgets[0].spent

    for settings in (goal, {}):
        monitor = train(10**6, monitor.saved, **settings)
        run = load_run(monitor.run_dir)
        assert (run.status, run.steps, run.budgets[0].spent) == ("budget_exhausted", steps, spent)
    assert "used up its budget of 150 J" in caplog.text and "Raise it to go on" in caplog.text
    assert train(2, monitor.saved, **{**goal, "budget": "1 kWh"}).steps == steps + 2


def test_the_wrapper_starts_no_command_for_a_spent_budget_until_it_is_raised():
    def wrapped(*words):
        return greentrain("run", "--run-dir", "run", "--sensors", "simulated:a100", *words)

    assert wrapped("--budget", "1 J", "--region", "FR", "--", "sleep", 600).returncode == 143
    spent = load_run("run").budgets[0].spent

    refused = wrapped("--", "touch", "started")
    assert (refused.returncode, Path("started").exists()) == (143, False)
    assert "Raise it to go on" in refused.stderr and load_run("run").budgets[0].spent == spent
    assert wrapped("--budget", "1 kWh", "--", "touch", "started").returncode == 0
    assert (Path("started").exists(), load_run("run").region) == (True, "FR")


def test_under_the_wrapper_a_checkpoint_brings_its_spending_and_its_place():
    first = train(5, budget="1 kWh", region="FR", run_dir="first")
    script = f"""
import greentrain
with greentrain.Monitor() as monitor:
    monitor.load_state_dict({first.saved!r})
    monitor.step(tokens=10)
"""
    flags = ("--run-dir", "second", "--sensors", SIMULATED["sensors"])

    result = greentrain("run", *flags, "--", sys.executable, "-c", script)

    assert result.returncode == 0, result.stderr
    run, job = load_run("second"), snapshots("second")[0].job
    assert (run.attempts, run.steps, str(run.budgets[0].budget)) == (2, 6, "1 kWh")
    assert run.carried.facility_joules == approx(load_run("first").energy.facility_joules, rel=1e-3)
    assert [use.place for use in run.emissions.sources] == ["France"]  # the start-up's too
    assert run.emissions.operational_grams == approx(job.totals.facility_grams, rel=0.01)


def test_two_ranks_that_load_after_the_start_go_back_to_the_run_together(start_job):
    first = train(5, budget="1 kWh", region="FR", run_dir="first")
    names = {str(rank): {"GREENTRAIN_NODE_NAME": f"node{rank}"} for rank in range(2)}
    job = start_job(
        ranks=2, steps=10, state=first.saved, rank_env=names, run_dir="unused", **SIMULATED
    )

    job.succeed()

    run = load_run("unused")
    assert (run.steps, run.tokens, run.region, len(run.budgets)) == (10, 1050, "FR", 1)
    assert (run.attempts, len(run.nodes)) == (2, 2)
    assert run.carried.facility_joules == approx(load_run("first").energy.facility_joules, rel=1e-3)
    assert [path.name for path in Path("unused").glob("attempt-*")] == ["attempt-0001"]


def test_jobs_that_branch_off_get_folders_of_their_own_and_count_once(monkeypatch):
    monkeypatch.setattr("greentrain.training.startup.attempt._PREVIOUS_JOB_SECONDS", 0.3)
    with Monitor(**SIMULATED, total_steps=10) as base:
        for _ in range(4):
            base.step()
        middle = base.state_dict()
        while_live = train(1, middle)
        for _ in range(6):
            base.step()
    wait_for_agents(base.run_dir)
    before = load_run(base.run_dir)

    from_the_middle = train(2, middle)
    renamed = train(3, base.state_dict(), name="fine-tune")
    monkeypatch.setattr(
        "greentrain.training.resume.checkpoint_run.is_ours", lambda _: False
    )  # as for a folder of another user
    of_another = train(4, base.state_dict())

    forks = [load_run(one.run_dir) for one in (while_live, from_the_middle, renamed, of_another)]
    assert (len(default_runs()), load_run(base.run_dir)) == (5, before)
    assert [fork.steps for fork in forks] == [5, 6, 13, 14]
    whole = before.energy.facility_joules
    assert forks[0].carried == forks[1].carried and forks[0].carried.facility_joules < whole
    assert [fork.carried.facility_joules for fork in forks[2:]] == approx([whole] * 2, rel=1e-3)
    comparison = compare_runs([Path()])
    own = sum(fork.shares[-1].facility_joules for fork in forks)
    assert sum(line.facility_joules for line in comparison.runs) == approx(whole + own, rel=1e-3)
    assert comparison.total.steps == 10 + 1 + 2 + 3 + 4
    for run_dir in reversed(default_runs()):
        command("report", run_dir, "-o", "emissions.csv")
    assert compare_runs([Path("emissions.csv")]).total.facility_joules == approx(
        whole + own, rel=1e-3
    )


@pytest.mark.parametrize("total", [{"total_steps": 3}, {}], ids=["total", "no total"])
def test_a_trial_from_the_end_of_a_run_does_not_pay_for_the_trial_before(total):
    base = train(3, **total)
    spent = load_run(base.run_dir).energy.facility_joules
    goal = {"budget": f"{spent + 250:.0f} J", "power_caps": "off"}

    first, second = (train(10**6, base.saved, **goal) for _ in range(2))

    run = load_run(second.run_dir)
    assert load_run(first.run_dir).status == "budget_exhausted"
    assert second.run_dir != first.run_dir and second.steps > 3
    assert run.carried.facility_joules == approx(spent, rel=1e-3)


@pytest.mark.parametrize("loads", ["before", "after"])
def test_a_fine_tune_with_less_than_the_finished_run_spent_has_a_budget_of_its_own(loads, caplog):
    base = train(3, total_steps=3, budget="1 kWh", run_dir="base")
    before, origin = load_run("base"), json.loads(base.saved["runs"])
    origin[1]["attempts"][0]["totals"]["facility_joules"] = 0.9 * JOULES_PER_KWH
    state = {**base.saved, "runs": json.dumps(origin)}

    tune = train(2, state, loads, total_steps=7, budget="0.5 kWh")
    assert caplog.text.count("count only its own work") == 1
    again = train(2, tune.saved, loads, total_steps=7)

    run = load_run(again.run_dir)
    assert (default_runs(), load_run("base")) == ([tune.run_dir], before)
    assert (run.steps, run.carried, str(run.budgets[0].budget)) == (7, None, "0.5 kWh")
    assert run.budgets[0].spent == approx(again.live.budgets[0].spent, rel=1e-3)
    assert compare_runs([Path()]).total.steps == 7


def test_the_wrapper_tells_how_not_to_start_a_command_for_a_spent_checkpoint():
    state = train(1, budget="1 kWh", run_dir="first").saved
    origin = json.loads(state["runs"])
    origin[1]["spent_under"] = origin[1]["settings"][0]
    state["runs"] = json.dumps(origin)
    shutil.rmtree("first")
    script = f"""
import greentrain
monitor = greentrain.Monitor()
monitor.load_state_dict({state!r})
with monitor:
    assert monitor.should_stop
"""
    flags = ("--budget", "1 kWh", "--sensors", SIMULATED["sensors"])

    result = greentrain("run", *flags, "--", sys.executable, "-c", script)

    (folder,) = default_runs()
    assert f"Pass --run-dir {folder} to have that checked" in result.stderr
    again = greentrain("run", *flags, "--run-dir", folder, "--", "touch", "started")
    assert (again.returncode, Path("started").exists()) == (143, False)


@pytest.mark.parametrize(
    ("first", "second", "is_cut", "repeated"),
    [(12, 12, False, 12), (11, 12, False, 11), (9, 5, True, 2), (9, 3, True, 0)],
    ids=["finished", "begun again", "from its own older checkpoint", "from its own last one"],
)
def test_a_loop_that_loads_no_state_ends_at_its_total(first, second, is_cut, repeated, caplog):
    settings = {**SIMULATED, "run_dir": "run", "total_steps": 12, "budget": "1 kWh"}
    monitor = Monitor(**settings).start()
    for _ in range(first):
        monitor.step(tokens=10)
    monitor.__exit__(None, KeyboardInterrupt() if is_cut else None, None)

    monitor = train(second, **settings)

    run = load_run("run")
    assert run.verdict.endswith("Completed 12 of 12 steps.")
    assert (monitor.steps, run.tokens, run.throughput.processed_steps) == (12, 120, first + second)
    assert (run.repeated.steps if run.repeated else 0) == repeated
    assert "passed its total_steps" not in caplog.text


def test_a_checkpoint_cannot_name_a_service_or_a_command(caplog):
    state = train(1, region="GB", budget="1 kWh", run_dir="run").saved
    shutil.rmtree("run")
    planted = '"intensity":"watttime:PLANTED","cap_command":"touch planted {watts}","region"'

    monitor = Monitor(**SIMULATED)
    monitor.load_state_dict({**state, "runs": state["runs"].replace('"region"', planted)})
    with monitor:
        assert monitor.settings.region == "GB"
        assert (monitor.settings.intensity, monitor.settings.cap_command) == (None, ())

    with pytest.raises(SettingError, match="impossible"):
        monitor.load_state_dict(
            {**state, "runs": state["runs"].replace('"seconds":', '"seconds":-')}
        )
