"""Fine-tunes distilgpt2 on Python's own manual. It knows nothing of greentrain.

    greentrain run --budget "0.1 Wh" --run-dir runs/gpt2 -- python examples/finetune_gpt2.py

With a larger budget, the same command goes on from the checkpoint that the stop has left.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

LENGTH = 64  # tokens in a row
HELD_OUT = 16  # rows


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", type=Path, default=Path("runs/gpt2-model"))
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    rows = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(args.model),
        TrainingArguments(
            str(args.output),
            max_steps=args.steps,
            per_device_train_batch_size=2,
            logging_steps=20,
            eval_strategy="steps",
            eval_steps=args.steps,
            report_to="none",
        ),
        train_dataset=rows[HELD_OUT:],
        eval_dataset=rows[:HELD_OUT],
    )
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))
    trainer.save_model()


if __name__ == "__main__":
    main()
