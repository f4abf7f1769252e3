"""The Transformers Trainer, Accelerate, and FLOPs from Hugging Face models."""

import json
import logging.handlers
import pickle
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import GeneralTracker
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback

from greentrain import SettingError
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.doctor.harness import Harness
from greentrain.doctor.trainer_check import check_trainer
from greentrain.integrations.accelerate import AccelerateMonitor
from greentrain.integrations.batches import token_shape
from greentrain.integrations.hooks import Changes
from greentrain.integrations.transformers import GreenTrainCallback
from greentrain.integrations.transformers.model_inputs import ModelInputs
from greentrain.integrations.transformers.trainer_loop import ErrorHooks
from greentrain.settings import Settings
from greentrain.training.flops import model_workload
from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.shared import (
    ENDLESS,
    MEASURE,
    REFUSE,
    SWITCH,
    TypeLog,
    agreed,
    phases,
    refusal,
    report_of,
    small_budget,
    tokens,
)

SIZES = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}

# Older releases evaluate only on the beat.
EVALUATES_AT_THE_END = not transformers.__version__.startswith(("4.", "5.0."))


def new_model(kind="llama", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**SIZES, "intermediate_size": 48, **options})
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def new_trainer(callbacks, rows=40, model=None, **options):
    data = [
        {"input_ids": row, "labels": row, "attention_mask": (torch.arange(8) < 6).long()}
        for row in tokens(rows)
    ]
    options = {"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True, **options}
    arguments = transformers.TrainingArguments("saved", report_to="none", **options)
    return Trainer(
        model or new_model(),
        arguments,
        train_dataset=data,
        eval_dataset=data[:4],
        callbacks=callbacks,
    )


class Reporter(TrainerCallback):
    """In the place of TensorBoard's, which the Trainer also puts before the user's callbacks."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))


class AfterStep(TrainerCallback):
    def __init__(self, action):
        self.on_step_end = lambda args, state, control, **kwargs: action(state, control)


def solo_counts_logs_and_leaves_the_trainer_as_it_was():
    callback, reporter = GreenTrainCallback(**REFUSE), Reporter()
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 3, "logging_steps": 4}
    trainer = new_trainer([reporter, callback], rows=39, eval_strategy="epoch", **options)
    before = set(vars(trainer))
    with shared.no_waiting():
        output = trainer.train()
    report = report_of(callback.monitor)
    assert (report.status, report.steps, report.total_steps) == ("completed", 8, 8)
    assert (report.tokens, report.samples) == (2 * 39 * 8, 2 * 39)
    history, seen = trainer.state.log_history, [p.loss for p in report.training_loss.points]
    logged = [entry["loss"] for entry in history if "loss" in entry]
    assert [sum(seen[:4]) / 4, sum(seen[4:]) / 4] == pytest.approx(logged, abs=1e-3)
    assert [e["eval_loss"] for e in history if "eval_loss" in e] == shared.losses(report.eval_loss)
    assert phases(report) == {"eval", "checkpoint"}
    assert report.throughput.flops == model_workload(trainer.model, 8).flops_per_token * 2 * 39 * 8
    for logs in (reporter.logs, trainer.state.log_history):
        assert ["greentrain/kg_co2e" in entry for entry in logs if "loss" in entry] == [True, True]
    final = output.metrics["greentrain/facility_kwh"] * 3.6e6
    assert 0 < final <= report.energy.facility_joules * 1.001
    assert not [name for name in set(vars(trainer)) - before if hasattr(Trainer, name)]


def stop_and_resume():
    callback = GreenTrainCallback(**small_budget())
    options = {"gradient_accumulation_steps": 2, "save_strategy": "no", "eval_strategy": "epoch"}
    trainer = new_trainer([callback], rows=4000, max_steps=ENDLESS, **options)
    trainer.train()
    report, step = report_of(callback.monitor), agreed(trainer.state.global_step)
    assert (report.status, report.steps) == ("budget_exhausted", step)
    assert report.tokens == step * 2 * 4 * 8 * shared.ranks()
    assert phases(report) == {"checkpoint"}
    saved = json.loads(Path(f"saved/checkpoint-{step}/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["greentrain"]["steps"] == step

    # The new budget must hold, also where the Trainer is told to restore its callbacks.
    again = GreenTrainCallback(**MEASURE, budget="1 kWh", run_dir=callback.monitor.run_dir)
    options["restore_callback_states_from_checkpoint"] = True
    new_trainer([again], rows=4000, max_steps=step + 3, **options).train(
        resume_from_checkpoint=True
    )
    resumed = report_of(again.monitor)
    assert (resumed.attempts, resumed.steps, resumed.repeated) == (2, step + 3, None)
    return again.monitor.run_dir, step


def solo_stops_resumes_and_takes_no_step_without_budget():
    run_dir, step = stop_and_resume()
    spent = GreenTrainCallback(**MEASURE, budget="1 J", run_dir=run_dir)
    options = {"eval_strategy": "epoch", "eval_on_start": True, "ignore_data_skip": True}
    trainer = new_trainer([spent], rows=4000, max_steps=ENDLESS, **options)
    passes, said = TypeLog(trainer.model.lm_head), logging.handlers.BufferingHandler(100)
    with mock.patch.object(logging.getLogger("transformers.trainer"), "handlers", [said]):
        trainer.train(resume_from_checkpoint=True)
    assert (trainer.state.global_step, passes, trainer.args.eval_on_start) == (step, [], True)
    assert not [record for record in said.buffer if "sample" in record.getMessage()]
    assert not spent.monitor.running


def solo_a_finished_job_resumes_without_budget_or_a_further_step():
    for resumes in (None, True):
        callback = GreenTrainCallback(**MEASURE, run_dir="run")
        trainer = new_trainer([callback], max_steps=3, save_steps=3)  # in mid-epoch
        trainer.train(resume_from_checkpoint=resumes)
        report = report_of(callback.monitor)
        assert (report.status, report.steps, trainer.state.global_step) == ("completed", 3, 3)


def solo_a_finished_job_without_budget_still_evaluates_on_start():
    new_trainer([], max_steps=3).train()
    trainer = new_trainer([GreenTrainCallback(**MEASURE)], max_steps=3, eval_on_start=True)
    trainer.train(resume_from_checkpoint=True)
    assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == [3]


def solo_a_finished_job_goes_on_with_or_without_budget_if_given_more_work():
    """Eight rows are two steps an epoch."""
    cases = [
        ("num_train_epochs", 1, 2, False),
        ("max_steps", 3, 4, False),
        ("max_steps", 1, 4, True),
    ]
    for number, (name, first, then, streams) in enumerate(cases):
        for goal in ({}, {"budget": "1 kWh"}, {"total_tokens": 10**9}):
            shutil.rmtree("saved", ignore_errors=True)
            for length, resumes in ((first, None), (then, True)):
                callback = GreenTrainCallback(**MEASURE, **goal)
                trainer = new_trainer([callback], rows=8, **{name: length})
                if streams:
                    trainer.train_dataset = shared.Stream(trainer.train_dataset)
                trainer.train(resume_from_checkpoint=resumes)
                report = report_of(callback.monitor)
            found = (report.status, report.steps, trainer.state.global_step)
            assert found == ("completed", 4, 4), (number, goal)


def solo_the_stop_checkpoint_outlives_the_best_only_rule():
    callback = GreenTrainCallback(**small_budget())
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best"}
    options |= {"metric_for_best_model": "loss", "save_total_limit": 1}
    trainer = new_trainer([callback], max_steps=ENDLESS, **options)
    trainer.train()
    assert Path(f"saved/checkpoint-{trainer.state.global_step}/optimizer.pt").exists()
    assert trainer.args.save_total_limit == 1


def solo_announces_its_evaluations():
    def intervals(change=lambda trainer: None, **options):
        """Those announced before each evaluation, with the step at which it came."""
        callback, seen = GreenTrainCallback(**MEASURE), []
        announced, spy = shared.expected_phases(callback), TrainerCallback()
        spy.on_evaluate = lambda _, state, *a, **k: seen.append((announced[-1:], state.global_step))
        trainer = new_trainer([callback, spy], rows=12, save_strategy="no", **options)
        change(trainer)
        trainer.train()
        report_of(callback.monitor)
        assert EVALUATES_AT_THE_END or ("eval", 7, 0.33) not in announced
        return seen

    def two_sets(trainer):
        trainer.eval_dataset = dict.fromkeys("ab", trainer.train_dataset)

    def streams(trainer):
        trainer.train_dataset = trainer.eval_dataset = shared.Stream(trainer.train_dataset)

    delayed = intervals(eval_strategy="steps", eval_steps=0.25, eval_delay=3, max_steps=7)
    due = [(4, 4), (2, 6)] + [(7, 7)] * EVALUATES_AT_THE_END
    assert delayed == [([("eval", every, 0.33)], step) for every, step in due]
    epochs = {"eval_strategy": "epoch", "gradient_accumulation_steps": 2}
    assert intervals(two_sets, **epochs)[0] == ([("eval", 2, 1.0)], 2)
    assert intervals(streams, max_steps=1, **epochs) == [([], 1)]


def solo_a_stop_at_the_last_step_changes_nothing():
    for strategy, steps in (("steps", [4] * EVALUATES_AT_THE_END), ("epoch", [2, 4])):
        callback = shared.told_to_stop_at(4, GreenTrainCallback(**MEASURE))
        options = {"eval_strategy": strategy, "num_train_epochs": 2, "save_strategy": "no"}
        trainer = new_trainer([callback], rows=8, **options)
        trainer.train()
        assert callback.monitor.should_stop
        assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == steps
        assert not list(Path().glob("saved/checkpoint-*"))


def solo_is_reused_after_an_error_and_pickles_while_it_runs():
    callback, copies = GreenTrainCallback(**REFUSE), []

    def interrupt(state, control):
        if state.global_step == 2 and not copies:
            copies.append(pickle.loads(pickle.dumps(callback)))
            raise KeyboardInterrupt

    options = {"include_num_input_tokens_seen": "non_padding", "bf16": True}
    trainer = new_trainer([callback, AfterStep(interrupt)], max_steps=3, **options)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    broken = report_of(callback.monitor)
    assert (broken.status, broken.steps) == ("interrupted", 2)
    assert copies[0].monitor.settings.budget == callback.monitor.settings.budget
    assert copies[0].monitor.settings.total_steps is None

    trainer.train()
    report = report_of(callback.monitor)
    assert (report.attempts, report.steps) == (1, 3)
    assert report.tokens == trainer.state.num_input_tokens_seen == 3 * 4 * 6
    assert "already runs the model in bf16" in refusal(report)
    AcceleratorState._reset_state(True)
    with pytest.raises(SettingError, match="budget"):
        GreenTrainCallback(budget="5 kW")


def solo_an_error_anywhere_in_the_loop_is_seen_at_once():
    def ends(failing, *callbacks, **options):
        """What had been told when `train` ended. The traceback stays, as in a notebook."""
        watcher, told = TrainerCallback(), []
        trainer = new_trainer([watcher], max_steps=2, save_strategy="no", **options)
        with Changes() as changes:
            watcher.on_train_begin = lambda *_, **__: ErrorHooks(trainer, told.append).install(
                changes
            )
            for callback in callbacks:
                trainer.add_callback(callback(trainer))
            if not failing:
                trainer.train()
                return told
            with (
                mock.patch.object(*failing, side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt) as caught,
            ):
                trainer.train()
            assert caught.tb
            return list(told)

    class Later(TrainerCallback):
        def __init__(self, trainer):
            pass

    class Forgiving(TrainerCallback):
        def __init__(self, trainer):
            self.trainer = trainer

        def on_step_end(self, *args, **kwargs):
            assert list(vars(self)) == ["trainer"]
            with pytest.raises(TypeError):
                self.trainer._evaluate()
            batches, _ = self.trainer.get_batch_samples(iter([{"a": 1}] * 2), 2, "cpu")
            assert any(batch for batch in batches)

    events = ("train_begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "log")
    places = [(torch, "isnan"), (torch.optim.AdamW, "step"), (Trainer, "compute_loss")]
    places += [(Trainer, "get_batch_samples"), *((Later, f"on_{event}") for event in events)]
    for place in places:
        assert ends(place, Later, logging_steps=2), place
    assert ends((Trainer, "evaluate"), eval_on_start=True)
    assert ends((Trainer, "evaluate"), eval_strategy="epoch")
    assert ends(None, Forgiving, gradient_accumulation_steps=2) == []


def solo_rows_that_only_the_model_sees_count_once():
    def seen(model, call):
        with Changes() as changes:
            inputs = ModelInputs(model, changes)
            inputs.begin()
            with torch.no_grad():
                model(tokens(1))
            call(tokens(2, 5))
            return [token_shape(batch) for batch in inputs.take()]

    llama, opt = new_model(), new_model("opt", ffn_dim=8, word_embed_proj_dim=32)
    llama.gradient_checkpointing_enable()
    assert seen(llama.train(), lambda ids: llama(ids, labels=ids).loss.backward()) == [(2, 5)]
    assert seen(llama, lambda ids: llama.model(input_ids=ids)) == [(2, 5)]  # as a fused loss does
    assert seen(opt, opt.forward) == [(2, 5)]  # as PEFT does; OPT then skips a level
    assert seen(llama, lambda ids: [llama(ids), llama(ids[:1])]) == [(2, 5), (1, 5)]


def solo_an_image_model_counts_samples_and_the_set_that_picks_the_best_model():
    sizes = {"image_size": 8, "patch_size": 4, "intermediate_size": 8, **SIZES}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
    callback = GreenTrainCallback(**MEASURE)
    options = {"num_train_epochs": 1, "eval_strategy": "epoch", "save_strategy": "no"}
    trainer = new_trainer([callback], model=model, metric_for_best_model="b_loss", **options)
    data = [{"pixel_values": torch.rand(3, 8, 8), "labels": row % 2} for row in range(10)]
    trainer.train_dataset, trainer.eval_dataset = data, {"a": data[:3], "b": data[3:]}
    trainer.train()
    report = report_of(callback.monitor)
    assert (report.steps, report.samples, report.tokens) == (3, 10, 0)
    logged = [e["eval_b_loss"] for e in trainer.state.log_history if "eval_b_loss" in e]
    assert logged == shared.losses(report.eval_loss)


def solo_the_users_counter_wins_over_the_mask():
    callback = GreenTrainCallback(**MEASURE, count_tokens=lambda batch: 5)
    options = {"include_num_input_tokens_seen": "non_padding", "save_strategy": "no"}
    new_trainer([callback], max_steps=3, **options).train()
    assert report_of(callback.monitor).tokens == 3 * 5


def solo_the_accelerator_still_pickles_for_a_loaders_worker():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()  # it holds weak references to the loaders of earlier checks
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    with AccelerateMonitor(accelerator, model, **MEASURE):
        pickle.loads(pickle.dumps(accelerator)).save_state("copy")
        accelerator.save_state("own")
    assert [path.parent.name for path in Path().glob("*/greentrain.json")] == ["own"]


def solo_the_doctors_run_is_cut_off_annealed_resumed_and_reported():
    bench, cpu = (
        Harness(Settings.parse({"sensors": shared.STOP["sensors"]}), 1),
        torch.device("cpu"),
    )
    check = check_trainer("run", bench, cpu, 2500)
    # On a busy machine, the last steps of so short a run cannot be foreseen.
    assert check.passed or check.text.endswith("Wrong: the last rate"), check.text
    with mock.patch.object(Trainer, "_save_checkpoint"):
        check = check_trainer("run", bench, cpu, 100)
    assert (check.passed, check.text.endswith("left no checkpoint")) == (False, True)


def solo_trainer_example():
    shared.run_example("train_transformers")


def solo_accelerate_example():
    AcceleratorState._reset_state(True)
    _, second = shared.run_example("train_accelerate")
    assert second.tokens == pytest.approx(second.steps * 2 * 8 * 32)


def counted_flops(model, seq_len):
    batch = tokens(2, seq_len)
    with FlopCounterMode(display=False) as counter:
        model(batch, use_cache=False).logits.sum().backward()
    return counter.get_total_flops() / batch.numel()


def solo_flops_match_what_torch_counts():
    experts = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
    latent = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    routing = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "n_routed_experts": 8}
    grouped = {"num_key_value_heads": 2, "pad_token_id": 0}
    families = {
        "llama": {"num_key_value_heads": 2},
        "gpt2": {},
        "gpt_neox": {},
        **dict.fromkeys(("mistral", "qwen2", "olmo2", "phi3", "gemma", "gemma2"), grouped),
        "qwen3": {"num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True},
        "mixtral": {"num_key_value_heads": 2, "num_local_experts": 8, **experts},
        "deepseek_v3": {"num_key_value_heads": 4, "v_head_dim": 6, "moe_intermediate_size": 16}
        | latent
        | routing
        | experts,
    }
    for kind, options in families.items():
        model = new_model(kind, **options)
        workload = model_workload(model, 24)
        assert workload.parameters == model.num_parameters(), kind
        assert workload.flops_per_token == pytest.approx(counted_flops(model, 24), rel=0.002), kind
        if kind != "deepseek_v3":  # a pipeline stage: only the config tells the whole
            next(item for item in model.modules() if type(item) is torch.nn.ModuleList).pop(0)
            assert model_workload(model, 24).flops_per_token == workload.flops_per_token, kind
    assert model_workload(model, 24, replicas=2) is None


def solo_flops_follow_windows_and_are_unknown_for_two_stacks():
    model = new_model("mistral", num_key_value_heads=4, sliding_window=16)
    assert model_workload(model, 64) == model_workload(model, 16) != model_workload(model, 8)
    config = transformers.T5Config(vocab_size=64, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    workload = model_workload(model, 16)
    assert (workload.flops_per_token, workload.parameters) == (None, model.num_parameters())


def pair_trainer_stops_together_and_resumes():
    stop_and_resume()


def pair_trainer_switches_to_bf16():
    callback, model = GreenTrainCallback(**SWITCH), new_model()
    types = TypeLog(model.lm_head)
    end = AfterStep(lambda state, control: setattr(control, "should_training_stop", types.enough()))
    new_trainer([callback, end], model=model, max_steps=ENDLESS, save_strategy="no").train()
    types.check(callback.monitor)


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "memory", False, None

    def __init__(self):
        super().__init__()
        self.logs = []

    def log(self, values, step=None):
        self.logs.append(values)


def pair_accelerate_accumulates_logs_and_switches():
    tracker = Tracker()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, log_with=tracker)
    accelerator.init_trackers("run")
    model = TinyTransformer(width=16, layers=1)
    types = TypeLog(model.head[1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(tokens(32), 4))
    accelerator.save_state("before")
    epochs, losses = 0, []
    AccelerateMonitor(accelerator, model, **MEASURE)  # as a notebook's earlier cell would leave
    with shared.no_waiting(), AccelerateMonitor(accelerator, model, **SWITCH) as monitor:
        accelerator.wait_for_everyone()
        accelerator.load_state("before")
        while not types.enough():
            for batch in loader:  # four to a rank, so steps of 3 batches and of 1
                with accelerator.accumulate(model):
                    loss = next_character_loss(model(batch), batch)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                monitor.step(batch=batch)
                losses.append(loss.detach())
            epochs += 1
        accelerator.log(values={"loss": 1.0})
    accelerator.save_state("after")
    types.check(monitor)
    report = report_of(monitor)
    assert (report.steps, report.tokens) == (2 * epochs, epochs * 32 * 8)
    first = [point.loss for point in report.training_loss.points[:2]]
    assert first == pytest.approx(shared.mean_over_ranks([sum(losses[:3]) / 3, losses[3]]))
    assert json.loads(Path("after/greentrain.json").read_text())["steps"] == report.steps
    if accelerator.is_main_process:
        assert tracker.logs[0].keys() >= {"loss", "greentrain/facility_kwh", "greentrain/kg_co2e"}


# Accelerate allows it only on accelerators, though it runs on gloo.
@mock.patch("accelerate.ParallelismConfig._validate_accelerator", lambda *_: None)
def pair_tensor_parallel_ranks_count_a_token_once():
    AcceleratorState._reset_state(True)
    whole = new_model()
    whole.save_pretrained("whole")
    agreed("saved")
    split = transformers.DistributedConfig(tp_size=2)
    model = AutoModelForCausalLM.from_pretrained("whole", distributed_config=split)
    callback = GreenTrainCallback(**REFUSE)
    new_trainer([callback], model=model, max_steps=3, save_strategy="no").train()
    report = report_of(callback.monitor)
    assert (report.steps, report.tokens, report.samples) == (3, 3 * 4 * 8, 3 * 4)
    assert report.throughput.flops == model_workload(whole, 8).flops_per_token * report.tokens
    assert "exchange activations" in refusal(report)


def solo_the_manuals_trainer_sample():
    AcceleratorState._reset_state(True)
    plain = new_trainer([], max_steps=3)
    names = {"model": plain.model, "args": plain.args, "data": plain.train_dataset}
    shared.check_sample("Transformers", 96, **names)


def solo_the_manuals_accelerate_sample():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    accelerator = Accelerator()
    names = {"accelerator": accelerator, "train_step": shared.train_step_with(accelerator.backward)}
    shared.check_sample("Accelerate", 96, **names, **shared.small_model())


def solo_sees_a_slow_loader_and_the_real_precision():
    callback = GreenTrainCallback(**MEASURE)
    AcceleratorState._reset_state()
    try:
        trainer = new_trainer([callback], bf16=True, max_steps=6, save_strategy="no")
        trainer.data_collator = shared.slowly(trainer.data_collator)
        trainer.train()
    finally:
        AcceleratorState._reset_state()
    shared.check_waits_and_bf16_were_seen(callback.monitor)


def solo_anneals_and_keeps_a_checkpoint_that_a_larger_budget_goes_on_from():
    options = {"max_steps": 12, "save_steps": 1, "save_total_limit": 1, "logging_steps": 1}

    def train(callbacks, resume=None):
        trainer = new_trainer(callbacks, rows=48, **options)
        trainer.create_optimizer()
        rates = shared.RateLog(trainer.optimizer)
        trainer.train(resume_from_checkpoint=resume)
        return trainer, rates

    plain, schedule = train([])
    shutil.rmtree("saved")
    with shared.cooling():
        trainer, rates = train([shared.told_to_stop_at(8, GreenTrainCallback(**shared.ANNEAL))])
    assert rates[:4] == schedule[:4]
    assert rates == pytest.approx([a * b for a, b in zip(schedule, shared.SCALES, strict=False)])
    assert [log["learning_rate"] for log in trainer.state.log_history[:8]] == rates
    assert torch.load("saved/checkpoint-8/optimizer.pt")["param_groups"][0]["lr"] == schedule[8]
    assert {path.name for path in Path("saved").iterdir()} == {"before-cooldown", "checkpoint-8"}

    callback = GreenTrainCallback(**shared.ANNEAL)
    trainer, rates = train([callback], "saved/before-cooldown/checkpoint-3")
    assert rates == schedule[3:] and report_of(callback.monitor).annealed is None
    assert all(map(torch.equal, trainer.model.parameters(), plain.model.parameters()))


def solo_anneals_and_resumes_without_a_best_model_that_the_cooldown_rotated_away():
    beat = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 8}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}

    def train(scores, limit, resume=None):
        callback = GreenTrainCallback(**shared.ANNEAL)
        trainer = new_trainer([callback], rows=4, save_total_limit=limit, **beat, **best)
        trainer.compute_metrics = lambda _: {"score": scores.pop(0)}
        trainer.train(resume_from_checkpoint=resume)
        report_of(callback.monitor)
        return trainer.state.best_model_checkpoint

    for limit, chosen in ((1, 8), (None, 2)):
        shutil.rmtree("saved", ignore_errors=True)
        with shared.cooling():
            assert train([5, 6, 7, 0], limit) == "saved/checkpoint-6"
        resumed = train([1, 2, 3], limit, "saved/before-cooldown/checkpoint-3")
        assert resumed == f"saved/checkpoint-{chosen}"


def solo_a_stop_adds_to_its_evaluations_if_they_choose_the_best():
    beat = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "max_steps": 20}
    best = {"load_best_model_at_end": True, "save_total_limit": 1}
    worse = {**best, "save_strategy": "best", "greater_is_better": True}
    for options, evaluated, chosen in (({}, [4], None), (best, [4, 6], 6), (worse, [4, 6], 4)):
        shutil.rmtree("saved", ignore_errors=True)
        callback = shared.told_to_stop_at(6, GreenTrainCallback(**MEASURE))
        trainer = new_trainer([callback], rows=4, learning_rate=1e-3, **beat, **options)
        trainer.train()
        state = trainer.state
        losses = {log["step"]: log["eval_loss"] for log in state.log_history if "eval_loss" in log}
        assert (list(losses), state.best_metric) == (evaluated, losses.get(chosen))
        assert (state.best_model_checkpoint == "saved/checkpoint-6") == (chosen == 6)
        assert Path("saved/checkpoint-6/optimizer.pt").exists()
        report_of(callback.monitor)


def solo_accelerate_anneals():
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 2)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = accelerator.prepare(model, inner)
    shared.check_annealed(partial(AccelerateMonitor, accelerator, model), inner, optimizer.step)
