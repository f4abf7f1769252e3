"""An image job in a pipeline of two nodes, from its steps to every output."""

import os
import re
import shutil
from pathlib import Path

from pytest import approx

from greentrain import Monitor, load_run
from greentrain.core.formatting import format_loss
from greentrain.report.compare.runs import compare_runs
from greentrain.report.render.formats import render
from tests.jobs.exporters.test_top import top
from tests.jobs.harness import scripted
from tests.jobs.harness.jobs import wait_for_agents
from tests.tools import greentrain

SETTINGS = {"sensors": "simulated:a100@5ms", "run_dir": "run"}


def pipeline(rank, last, state=None):
    """Only the second stage has a loss, and both see the same 8 images in each step."""
    import torch

    os.environ["GREENTRAIN_NODE_NAME"] = f"node{rank}"
    scripted.init()
    monitor, saved = Monitor(**SETTINGS, replicas=2), None
    if state:
        monitor.load_state_dict(state)
    with monitor:
        while (step := monitor.steps + 1) <= last:
            torch.distributed.barrier()
            loss = torch.tensor([100.0 - step] * 2, requires_grad=True) if rank else None
            monitor.step(samples=torch.tensor(8) if rank else 8, loss=loss)
            if step % 10 == 0 and rank:
                for part in (-1, 1):
                    monitor.evaluated(101.0 - step + part)
            if step == 20:
                saved = monitor.state_dict()
    return saved


def test_both_outlive_a_resume_that_repeats_steps():
    (state, _), _ = scripted.run_ranks(pipeline, last=30)
    assert state.keys() == {"steps", "tokens", "runs"}
    wait_for_agents("run")
    _, output = scripted.run_ranks(pipeline, last=50, state=state)
    wait_for_agents("run")
    report = load_run("run", target_loss=71)
    work, training, held_out = report.throughput, report.training_loss, report.eval_loss

    assert (report.steps, report.samples, work.processed_samples) == (50, 400, 480)
    assert work.joules_per_sample == approx(report.energy.it_joules / 480)
    assert [(p.step, p.loss) for p in training.points] == [(n, 100 - n) for n in range(1, 51)]
    assert [(p.step, p.loss) for p in held_out.points] == [(n, 101 - n) for n in range(10, 51, 10)]
    assert (training.reached.step, held_out.reached.step) == (29, 30)
    first_attempt = report.shares[0].facility_joules
    assert first_attempt <= held_out.reached.facility_joules <= report.energy.facility_joules
    assert training.last == 52 and "loss    52 in training, 51 held out" in output
    assert compare_runs([Path("run")]).runs[0].samples == 400

    greentrain("export", "openmetrics", "run", "-o", "run.om")
    metrics = Path("run.om").read_text()
    for name, value in (("samples", 400), ("loss", 52), ("eval_loss", 51)):
        assert float(re.findall(rf"^greentrain_run_{name}{{.*}} (\S+)", metrics, re.M)[-1]) == value
    shown = [metrics, top("run")[1], render(report, "table"), Path("run/report.html").read_text()]
    assert not any(re.search(r"run_tokens\b|[Pp]er token|Tokens|tokens/s", text) for text in shown)
    assert "held out 51" in shown[1]
    assert all("Energy per sample" in text and "Held-out loss" in text for text in shown[2:])


def test_a_branch_keeps_the_samples_and_losses_and_bad_values_stop_nothing():
    with Monitor(**SETTINGS, quiet=True) as monitor:
        for step in range(1, 21):
            monitor.step(samples=4, loss="low" if step == 5 else 1 / step)
        state = monitor.state_dict()
        monitor.step(samples=-1)
    report = load_run("run")
    assert (report.samples, len(report.training_loss.points), len(report.warnings)) == (80, 19, 2)
    assert format_loss(monitor.live.loss) == format_loss(report.training_loss.last)

    branch = Monitor(**SETTINGS | {"run_dir": "branch"}, quiet=True)
    branch.load_state_dict(state)
    with branch:
        branch.step(samples=4, loss=0.01)
    report = load_run("branch", target_loss=0.02)
    assert (report.samples, report.attempts) == (84, 2)
    assert report.training_loss.reached is None  # one batch shows nothing
    points = report.training_loss.points
    assert [point.step for point in points] == [*range(1, 5), *range(6, 22)]
    spent = [round(point.facility_joules, 6) for point in points]
    assert spent == sorted(spent)
    carried = report.carried.facility_joules  # the checkpoint's figure, which may lag
    there, here = (load_run(f, target_loss=0.1).training_loss.reached for f in ("run", "branch"))
    assert (here.step, here.facility_joules) == (10, approx(min(there.facility_joules, carried)))

    wait_for_agents("run")
    wait_for_agents("branch")
    Path("moved").mkdir()
    Path("branch").rename("moved/branch")
    Path("run").rename("moved/run")
    assert len(load_run("moved/branch").training_loss.points) == 20
    shutil.rmtree("moved/run")
    assert [point.step for point in load_run("moved/branch").training_loss.points] == [21]
