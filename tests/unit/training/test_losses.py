"""Whatever is given as a loss, reading it costs the job nothing."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from greentrain import Monitor, load_run
from greentrain.integrations.monitor import TrainerMonitor
from greentrain.training.gpu.deferred import Deferred
from greentrain.training.losses import mean_loss

SETTINGS = {"sensors": "simulated:a100@1ms", "run_dir": "run", "quiet": True}


class Saved:
    """Lives as long as the autograd graph that it was put in."""


def test_an_odd_loss_raises_nothing_and_no_graph_is_kept():
    weight = torch.ones(2, requires_grad=True)
    shapes = (lambda t: {"loss": t}, lambda t: (t, 1), lambda t: [t], lambda t: t.to("meta"))
    with TrainerMonitor(**SETTINGS) as monitor:
        for shape in (*shapes, str, lambda t: 10**400, lambda t: t):
            loss = weight * 2
            loss.grad_fn.metadata["kept"] = Saved()
            graph = weakref.ref(loss.grad_fn.metadata["kept"])
            for give in (monitor.add_loss, monitor.add_loss, monitor.evaluated):
                give(shape(loss))
            del loss
            assert graph() is None
            monitor.end_step()
    report = load_run("run")
    assert [(point.step, point.loss) for point in report.training_loss.points] == [(7, 2)]
    assert len(report.warnings) == 1


def test_a_dtensor_gives_this_ranks_part_without_a_collective():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        mesh = init_device_mesh("cpu", (4,))
        placements = (Replicate(), Shard(0), Partial("avg"), Partial("max"), Partial("sum"))
        losses = [DTensor.from_local(torch.tensor([1.0, 2.0]), mesh, [p]) for p in placements]
        with CommDebugMode() as collectives:
            means = list(map(mean_loss, losses))
    finally:
        torch.distributed.destroy_process_group()
    assert collectives.get_total_counts() == 0
    assert {type(mean) for mean in means} == {torch.Tensor}
    assert means == [1.5, 1.5, 1.5, 1.5, 6]


def test_a_compiled_step_compiles_none_of_the_reading():
    operations = []

    def backend(graph, inputs):
        operations.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    with TrainerMonitor(**SETTINGS) as monitor:

        @torch.compile(backend=backend)
        def train(batch):
            monitor.add_loss(loss := batch.sum())
            Monitor.step(monitor, loss=loss)

        for step in range(1, 6):
            train(torch.full((2,), step / 2))
    assert operations == ["sum"]
    assert [point.loss for point in load_run("run").training_loss.points] == [1, 2, 3, 4, 5]


def test_a_gpu_without_streams_and_a_capture(monkeypatch):
    event = SimpleNamespace(record=lambda: None, query=lambda: True)
    backend = SimpleNamespace(Event=lambda: event, is_current_stream_capturing=lambda: True)
    backend.current_device = int
    loss = SimpleNamespace(device=SimpleNamespace(type="fake", index=0), to=lambda *_, **__: 1.5)
    monkeypatch.setattr(torch, "fake", backend, raising=False)
    assert Deferred(loss).result() == 1.5
    loss.detach = pytest.fail
    with TrainerMonitor(**SETTINGS) as monitor:
        monitor.add_loss(loss)
