"""What the checks of every framework use."""

import importlib
import os
import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from greentrain import Monitor, load_run
from greentrain.control.types import Cooldown
from greentrain.core.gpus import SPEEDUPS
from greentrain.ledger.attempts import read_history
from greentrain.training.progress import Progress
from tests.tools import ROOT, wait_until

MEASURE = {"sensors": "simulated:a100@5ms", "quiet": True}
# These have far more work than the budget pays for, so they end alike on any machine.
ENDLESS = 10**6
STOP = {"sensors": "simulated:a100@100ms", "scope": "gpu", "power_caps": "off", "quiet": True}
SWITCH = {
    **STOP,
    "sensors": "simulated:a100@40ms",
    "budget": "1 kWh",
    "total_steps": ENDLESS,
    "precisions": "fp32,bf16",
}
REFUSE = {**MEASURE, "budget": "1 kWh", "precisions": "fp32,bf16"}
# No goal, and steps so long that a busy host does not hide what the simulated GPU saves.
FP8 = {**STOP, "sensors": "simulated:h100@200ms", "precisions": "bf16,fp8", "total_steps": 400}
_WAITS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__", "__index__"}


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def small_budget():
    """About ten steps, or ten seconds of idling on a machine too busy to take them."""
    return {**STOP, "budget": f"{600 * ranks()} J"}


def tokens(rows, length=8, seed=0):
    return torch.randint(128, (rows, length), generator=torch.Generator().manual_seed(seed))


def agreed(value):
    """The value, which must be the same on every rank."""
    if dist.is_initialized():
        values = [None] * ranks()
        dist.all_gather_object(values, value)
        assert values == [value] * ranks(), values
    return value


def report_of(monitor_or_folder, failures=0):
    """The finished run's report, in which nothing of ours may have failed quietly."""
    if dist.is_initialized():
        dist.barrier()
    folder = getattr(monitor_or_folder, "run_dir", monitor_or_folder)
    wait_until(lambda: load_run(folder).status != "running", "the ledger to be closed")
    report = load_run(folder)
    agreed("read")  # before any rank goes on to change the folder
    failed = [text for text in report.warnings if "failed, and training goes on" in text]
    assert len(failed) == failures, failed
    return report


def losses(curve):
    return pytest.approx([point.loss for point in curve.points], rel=1e-4)


def mean_over_ranks(values):
    total = torch.tensor([float(value) for value in values])
    if dist.is_initialized():
        dist.all_reduce(total)
    return (total / ranks()).tolist()


def phases(report):
    return {phase.name for phase in report.phases} & {"eval", "checkpoint"}


def refusal(report, precision="bf16"):
    """What the user was warned of about a precision."""
    return " ".join(text for text in report.warnings if precision in text)


def fp8_speed(factor):
    """Of this rank's simulated GPU, against bf16."""
    return mock.patch.dict(SPEEDUPS, bf16=1.0, fp8=factor)


def check_undone(report, in_fp8, reason):
    """`in_fp8` says of each step whether the layers computed in FP8."""
    down, up = (action for action in report.actions if action.kind == "precision")
    assert (down.value, up.value) == ("fp8", "bf16")
    assert in_fp8 == [down.step <= step < up.step for step in range(len(in_fp8))]
    assert reason in up.reason and reason in refusal(report, "fp8"), up.reason


def check_nothing_is_refused():
    """For a plain model, whatever has been imported or has run in this process."""
    model = torch.nn.Linear(2, 2)
    with Monitor(**REFUSE) as monitor:
        monitor.wrap(model)
        for _ in range(3):
            monitor.step(loss=model(torch.ones(2)).mean())
    assert not refusal(report_of(monitor))


def expected_phases(callback):
    """A list that fills with the interval and the cost of each phase announced, both in steps."""
    announced, announce = [], callback.monitor.expect_phase

    def expect_phase(name, every_steps, *, steps):
        announced.append((name, every_steps, round(steps, 2)))
        announce(name, every_steps, steps=steps)

    callback.monitor.expect_phase = expect_phase
    return announced


def told_to_stop_at(step, callback):
    """As a budget would, if it could be aimed at one step."""
    monitor, end_step = callback.monitor, callback.monitor.end_step

    def end_and_tell(**options):
        end_step(**options)
        monitor.should_stop = monitor.steps >= step

    monitor.end_step = end_and_tell
    return callback


