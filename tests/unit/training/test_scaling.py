"""The scale reaches each optimizer's step once, and nothing else."""

from contextlib import nullcontext

import pytest
import torch
from torch.optim import SGD, lr_scheduler

from greentrain.control.types import Cooldown
from greentrain.launch.injected.annealing import CommandAnnealer
from greentrain.launch.injected.shared import Worker
from greentrain.launch.step_file import StepFile
from greentrain.training.annealing.scaling import RateScaler


@pytest.fixture
def halved():
    scaler = RateScaler(lambda: 0.5, nullcontext)
    scaler.install()
    yield scaler
    scaler.remove()


def weight():
    """A step of SGD lowers it by the rate."""
    parameter = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    parameter.grad = torch.ones_like(parameter)
    return parameter


def by_hand(optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= 0.9


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda it: lr_scheduler.CosineAnnealingLR(it, 9).step,
        lambda it: lr_scheduler.LambdaLR(it, lambda step: 1 / (1 + step)).step,
        lambda it: lr_scheduler.OneCycleLR(it, 1.0, total_steps=9).step,
        lambda it: lambda: by_hand(it),
    ],
    ids=["chained", "lambda", "cycle", "by hand"],
)
def test_a_schedule_never_sees_the_scale(halved, schedule, kind):
    def train():
        weights = weight(), weight()
        groups = [{"params": [w], "lr": kind(0.25 + n)} for n, w in enumerate(weights)]
        optimizer = SGD(groups)
        advance = schedule(optimizer)
        for _ in range(5):
            optimizer.step()
            advance()
        return [w.item() for w in weights], optimizer.state_dict()["param_groups"]

    moved, saved = train()
    halved.remove()
    plain_moved, plain_saved = train()
    assert saved == plain_saved and moved == [0.5 * one for one in plain_moved]


class Subclass(SGD):
    def step(self):
        return super().step()


class Container(torch.optim.Optimizer):
    """Its own groups are not those that count."""

    def __init__(self, parameters, lr):
        self.inner = SGD(parameters, lr)
        super().__init__(parameters, {})

    def step(self):
        self.inner.step()


class Proxy:
    def __init__(self, parameters, lr):
        inner = SGD(parameters, lr)
        self.param_groups, self.step = inner.param_groups, inner.step


@pytest.mark.parametrize("kind", [SGD, Subclass, Container, Proxy])
@pytest.mark.parametrize("named", [False, True])
def test_a_wrapped_optimizer_is_scaled_once_and_another_only_if_none_is_named(halved, kind, named):
    ours, other = weight(), weight()
    optimizers = kind([ours], 1.0), SGD([other], 1.0)
    halved.only += optimizers[:1] * named
    for optimizer in optimizers * 2:
        optimizer.step()
    assert (ours.item(), other.item()) == (-1, -2 if named else -1)


def test_a_rate_that_the_closure_sets_is_scaled_and_one_that_raises_leaves_none_scaled(halved):
    optimizer = SGD([ours := weight()], 1.0)
    optimizer.step(lambda: by_hand(optimizer))
    assert (ours.item(), optimizer.param_groups[0]["lr"]) == (-0.45, 0.9)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure=lambda: 1 / 0)
    optimizer.step()
    assert (ours.item(), optimizer.param_groups[0]["lr"]) == (-0.9, 0.9)


def test_a_step_that_raised_and_is_tried_again_is_scaled_once(halved):
    optimizer = SGD([ours := weight()], 1.0)
    failing = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    failing.remove()
    optimizer.step()
    halved.put_back()
    assert (ours.item(), optimizer.param_groups[0]["lr"]) == (-0.5, 1.0)


def test_a_commands_worker_follows_the_line_in_its_own_steps(tmp_path):
    cooldown = Cooldown(((104, 1.0), (107, 0.6), (110, 0.01)), (104,), save_step=102)
    file, worker = StepFile.create(15), Worker()
    file.set_cooldown(cooldown, 100, tmp_path)
    annealer, optimizer = CommandAnnealer(file, worker), SGD([weight()], 1.0)
    for worker.begun in range(1, 13):
        assert annealer.begin_step() == (worker.begun == 3)
        with annealer.scaler.shown([optimizer]):
            assert optimizer.param_groups[0]["lr"] == cooldown.scale_at(100 + worker.begun)
    file.close()


def test_a_commands_ranks_take_each_step_with_one_rate_whenever_the_line_changes(tmp_path):
    file, optimizer = StepFile.create(15), SGD([weight()], 1.0)
    ranks = file.slots[:2]
    for slot, rank in enumerate(ranks):
        rank.slot, rank.pid, rank.in_group = slot, 1, True
    file.is_alive = lambda place: True
    annealers = [CommandAnnealer(file, rank) for rank in ranks]

    def begin(index):
        ranks[index].begun += 1
        saves = annealers[index].begin_step()
        with annealers[index].scaler.shown([optimizer]):
            return optimizer.param_groups[0]["lr"], saves

    taken = []
    for step in range(1, 9):
        first = begin(0)
        for end in (20 + step, 40 + step):  # late orders, for a step that rank 0 has begun
            file.set_cooldown(Cooldown(((2, 1.0), (end, 0.0)), save_step=1), 0, tmp_path)
        assert begin(1) == first
        taken.append(first)
    assert taken[:3] == [(1, False), (1, True), (pytest.approx(18 / 19), False)]

    file.count_before, ranks[0].begun, ranks[1].begun = 8, 0, 0  # the command's next program
    file.set_cooldown(Cooldown(((8, 1.0), (10, 0.0))), 0, tmp_path)
    assert begin(0) == begin(1) == (0.5, False)
    file.close()
