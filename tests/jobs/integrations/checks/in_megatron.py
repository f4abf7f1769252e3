"""Megatron-Core's own layers, schedules and checkpoints, with its CUDA calls sent to the CPU."""

from functools import partial
from pathlib import Path
from unittest import mock

import cpu_as_cuda
import pytest
import torch
import torch.distributed as dist
import train_megatron as example
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import ChainedOptimizer, FP32Optimizer, OptimizerConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp

from greentrain.demo.text import Corpus
from greentrain.integrations.megatron import MegatronMonitor, _mean_loss
from greentrain.training.flops import model_workload
from tests.jobs.integrations import megatron_lm, transformer_engine
from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.shared import REFUSE, agreed, phases, refusal, report_of

cpu_as_cuda.install()
STEP_TOKENS = 2 * 4 * 32


def train(tensor):
    parallel_state.destroy_model_parallel()
    model, corpus = example.build_model(tensor, pipeline=1), Corpus()
    with shared.no_waiting(), MegatronMonitor([model], **REFUSE) as monitor:
        schedule = monitor.wrap_schedule(get_forward_backward_func())
        losses = []
        for _ in range(3):
            losses.append(example.train_step(schedule, model, corpus))
            monitor.step()
        with torch.no_grad():
            data = {"forward_step_func": example.forward_step, "data_iterator": corpus}
            schedule(**data, model=model, forward_only=True, **example.SHAPE)
    report = report_of(monitor)
    assert (report.steps, phases(report)) == (3, {"eval"})
    assert shared.mean_over_ranks(losses) == shared.losses(report.training_loss)
    assert (report.samples, len(report.eval_loss.points)) == (report.tokens / 32, 1)
    assert "Megatron fixes the type" in refusal(report)
    return report, model


def pair_tensor_parallel_ranks_count_a_token_once_and_know_the_whole_model():
    split, _ = train(tensor=2)
    copied, model = train(tensor=1)
    assert (split.tokens, copied.tokens) == (3 * STEP_TOKENS, 2 * 3 * STEP_TOKENS)
    matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    assert split.throughput.parameters == copied.throughput.parameters == matrices
    embeddings, attention = (128 + 32) * 64, 12 * 2 * 64 * 32
    assert split.throughput.flops == (6 * (matrices - embeddings) + attention) * split.tokens


@mock.patch("megatron.core.transformer.multi_latent_attention.TELinear", type("Absent", (), {}))
def pair_sizes_of_experts_and_latent_attention_match_the_built_model():
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4}
    sizes |= {"use_cpu_initialization": True, "add_bias_linear": False, "gated_linear_unit": True}
    experts = {"num_moe_experts": 4, "moe_layer_freq": 2, "moe_ffn_hidden_size": 16}
    experts |= {"moe_shared_expert_intermediate_size": 8, "num_query_groups": 2}
    latent = {"q_lora_rank": 8, "kv_lora_rank": 12, "qk_head_dim": 6, "qk_pos_emb_head_dim": 4}
    for config, idle in (
        (TransformerConfig(**sizes, **experts, moe_router_topk=3), 2 * 3 * 32 * 16),
        (MLATransformerConfig(**sizes, **latent, v_head_dim=10), 0),
    ):
        spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
        for layer in spec.layer_specs:  # without Transformer Engine there is none for latent heads
            layer.submodules.self_attention.submodules.core_attention = IdentityOp
        model = GPTModel(config, spec, 128, 32, position_embedding_type="none")
        matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
        workload = model_workload(model)
        assert workload.parameters == matrices
        assert workload.flops_per_token == 6 * (matrices - 128 * 32 - idle)


def pair_example_as_a_pipeline():
    build = example.build_model

    def build_again(tensor, pipeline):
        parallel_state.destroy_model_parallel()
        return build(tensor, pipeline)

    example.build_model = build_again
    first, second = shared.run_example("train_megatron", "--pipeline", "2")
    assert first.tokens == agreed(first.steps) * STEP_TOKENS
    assert second.tokens == pytest.approx(second.steps * STEP_TOKENS, abs=STEP_TOKENS)
    assert dist.get_world_size() == parallel_state.get_pipeline_model_parallel_world_size()


def solo_the_loss_is_found_in_each_form_that_megatron_lm_has_given_it():
    pairs = [torch.tensor([6.0, 1.0]), torch.tensor([6.0, 3.0])]
    for values in (pairs, map(tuple, pairs), map(torch.tensor, (2.0, 4.0))):
        assert _mean_loss([{"lm loss": value, "z loss": 0.1} for value in values]) == 3
    assert [_mean_loss(x) for x in ([], [{"accuracy": 1.0}], [torch.ones(2, 3)])] == [None] * 3


