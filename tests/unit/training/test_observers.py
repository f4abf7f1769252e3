import random
import sys
import threading
from contextlib import ExitStack, closing, nullcontext
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, dataloader

from greentrain.launch.injected.observing import CommandObservers
from greentrain.launch.injected.shared import SharedFile, Worker, borrowed
from greentrain.training.counters import Counters
from greentrain.training.loop_observers import LoopObservers
from greentrain.training.observers import data_waits
from greentrain.training.observers.compute_type import ComputeType
from greentrain.training.observers.data_waits import DataWaits
from greentrain.training.observers.events import event_recorder
from tests.standins import cuda


class Machine:
    """A CPU and a GPU's queue, on a virtual clock. It knows how long the GPU really waited."""

    def __init__(self):
        self.now = self.free_at = self.starved = 0.0
        self.events, self.phase = 0, ""

    def record(self):
        self.events += 1
        return Event(self, max(self.now, self.free_at))

    def launch(self, seconds, ahead):
        """The CPU goes on once the GPU is at most `ahead` seconds behind."""
        self.free_at = max(self.now, self.free_at) + seconds
        self.now = max(self.now, self.free_at - ahead)

    def load(self, seconds):
        self.starved += max(0.0, self.now + seconds - max(self.now, self.free_at))
        self.now += seconds
        return 0


class Event:
    def __init__(self, machine, time):
        self.machine, self.time = machine, time

    def query(self):
        return self.machine.now >= self.time

    def elapsed_time(self, other):
        return 1000 * (other.time - self.time)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(data_waits, "monotonic", lambda: machine.now)
    machine.waits = DataWaits(lambda: machine.phase, lambda: machine.record)
    originals = DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__
    machine.waits.start()
    yield machine
    machine.waits.close()
    assert originals == (DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__)


def loader(machine, seconds):
    return DataLoader(list(seconds), batch_size=None, collate_fn=machine.load)


JITTER = random.Random(0)
LOADS = {  # a step's seconds, how far the CPU may run ahead, and each batch's seconds
    "hidden by the queue": (0.1, 0.2, [JITTER.uniform(0.02, 0.09) for _ in range(1500)]),
    "bursts hidden by a deep queue": (0.1, 2.0, [0.0001] * 30 + [0.0001, 0.0, 0.0, 0.3] * 400),
    "many workers hidden by a queue": (0.004, 0.02, ([0.0001] * 31 + [0.013]) * 200),
    "partly hidden": (0.1, 0.2, [0.15] * 500),
    "a loop that synchronises": (0.1, 0.0, [0.03] * 500),
    "too few workers": (0.1, 0.1, [0.0001, 0.0001, 0.0001, 0.6] * 200),
    "two workers and a queue": (0.2, 0.4, [0.0001, 0.7] * 200),
    "eight workers and quick steps": (0.005, 0.1, ([0.0001] * 7 + [0.07]) * 1000),
    "a rare long wait": (0.1, 0.1, ([0.0001] * 299 + [5.0]) * 5),
    "very quick steps": (0.003, 0.0, [JITTER.uniform(0.0007, 0.0013) for _ in range(3000)]),
}


@pytest.mark.parametrize("name", LOADS)
def test_only_the_time_that_the_gpu_stands_idle_counts(machine, name):
    step, ahead, seconds = LOADS[name]
    for _ in loader(machine, seconds):
        machine.launch(step, ahead)
    assert machine.waits.seconds[""] == pytest.approx(machine.starved, abs=0.01 * machine.now)
    assert (machine.starved < 0.001 * machine.now) == ("hidden by" in name)
    if "hidden by" in name:  # most steps of a job that is fed in time make no call to the driver
        assert machine.events / 2 < 0.35 * len(seconds)


def test_waits_go_by_phase_and_other_threads_and_inner_loaders_add_nothing(machine):
    def nested(seconds):
        return list(loader(machine, [seconds]))

    list(DataLoader([1.0, 70.0], batch_size=None, collate_fn=nested))
    prefetcher = threading.Thread(target=nested, args=(4.0,))
    prefetcher.start()
    prefetcher.join()
    for machine.phase in ("eval", ""):
        nested(2.0)
    assert (machine.waits.seconds, machine.waits.long_seconds) == ({"": 73, "eval": 2}, 70)


def test_a_failing_gpu_does_not_reach_the_loop_but_the_loaders_own_error_does(machine):
    machine.record = lambda: 1 / 0
    assert list(loader(machine, [1.0])) == [0]
    with pytest.raises(TypeError):
        list(loader(machine, ["no number"]))


def test_a_loader_with_attributes_of_its_own_is_not_asked_for_any(machine):
    class Forwarding(DataLoader):
        def __getattr__(self, name):
            raise KeyError(name)

    assert list(Forwarding([1.0], batch_size=None, collate_fn=machine.load)) == [0]


def test_the_hooks_last_until_the_last_observer_of_any_copy_closes(machine):
    """Under `greentrain run` a process has two copies of the module."""
    for kind in (DataWaits, borrowed("training/observers/data_waits")["DataWaits"]):
        kind(lambda: "", lambda: None).close()
    inner = DataWaits(lambda: "", lambda: None)
    inner.start()
    list(loader(machine, [1.0]))
    inner.close()
    list(loader(machine, [2.0, 0.0]))
    assert (inner.seconds, machine.waits.seconds) == ({"": 1}, {"": 2})


