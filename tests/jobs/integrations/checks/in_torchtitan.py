"""torchtitan's own entry point and Trainer, on a small Llama."""

import json
import sys
import time
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.checkpoint import FileSystemReader

from greentrain import SettingError
from greentrain.integrations.torchtitan import monitored
from tests.jobs.integrations import titan_on_cpu
from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.shared import ENDLESS, agreed, phases, report_of

# isort: split
import torchtitan.train
from torchtitan.components import data
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.validator import Validator
from torchtitan.models.llama3 import build_model_config
from torchtitan_recipes.models import llama3

TOKENS, LENGTH = 32, 16  # of a micro-batch, and of a context
llama3_8b = llama3.llama3_8b


def write_text_and_tokenizer():
    if shared.rank() == 0:
        words = Tokenizer(models.WordLevel({str(n): n for n in range(128)}, unk_token="3"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        words.add_special_tokens(["1", "2"])
        words.save("tokenizer.json")
        Path("tokenizer_config.json").write_text(json.dumps({"bos_token": "1", "eos_token": "2"}))
        Path("text.jsonl").write_text('{"text": "4 5 6 7 8 9 30 33 34 35 36 37 38 39"}\n' * 64)
    agreed("written")


def small_recipe(steps, **degrees):
    """The 8B recipe, with one layer of the debug model and a text of its own."""
    config = llama3_8b()
    config.parallelism = type(config.parallelism)(**degrees)
    model = build_model_config("debugmodel", seq_len=LENGTH, parallelism=config.parallelism)
    model.layers, model.local_compile_regions = model.layers[:1], []
    config.model, config.hf_assets_path, config.activation_remat = model, ".", None
    config.loss = CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)
    source = IndexedJsonlSource.Config(patterns=("text.jsonl",))
    text = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    packed = data.ConcatThenSplitPackingConfig(dataset=text)
    config.dataloader = data.GrainDataLoader.Config(dataset=packed)
    training = config.training
    training.steps, training.max_context_length = steps, LENGTH
    training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    training.mixed_precision_param = "float32"
    config.optim.lr_scheduler.warmup_steps = config.metrics.log_freq = 1
    config.profiler.enable_profiling = config.debug.enable_structured_logging = False
    config.optim.lr_scheduler.decay_ratio, config.debug.seed = 0.0, 0
    return config


def no_closing_sleep():
    return mock.patch("torchtitan.trainer.time", wraps=time, sleep=lambda _: None)


def trained(config):
    trainer = config.build()
    with no_closing_sleep(), shared.no_waiting():
        trainer.train()
    trainer.close()
    return trainer


def run_page(budget, steps):
    """As torchrun would start it. Returns what was logged."""
    recipes = sys.modules["my_recipes"] = ModuleType("my_recipes")
    titan_on_cpu.logged.clear()
    with (
        mock.patch.object(llama3, "llama3_8b", lambda: small_recipe(steps)),
        mock.patch.object(
            sys, "argv", ["train", "--module", "my_recipes", "--config", "llama3_on_a_budget"]
        ),
        mock.patch.object(dist, "destroy_process_group"),
        no_closing_sleep(),
        shared.stopping_settings(),
    ):
        exec(shared.page_sample("torchtitan", budget), vars(recipes))
        torchtitan.train.main()
    (folder,) = Path("greentrain-runs").iterdir()
    return report_of(folder), {(name, step): value for name, value, step in titan_on_cpu.logged}


def pair_the_sample_stops_with_a_whole_checkpoint_and_resumes():
    write_text_and_tokenizer()
    rates, hook = shared.stepped_rates()
    with shared.cooling(), hook:
        first, logged = run_page(shared.small_budget()["budget"], ENDLESS)
    shared.check_cooled(rates, first.steps)
    if shared.rank() == 0:
        assert [logged["lr/AdamW", step + 1] for step in range(first.steps)] == rates
    assert (first.status, phases(first)) == ("budget_exhausted", {"checkpoint"})
    assert first.tokens == first.steps * 2 * TOKENS > 0
    saved = FileSystemReader(f"outputs/checkpoint/step-{first.steps}").read_metadata()
    assert {"optimizer", "dataloader", "greentrain"} <= {
        key.split(".")[0] for key in saved.state_dict_metadata
    }
    steps = first.steps + 2
    second, logged = run_page("1 kWh", steps)
    assert (second.status, second.steps, second.attempts) == ("completed", steps, 2)
    assert (second.throughput.processed_steps, second.repeated) == (steps, None)
    if shared.rank() == 0:
        assert logged["n_tokens_seen", steps] == second.tokens
        assert logged["greentrain/facility_kwh", steps] > 0


def pair_it_joins_a_plain_job_and_counts_as_torchtitan_does():
    write_text_and_tokenizer()
    config = small_recipe(2)
    for name, limit in (("budget", "1 kWh"), ("allowance", "lab")):
        with pytest.raises(SettingError, match=f"{name}: the recipe saves no checkpoints"):
            monitored(config, **{name: limit}).build()
    config.checkpointer = CheckpointManager.Config(last_save_model_only=False, keep_latest_k=2)
    trained(config)
    config.training.steps, config.training.num_tokens_per_train_step = 6, 4 * TOKENS
    config.checkpointer.interval, config.checkpointer.async_mode = 1, "async"
    config.validator = Validator.Config(freq=4, steps=1, dataloader=config.dataloader)
    with shared.cooling():
        trainer = trained(monitored(config, **shared.ANNEAL))
    report, engine = report_of(trainer.greentrain.monitor), trainer.engine
    assert (report.steps, report.throughput.processed_tokens) == (6, 4 * 4 * TOKENS)
    assert report.throughput.flops == engine.num_flops_per_token * 4 * 4 * TOKENS
    assert {phase.name for phase in report.phases} >= {"eval", "staging", "checkpoint"}
    assert "greentrain" not in engine.checkpointer.states
    kept = {path.name for path in Path("outputs/checkpoint").iterdir()}
    assert kept == {"step-3", "step-5", "step-6"}  # the first is from before the cooldown
    config.optim.enable_cuda_graph = True
    with pytest.raises(SettingError, match="enable_cuda_graph"):
        monitored(config, **shared.ANNEAL).build()
