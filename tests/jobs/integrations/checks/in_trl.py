"""TRL's trainers, most of whose batches reach the Trainer without `input_ids`, and PEFT."""

from pathlib import Path

import peft
import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.flop_counter import FlopCounterMode
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from greentrain.integrations.transformers import GreenTrainCallback
from greentrain.training.flops import model_workload
from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.in_transformers import new_model
from tests.jobs.integrations.checks.shared import ENDLESS, MEASURE, phases, report_of

STEPS, MICRO_BATCHES, ROWS = 2, 2, 4
ALL_ROWS = STEPS * MICRO_BATCHES * ROWS
OPTIONS = {
    "output_dir": "saved",
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "save_strategy": "no",
    "max_steps": STEPS,
    "gradient_accumulation_steps": MICRO_BATCHES,
    "per_device_train_batch_size": ROWS,
}


def new_tokenizer():
    """A token for each number."""
    words = Tokenizer(models.WordLevel({str(n): n for n in range(128)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {
        "pad_token": "0",
        "eos_token": "2",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return PreTrainedTokenizerFast(tokenizer_object=words, **options)


def trained(kind, config, rows, **parts):
    callback = GreenTrainCallback(**MEASURE)
    announced = shared.expected_phases(callback)
    trainer = kind(
        new_model(),
        args=config,
        train_dataset=Dataset.from_list(rows * 32),
        processing_class=new_tokenizer(),
        callbacks=[callback],
        **parts,
    )
    with shared.no_waiting():
        trainer.train()
    assert not any(module._forward_pre_hooks for module in trainer.model.modules())
    return trainer, report_of(callback.monitor), announced


def grpo(prompts, **options):
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    config = GRPOConfig(**OPTIONS, num_generations=2, max_completion_length=5, **options)
    rows = [{"prompt": text} for text in prompts]
    held_out = Dataset.from_list(rows[:1] * 4)
    parts = {"reward_funcs": reward, "eval_dataset": held_out}
    return trained(GRPOTrainer, config, rows, **parts)


def solo_grpo_counts_each_trained_row_once_and_no_evaluation():
    options = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}
    never_ends = {"suppress_tokens": [2]}
    trainer, report, announced = grpo(["7 8 9"], generation_kwargs=never_ends, **options)
    assert (report.steps, report.tokens) == (STEPS, ALL_ROWS * (3 + 5))
    per_token = model_workload(trainer.model, 3 + 5).flops_per_token
    assert report.throughput.flops == per_token * report.tokens
    assert announced[0] == ("eval", 2, 1.0)  # it generates as many rows as a step does


def solo_grpo_without_padding_agrees_with_trls_own_count():
    options = {"include_num_input_tokens_seen": "non_padding", "logging_steps": 1}
    ends_soon = {"suppress_tokens": list(range(5, 128))}
    trainer, report, _ = grpo(["7 8 9", "7"], generation_kwargs=ends_soon, **options)
    own = [entry["num_tokens"] for entry in trainer.state.log_history if "num_tokens" in entry]
    assert ALL_ROWS < report.tokens == own[-1] < ALL_ROWS * (3 + 5)


def solo_preferences_count_both_answers_and_no_reference_model():
    rows = [{"prompt": "7 8 9", "chosen": " 4 5", "rejected": " 6 7"}]
    _, orpo, _ = trained(ORPOTrainer, ORPOConfig(**OPTIONS, remove_unused_columns=False), rows)
    _, dpo, _ = trained(DPOTrainer, DPOConfig(**OPTIONS), rows, ref_model=new_model())
    assert orpo.tokens == dpo.tokens == ALL_ROWS * 2 * (3 + 2 + 1)  # with the end of text


def lora(**options):
    return peft.LoraConfig(
        r=4, task_type="CAUSAL_LM", **{"target_modules": "all-linear", **options}
    )


def solo_adapters_cost_what_torch_counts():
    def with_a_reference():  # as DPO adds it
        model = peft.get_peft_model(new_model(), lora())
        model.add_adapter("ref", lora())
        return model

    top = lora(target_modules=["q_proj", "v_proj"], layers_to_transform=[3])
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=1)
    configs = [lora(), lora(modules_to_save=["lm_head"]), top, prompt]
    models = [peft.get_peft_model(new_model(num_hidden_layers=4), one) for one in configs]
    for model in (*models, with_a_reference()):
        with FlopCounterMode(display=False) as counter:
            model(input_ids=shared.tokens(1, 64)).logits.sum().backward()
        ours = model_workload(model, 64).flops_per_token
        assert ours == pytest.approx(counter.get_total_flops() / 64, rel=0.07)


DOCUMENTS = [{"text": " ".join(["7"] * length)} for length in (3, 7)]  # and an end of text each


def solo_packed_rows_count_their_documents_and_attend_within_them():
    for options in (
        {"packing": True, "max_length": 12},
        {"padding_free": True, "max_length": None},
    ):
        config = SFTConfig(
            **OPTIONS, logging_steps=1, train_sampling_strategy="sequential", **options
        )
        trainer, report, _ = trained(SFTTrainer, config, DOCUMENTS)
        own = [entry["num_tokens"] for entry in trainer.state.log_history if "num_tokens" in entry]
        assert report.tokens == own[-1] == report.samples * (4 + 8) / 2
        per_token = model_workload(trainer.model, (4**2 + 8**2) / (4 + 8)).flops_per_token
        assert report.throughput.flops == pytest.approx(per_token * report.tokens)


def run_page(code, steps, dataset):
    names = {"model": new_model(), "dataset": dataset, "tokenizer": new_tokenizer()}
    on_cpu = "use_cpu=True, bf16=False, disable_tqdm=True"
    with shared.stopping_settings():
        exec(code.replace("10_000", f"{steps}, {on_cpu}"), names)
    (folder,) = Path("greentrain-runs").iterdir()
    return names["trainer"], report_of(folder)


def check_page(sample, dataset):
    """It is annealed, stopped by its budget and resumed. Returns the last checkpoint."""
    rates, hook = shared.stepped_rates()
    with shared.cooling(), hook:
        trainer, first = run_page(sample(shared.small_budget()["budget"]), ENDLESS, dataset)
    assert (first.status, phases(first)) == ("budget_exhausted", {"checkpoint"})
    shared.check_cooled(rates, first.steps)
    steps = first.steps + 2
    trainer, second = run_page(sample("1 kWh"), steps, dataset)
    assert (second.status, second.steps, second.attempts) == ("completed", steps, 2)
    assert (second.throughput.processed_steps, second.repeated) == (steps, None)
    return trainer, Path(trainer.args.output_dir, f"checkpoint-{steps}")


def solo_trls_page():
    rows = Dataset.from_list(DOCUMENTS * 4)
    _, checkpoint = check_page(lambda budget: shared.page_sample("trl", budget), rows)
    assert (checkpoint / "model.safetensors").exists()


def solo_pefts_page():
    rows = [{"input_ids": row, "labels": row} for row in shared.tokens(64)]
    trainer, checkpoint = check_page(lambda budget: shared.page_sample("peft", budget), rows)
    loaded = peft.PeftModel.from_pretrained(new_model(), checkpoint).state_dict()
    assert all(map(torch.equal, loaded.values(), trainer.model.state_dict().values()))
    assert all(weight.any() for name, weight in loaded.items() if "lora_B" in name)  # from zero
    workload = trainer.pop_callback(GreenTrainCallback).monitor.live.workload
    assert workload.saved_parameters == trainer.model.get_nb_trainable_parameters()[0]
