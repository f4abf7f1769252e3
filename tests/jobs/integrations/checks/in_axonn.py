"""AxoNN's own layers and pipeline over Open MPI, with its CUDA calls sent to the CPU."""

from functools import partial

import cpu_as_cuda
import lightning
import torch
import train_axonn as example
from axonn import axonn as ax
from axonn.inter_layer import AxoNN_Inter_Layer_Engine
from axonn.intra_layer import Linear, sync_gradients
from axonn.lightning import AxonnStrategy
from lightning.fabric.plugins.environments import LightningEnvironment

from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.integrations.axonn import AxonnMonitor
from greentrain.integrations.fabric import FabricMonitor
from greentrain.training.flops import model_workload
from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.shared import (
    MEASURE,
    REFUSE,
    phases,
    refusal,
    report_of,
    tokens,
)

cpu_as_cuda.install()


def pair_under_fabric_each_rank_brings_its_own_tokens():
    whole = model_workload(TinyTransformer(width=16, layers=1))
    environment = LightningEnvironment()
    strategy = AxonnStrategy(G_intra_c=2, cluster_environment=environment)
    strategy._configure_launcher = lambda: None  # mpirun has started the ranks
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    with fabric.init_module():
        model = TinyTransformer(width=16, layers=1)
    assert isinstance(model.head[1], Linear)
    model.forward = lambda batch, m=model: m.head(m.blocks(m.characters(batch)))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    batch = tokens(4, seed=fabric.global_rank)
    with FabricMonitor(fabric, model, **REFUSE) as monitor:
        for _ in range(3):
            loss = next_character_loss(model(batch), batch)
            fabric.backward(loss, model=model)
            optimizer.step()
            monitor.step(batch=batch, loss=loss)
    report = report_of(monitor)
    assert (report.steps, report.tokens) == (3, 3 * 2 * 4 * 8)
    assert report.throughput.flops == whole.flops_per_token * report.tokens
    assert "AxoNN" in refusal(report)


def pair_layers_in_expert_mode_count_a_token_once():
    ax.init(G_intra_r=2)
    model = torch.nn.Sequential(
        torch.nn.Embedding(128, 16),
        Linear(16, 32, expert_mode=True),
        Linear(32, 16, expert_mode=True, transpose=True),
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), tokens(4)
    with shared.no_waiting(), AxonnMonitor(model, **MEASURE) as monitor:
        for accumulating in (True, False) * 3:
            model(batch).mean().backward()
            if not accumulating:
                sync_gradients(model, expert_mode=True)
                optimizer.step()
            monitor.step(batch=batch, accumulating=accumulating)
    report = report_of(monitor)
    assert (report.steps, report.tokens) == (3, 6 * 4 * 8)
    assert report.throughput.flops == 6 * 2 * 16 * 32 * report.tokens


def pair_example_as_a_pipeline():
    first, second = shared.run_example("train_axonn")
    assert first.tokens == first.steps * 16 * 32
    assert second.throughput.parameters is None


def pair_pipeline_evaluation_is_a_phase():
    model = example.Stage(first=shared.rank() == 0)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), tokens(8, 32)
    engine = AxoNN_Inter_Layer_Engine(model, next_character_loss, torch.float32)
    with AxonnMonitor(engine, **REFUSE) as monitor:
        losses = []
        for _ in range(2):
            losses.append(engine.forward_backward_optimizer(batch, batch, optimizer))
            monitor.step()
        losses.append(engine.forward_backward_optimizer(batch, batch, optimizer, eval_mode=True))
    report = report_of(monitor)
    assert (report.steps, report.tokens, phases(report)) == (2, 2 * 8 * 32, {"eval"})
    *training, held_out = (2 * mean for mean in shared.mean_over_ranks(losses))  # of one stage
    assert (training, report.samples) == (shared.losses(report.training_loss), 2 * 8)
    assert [held_out] == shared.losses(report.eval_loss)
    assert "AxoNN fixes the type" in refusal(report)


def pair_the_manuals_sample():
    model, rows = example.Stage(first=shared.rank() == 0), tokens(48, 32)
    names = {"dataset": torch.utils.data.TensorDataset(rows, rows)}
    names["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.01)
    names["engine"] = AxoNN_Inter_Layer_Engine(model, next_character_loss, torch.float32)
    shared.check_sample("AxoNN", 48 * 32, **names)


def pair_importing_it_alone_refuses_nothing():
    shared.check_nothing_is_refused()


def pair_a_pipeline_anneals():
    model = example.Stage(first=shared.rank() == 0)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), tokens(8, 32)
    engine = AxoNN_Inter_Layer_Engine(model, next_character_loss, torch.float32)
    train_step = partial(engine.forward_backward_optimizer, batch, batch, optimizer)
    shared.check_annealed(partial(AxonnMonitor, engine), optimizer, train_step)