def pair_fp8_without_transformer_engine_is_refused_before_the_first_step():
    parallel_state.destroy_model_parallel()
    with MegatronMonitor(example.build_model(1, 1), **shared.FP8) as monitor:
        pass
    assert "Megatron needs Transformer Engine" in refusal(report_of(monitor), "fp8")


def pair_fp8_that_raises_the_loss_is_undone_on_all_stages():
    """A stand-in for Transformer Engine, entered by Megatron's own code, spoils the first stage."""
    parallel_state.destroy_model_parallel()
    model, corpus = example.build_model(tensor=1, pipeline=2), Corpus()
    for _ in range(15):
        example.train_step(get_forward_backward_func(), model, corpus)
    in_fp8, drawn = [], []
    data = mock.Mock(batch=lambda *shape: drawn.append(shape) or corpus.batch(*shape))
    config, seeds = model.config, []
    step = {"forward_step_func": example.forward_step, "data_iterator": data, "model": model}
    with (
        transformer_engine.standing_in(model, spoils=shared.rank() == 0) as entered,
        shared.fp8_speed(4),
        MegatronMonitor(model, **shared.FP8 | {"sensors": "simulated:h100@400ms"}) as monitor,
    ):
        schedule = monitor.wrap_schedule(get_forward_backward_func())
        while len(in_fp8) < 150 and (not any(in_fp8) or in_fp8[-1]):
            model.zero_grad_buffer()
            entered.clear()
            torch.manual_seed(0)
            schedule(**step, **example.SHAPE)
            in_fp8.append(bool(entered))
            seeds.append(torch.rand(1).item())
            assert entered in ([], [("hybrid", "tensorwise")] * 2)  # not in the comparison
            with monitor.phase("checkpoint"):
                assert (config.fp8, config.fp8_recipe) == (None, "delayed")
            monitor.step(loss=1.0)  # no jump, so that only the comparison can undo it
    report = report_of(monitor)
    shared.check_undone(report, agreed(in_fp8), "on the same batches")
    assert len(drawn) == 2 * len(in_fp8) and len(set(seeds)) == 1
    assert "fp8 check" in {phase.name for phase in report.phases}
    assert config.fp8 is None


def pair_importing_it_alone_refuses_nothing():
    shared.check_nothing_is_refused()


def pair_the_manuals_core_sample():
    parallel_state.destroy_model_parallel()
    names = {"model": example.build_model(tensor=1, pipeline=1), "data": Corpus()}
    shared.check_sample(
        "Megatron-Core", 2 * 3 * STEP_TOKENS, train_step=example.train_step, **names
    )


def pair_megatron_lms_recipe_stops_with_a_checkpoint_and_resumes():
    parallel_state.destroy_model_parallel()
    model, recipe = example.build_model(tensor=1, pipeline=1), shared.read_sample("Megatron-LM")

    def pretrain(first, last, **settings):
        with shared.by_variables(run_dir="run", **settings):
            saved, exited = megatron_lm.pretrain(recipe, [model], first, last)
        return report_of(Path("run")), agreed(saved), exited

    stopped, saved, exited = pretrain(0, shared.ENDLESS, **shared.small_budget())
    assert (stopped.status, saved, exited) == ("budget_exhausted", [stopped.steps], True)
    assert stopped.tokens == stopped.steps * 2 * STEP_TOKENS
    assert (stopped.samples, stopped.training_loss.points[0].loss) == (stopped.tokens / 32, 2.5)

    last = stopped.steps + 3
    ended, saved, exited = pretrain(stopped.steps, last, **shared.MEASURE, budget="1 kWh")
    assert (ended.status, ended.steps, saved, exited) == ("completed", last, [last], False)
    assert phases(ended) == {"eval", "checkpoint"}


def pair_anneals_through_a_chained_optimizer():
    parallel_state.destroy_model_parallel()
    model, corpus = example.build_model(tensor=1, pipeline=1), Corpus()
    inner, config = torch.optim.SGD(model.parameters(), lr=0.1), OptimizerConfig(clip_grad=0.0)
    optimizer = ChainedOptimizer([FP32Optimizer(inner, config, lambda *_: None)])

    def train_step():
        example.train_step(get_forward_backward_func(), model, corpus)
        optimizer.step()

    shared.check_annealed(partial(MegatronMonitor, model), inner, train_step)