class Stream(torch.utils.data.IterableDataset):
    """Data of unknown length."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class TypeLog(list):
    """The types that a layer has computed in."""

    def __init__(self, layer):
        layer.register_forward_hook(lambda layer, inputs, output: self.append(output.dtype))

    def enough(self):
        return self.count(torch.bfloat16) >= 2

    def check(self, monitor):
        first = agreed(self.index(torch.bfloat16))
        assert first > 0
        assert set(self[:first]) == {torch.float32}
        assert "precision" in {action.kind for action in report_of(monitor).actions}


class _NoWaiting(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("greentrain.integrations") and function.__name__ in _WAITS:
            self.calls.append((caller, function.__name__))
        return function(*args, **(kwargs or {}))


@contextmanager
def no_waiting():
    """Fails if an integration reads a tensor, which on a GPU would wait for it."""
    with _NoWaiting() as mode:
        yield
    assert not mode.calls, mode.calls


def run_example(name, *flags):
    """Stop it at a budget, and resume it under a larger one. Only its checkpoint names the run."""

    def run(*more):
        argv = [name, "--scope", "gpu", "--quiet", *flags, *more]
        with mock.patch.object(sys, "argv", argv):
            importlib.import_module(name).main()
        return report_of(Path("first"))

    budget = small_budget()
    first = run(
        "--run-dir",
        "first",
        "--region",
        "FR",
        "--budget",
        budget["budget"],
        "--sensors",
        budget["sensors"],
    )
    assert first.status == "budget_exhausted"
    assert "checkpoint" in phases(first)
    steps = first.steps + 2
    second = run("--steps", str(steps), "--budget", "1kWh", "--sensors", MEASURE["sensors"])
    assert (second.status, second.steps, second.total_steps) == ("completed", steps, steps)
    assert (second.attempts, second.carried, second.region) == (2, None, "FR")
    assert (second.throughput.processed_steps, second.repeated) == (steps, None)
    assert second.shares[0].facility_joules == pytest.approx(first.energy.facility_joules)
    assert not list(Path().glob("greentrain-runs/*"))
    return first, second


def read_sample(heading):
    page = (ROOT / "docs/guides/trainers.md").read_text()
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]


def page_sample(name, budget):
    """The Python of a framework's own page, under another budget."""
    page = (ROOT / f"docs/guides/frameworks/{name}.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    return re.sub(r'budget="[^"]+"', f'budget="{budget}"', code)


def stepped_rates():
    """A list that fills with the rate of each step of any optimizer, and its hook."""
    rates = []

    def note(optimizer, *_):  # before annealing's later hook puts the rate back
        if rate := optimizer.param_groups[0].get("lr"):  # torchtitan's container has none
            rates.append(rate)

    return rates, register_optimizer_step_post_hook(note)


def check_cooled(rates, steps):
    """For a run under `cooling`, whose own schedule is all but constant."""
    scales = [COOLDOWN.scale_at(step + 1) for step in range(steps)]
    assert [rate / rates[0] for rate in rates] == pytest.approx(scales, rel=1e-3)


def stopping_settings():
    """All of `small_budget` but the budget, as variables."""
    return by_variables(**STOP)


def by_variables(**settings):
    variables = {f"GREENTRAIN_{name.upper()}": str(value) for name, value in settings.items()}
    return mock.patch.dict(os.environ, variables)


def check_sample(heading, tokens, **names):
    """The manual's sample under `heading`, for 3 steps in place of its many."""
    with by_variables(run_dir="run", sensors=MEASURE["sensors"]):
        exec(re.sub(r"\b10+_000\b", "3", read_sample(heading)), names)
    report = report_of(Path("run"))
    assert (report.status, report.steps, report.total_steps) == ("completed", 3, 3)
    assert (report.tokens, len(report.budgets)) == (tokens, 1)


def train_step_with(backward):
    def train_step(model, optimizer, batch):
        backward(loss := model(batch).mean())
        optimizer.step()
        return loss

    return train_step


def small_model():
    """With its optimizer, and three batches of 32 tokens."""
    model = torch.nn.Embedding(128, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "loader": [tokens(4)] * 3}


def slowly(collate):
    """Each batch takes far longer than the simulated GPU's queue lasts."""

    def slow(rows):
        time.sleep(0.1)
        return collate(rows)

    return slow


def check_waits_and_bf16_were_seen(monitor):
    report_of(monitor)
    activity = read_history(monitor.run_dir).lead.activity
    assert activity.precision == "bf16" and activity.data_seconds > 0.1


COOLDOWN = Cooldown(knots=((4, 1.0), (8, 0.01)), starts=(4,), save_step=3)
SCALES = [1, 1, 1, 1, 0.7525, 0.505, 0.2575, 0.01]  # of its first eight steps
ANNEAL = {**MEASURE, "budget": "1 kWh", "anneal": True}


def cooling():
    """As a budget would order it, if it could be aimed at these steps."""
    agreed = property(lambda progress: COOLDOWN if progress.anneals else Cooldown())
    return mock.patch.object(Progress, "cooldown", agreed)


class RateLog(list):
    """The rates of its first group with which a torch optimizer has stepped."""

    def __init__(self, optimizer):
        optimizer.register_step_pre_hook(lambda it, *_: self.append(it.param_groups[0]["lr"]))


def check_annealed(make_monitor, optimizer, train_step, calls=1, asked=(3,)):
    """`optimizer` is the innermost, whose rate is constant. It is called `calls` times a step."""
    rates, rate, saves = RateLog(optimizer), optimizer.param_groups[0]["lr"], []
    with cooling(), make_monitor(**ANNEAL) as monitor:
        for _ in SCALES:
            train_step()
            monitor.step()
            saves += [monitor.steps] * monitor.should_save
            assert {group["lr"] for group in optimizer.param_groups} == {rate}
        assert monitor.metrics().get("greentrain/lr_scale", 0.01) == 0.01
    assert rates == pytest.approx([rate * scale for scale in SCALES for _ in range(calls)])
    assert saves == [*asked] and not [w for w in report_of(monitor).warnings if "anneal" in w]
    return monitor
