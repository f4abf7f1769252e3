import csv
import itertools
from functools import partial
from pathlib import Path

import deepspeed
import pytest
import torch
from deepspeed.pipe import PipelineModule
from transformers import LlamaConfig, LlamaForCausalLM

from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.integrations.deepspeed import DeepSpeedMonitor
from greentrain.training.flops import model_workload
from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.shared import REFUSE, agreed, phases, refusal, report_of, tokens

# Its shared-memory collectives would be compiled first. Without them it uses gloo's.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
SMALL_BUCKETS = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}


def new_engine(model, **config):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    # With two groups, ZeRO calls the inner optimizer more than once a step.
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others}], lr=0.01)
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3, **config}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def pair_zero3_counts_logs_and_knows_the_whole_model():
    model = TinyTransformer(width=16, layers=1)
    model.forward = lambda batch: model.head(model.blocks(model.characters(batch)))
    whole = model_workload(model)
    engine = new_engine(
        model,
        zero_optimization={"stage": 3, "stage3_param_persistence_threshold": 0, **SMALL_BUCKETS},
        csv_monitor={"enabled": True, "output_path": "logs", "job_name": "job"},
        scheduler={"type": "WarmupDecayLR", "params": {"total_num_steps": 4}},
    )
    batch = tokens(4)
    with shared.no_waiting(), DeepSpeedMonitor(engine, **REFUSE) as monitor:
        for _ in range(12):
            loss = next_character_loss(engine(batch), batch)
            engine.backward(loss)
            engine.step()
            monitor.step(batch=batch, loss=loss)
        own = {"epoch": 7}
        engine.save_checkpoint("saved", client_state=own)
    assert own == {"epoch": 7}
    assert engine.load_checkpoint("saved")[1]["epoch"] == 7
    report = report_of(monitor)
    assert (report.steps, report.total_steps, report.tokens) == (4, 4, 2 * 12 * 4 * 8)
    assert report.throughput.parameters == whole.parameters
    assert report.throughput.flops == whole.flops_per_token * report.tokens
    assert "DeepSpeed takes its precision" in refusal(report)
    assert Path("logs/job/Train_Samples_train_loss.csv").exists()
    with Path("logs/job/greentrain_kg_co2e.csv").open() as file:
        assert {row["step"] for row in csv.DictReader(file)} <= {"24", "48", "72", "96"}


def pair_the_manuals_sample():
    engine = new_engine(TinyTransformer(width=16, layers=1), gradient_accumulation_steps=1)
    names = {"engine": engine, "loader": [tokens(4)] * 3}
    shared.check_sample("DeepSpeed", 192, loss_of=lambda net, batch: net(batch).mean(), **names)


def pair_example_with_zero2():
    first, second = shared.run_example("train_deepspeed")
    assert first.tokens == first.steps * 2 * 2 * 8 * 32
    assert second.throughput.processed_tokens == second.steps * 2 * 2 * 8 * 32


def pair_the_steps_follow_the_engine_through_loads():
    engine = new_engine(torch.nn.Linear(2, 2), gradient_accumulation_steps=1)
    with DeepSpeedMonitor(engine, **shared.MEASURE) as monitor:
        for step in range(1, 5):
            engine.backward(engine(torch.ones(4, 2)).mean())
            engine.step()
            if step == 2:
                engine.save_checkpoint("saved")  # before the monitor has heard of this step
            monitor.step(tokens=8)
        engine.load_checkpoint("saved", load_module_only=True)
        assert monitor.steps == engine.global_steps == 4
        engine.load_checkpoint("saved")
        assert monitor.steps == engine.global_steps == 2
    report_of(monitor)


def pair_importing_it_alone_refuses_nothing():
    shared.check_nothing_is_refused()


def pair_anneals_at_each_stage_of_zero():
    for stage, calls in ((0, 1), (2, 2), (3, 2)):
        zero = {"zero_optimization": {"stage": stage, **SMALL_BUCKETS}}
        engine = new_engine(torch.nn.Linear(2, 2), gradient_accumulation_steps=1, **zero)

        def train_step(engine=engine):
            engine.backward(engine(torch.ones(4, 2)).mean())
            engine.step()

        monitor = partial(DeepSpeedMonitor, engine)
        monitor = shared.check_annealed(monitor, engine.basic_optimizer, train_step, calls, ())
    engine.load_checkpoint(monitor.run_dir, "before-cooldown-step3")
    assert engine.global_steps == monitor.steps == 3


# These two come last, since DeepSpeed keeps their process groups for every later engine.
def pair_pipeline_counts_a_token_once_and_stops_together():
    model = TinyTransformer(width=16, layers=1)
    layers = [model.characters, model.blocks, model.head]
    engine = new_engine(PipelineModule(layers, 2, loss_fn=next_character_loss))
    batches, losses = itertools.repeat((tokens(4), tokens(4))), []
    with DeepSpeedMonitor(engine, **shared.small_budget()) as monitor:
        while not monitor.should_stop:
            losses.append(float(engine.train_batch(batches)))
            monitor.step()
            if engine.global_steps == 1:
                held_out = float(engine.eval_batch(batches))
        engine.save_checkpoint("saved")
    report, steps = report_of(monitor), agreed(engine.global_steps)
    assert (report.status, report.steps) == ("budget_exhausted", steps)
    assert (report.tokens, report.samples) == (steps * 3 * 4 * 8, steps * 3 * 4)
    assert losses == shared.losses(report.training_loss)
    assert [held_out] == shared.losses(report.eval_loss)
    assert phases(report) == {"eval", "checkpoint"}
    assert report.throughput.parameters is None
    state = engine.load_checkpoint("saved")[1]["greentrain"]
    assert state["steps"] == steps
    if engine.global_rank == 0:
        assert state["tokens"] == pytest.approx(report.tokens, abs=3 * 4 * 8)


def pair_tensor_parallel_ranks_count_a_token_once():
    """It comes last, since DeepSpeed keeps these groups for the rest of the process."""
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4))
    whole = model_workload(model, 8)
    config = {"train_micro_batch_size_per_gpu": 4, "tensor_parallel": {"autotp_size": 2}}
    config["optimizer"] = {"type": "Adam", "params": {"torch_adam": True}}
    engine = deepspeed.initialize(model=model, config=config)[0]
    batch = {"input_ids": tokens(4), "labels": tokens(4)}
    with DeepSpeedMonitor(engine, **shared.MEASURE) as monitor:
        for _ in range(3):
            engine.backward(engine(**batch).loss)
            engine.step()
            monitor.step(batch=batch)
    report = report_of(monitor)
    assert (report.steps, report.tokens, report.samples) == (3, 3 * 4 * 8, 3 * 4)
    assert len(report.training_loss.points) == 3
    assert report.throughput.flops == whole.flops_per_token * report.tokens