def test_one_copy_goes_on_counting_when_the_other_closes(machine):
    other = borrowed("training/observers/data_waits")["DataWaits"](lambda: "", lambda: None)
    machine.waits.close()
    other.start()
    machine.waits.start()
    other.close()
    list(loader(machine, [2.0, 0.0]))
    assert machine.waits.seconds == {"": 2}
    machine.waits.close()
    other.start()  # its hooks lay under ours, and can only go now
    other.close()


def test_the_loaders_are_looked_at_again_only_after_an_import(machine, monkeypatch):
    class Stateful:
        def __iter__(self):
            return iter([machine.load(3.0)])

    module = SimpleNamespace(StatefulDataLoader=Stateful)
    monkeypatch.setitem(sys.modules, "torchdata.stateful_dataloader", module)
    machine.waits.start()
    list(Stateful())
    list(loader(machine, [0.0]))  # a later wait reads the events
    assert machine.waits.seconds == {"": 3}
    machine.waits.start()  # a first DataLoader may have imported something
    with monkeypatch.context() as patch:
        patch.setattr(data_waits, "_hook_loaders", pytest.fail)
        machine.waits.start()


def under_a_monitor(enter):
    counters = Counters()
    counters.queue.follow(event_recorder(), 1)
    observers = LoopObservers(counters)
    enter(closing(observers))

    def step():
        counters.steps += 1
        counters.queue.note(counters.steps, counters.steps)
        return observers.read().data_seconds.get("", 0.0)

    return step


def under_the_wrapper(enter):
    file, worker = SharedFile(), Worker()
    observers = CommandObservers(file, worker)

    def step():
        observers.begin_step()
        return file.findings[0].data_seconds

    def close():
        worker.has_monitor = True
        step()

    enter(ExitStack()).callback(close)
    return step


@pytest.mark.parametrize("observe", [under_a_monitor, under_the_wrapper])
@pytest.mark.parametrize(("fetch", "idle"), [(0.08, 0.0), (0.13, 0.03)])
@pytest.mark.parametrize("on_side_stream", ["fetch", "step", "warm-up"])
def test_waits_are_those_of_the_stream_that_trains(
    monkeypatch, enter, observe, fetch, idle, on_side_stream
):
    clock = Machine()
    for names in (vars(cuda), vars(data_waits), borrowed("training/observers/data_waits")):
        monkeypatch.setitem(names, "monotonic", lambda: clock.now)
    gpu = cuda.QueuedGpu(None, 0, depth=100, idle_watts=None)
    for name, value in cuda.cuda_names(gpu).items():
        monkeypatch.setattr(torch.cuda, name, value)
    step, side = observe(enter), torch.cuda.Stream()
    batches = iter(loader(clock, [fetch] * 51))

    def stream_of(*parts):
        return torch.cuda.stream(side) if on_side_stream in parts else nullcontext()

    with stream_of("step", "warm-up"):
        step()
    for _ in range(51):
        with stream_of("step"):
            gpu.launch(0.1, None)
            seconds = step()
        with stream_of("fetch"):
            next(batches)
    # One wait counts in full before the depth of the queue is known.
    assert seconds == pytest.approx(50 * idle, abs=1.01 * fetch)


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("is_borrowed", [False, True])
def test_compiled_code_may_fetch_its_own_batches(is_borrowed):
    torch.compiler.reset()
    kind = borrowed("training/observers/data_waits")["DataWaits"] if is_borrowed else DataWaits
    assert import_module(kind.__module__)  # as torch.compile does with whatever it traces
    waits, batches, graphs = kind(lambda: "", lambda: None), iter(DataLoader(torch.ones(3))), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def step():
        return next(batches) + 1

    waits.start()
    try:
        assert [step().item() for _ in range(3)] == [2, 2, 2]
    finally:
        waits.close()
    assert len(graphs) == 1 and waits.seconds[""] > 0


def precision_seen(step):
    seen, original = ComputeType(), torch.autograd._engine_run_backward
    seen.start()
    step()
    assert torch.autograd._engine_run_backward is original
    return seen.precision


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled"])
def test_the_precision_is_that_of_the_computation_not_of_the_weights(dtype, way):
    model, calls = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), []

    def loss_of(inputs):
        return model(inputs).float().sum()

    def counted(inputs):
        calls.append(way)
        return loss_of(inputs)

    forward = {
        "eager": loss_of,
        "checkpointed": lambda inputs: checkpoint(counted, inputs, use_reentrant=False),
        "compiled": torch.compile(loss_of, backend="aot_eager"),
    }[way]

    def step():
        with torch.autocast("cpu", dtype) if dtype else nullcontext():
            loss = forward(torch.ones(2, 4))
        loss.backward()

    names = {None: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
    assert precision_seen(step) == names[dtype]
    assert len(calls) == 2 * (way == "checkpointed")


def test_tf32_is_told_from_fp32_and_a_graph_without_products_says_nothing():
    weights = torch.ones(2, 2, requires_grad=True)
    assert precision_seen(lambda: weights.sum().backward()) is None
    torch.set_float32_matmul_precision("high")
    try:
        assert precision_seen(lambda: (weights @ weights).sum().backward()) == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_compiled_step_that_calls_backward_is_not_compiled_again():
    model, graphs = torch.nn.Linear(4, 1), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def step(inputs):
        model(inputs).sum().backward()

    assert precision_seen(lambda: step(torch.ones(2, 4))) == "fp32"
    step(torch.ones(2, 4))
    assert len(graphs) == 1
