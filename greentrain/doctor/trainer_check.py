"""A Transformers run that its budget cuts off, and that is annealed, resumed and reported."""

from __future__ import annotations

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from greentrain.core.formatting import format_energy
from greentrain.doctor.findings import Check
from greentrain.doctor.harness import Harness, scratch_folder
from greentrain.doctor.workload import VOCABULARY, sizes
from greentrain.integrations.transformers import GreenTrainCallback
from greentrain.report.build import load_run
from greentrain.report.model import Report
from greentrain.report.render.formats import render
from greentrain.training.annealing.annealer import BEFORE_COOLDOWN

ENDLESS_STEPS = 10**6
RESUMED_STEPS = 5
LAST_RATE_SHARE = 0.05  # of the peak, at most


def check_trainer(name: str, harness: Harness, device: torch.device, budget_joules: float) -> Check:
    with scratch_folder() as folder:
        cut, rates = _train(harness, device, folder, budget_joules, ENDLESS_STEPS)
        used = (cut.energy.gpu_joules or 0.0) / budget_joules
        text = f"stopped at step {cut.steps}, with {used:.1%} of {format_energy(budget_joules)}"
        if not (folder / f"checkpoint-{cut.steps}" / "optimizer.pt").exists():
            return Check(name, False, f"{text}, and left no checkpoint")
        total = cut.steps + RESUMED_STEPS
        has_earlier = any(folder.glob(f"{BEFORE_COOLDOWN}/checkpoint-*/optimizer.pt"))
        whole, _ = _train(harness, device, folder, 1e9, total)
    last_rate = rates[-1] / max(rates) if rates else 1.0
    rows, length = sizes(device).batch
    holds = {
        "the budget": cut.status == "budget_exhausted" and 0 < used <= 1,
        "the cooldown": cut.annealed is not None and has_earlier and last_rate < 1,
        "the last rate": last_rate < LAST_RATE_SHARE,
        "the resume": (whole.status, whole.attempts, whole.steps, whole.repeated)
        == ("completed", 2, total, None),
        "the tokens": whole.tokens == total * rows * length,
        "the energy": (whole.energy.gpu_joules or 0.0) > used * budget_joules,
        "the report": whole.run_id in render(whole, "html"),
    }
    text += f"; annealed to {last_rate:.1%} of the peak rate; resumed to step {whole.steps}"
    if wrong := [part for part, right in holds.items() if not right]:
        text += f". Wrong: {', '.join(wrong)}"
    figures = {"steps": cut.steps, "budget_used_ratio": used, "last_rate_ratio": last_rate}
    return Check(name, not wrong, text, figures)


def _train(
    harness: Harness, device: torch.device, folder: Path, joules: float, steps: int
) -> tuple[Report, list[float]]:
    """With the learning rates that the optimizer has stepped with."""
    width, depth, (rows, length) = sizes(device)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=depth,
        num_attention_heads=max(1, width // 64),
    )
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=rows,
        lr_scheduler_type="constant",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
    )
    arguments._n_gpu = min(1, arguments.n_gpu)  # or it would spread over every GPU
    batch = torch.randint(VOCABULARY, (64 * rows, length))
    callback = GreenTrainCallback(
        **harness.given, budget=f"{joules} J", run_dir=folder / "run", anneal=True
    )
    trainer = Trainer(
        LlamaForCausalLM(config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in batch],
        callbacks=[callback],
    )
    rates: list[float] = []
    trainer.create_optimizer()
    trainer.optimizer.register_step_pre_hook(lambda it, *_: rates.append(it.param_groups[0]["lr"]))
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return load_run(folder / "run"), rates
