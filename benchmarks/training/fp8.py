"""What FP8 does to distilgpt2's loss, and how well greentrain's estimate of that follows it.

    python benchmarks/training/fp8.py

It needs torchao, which emulates FP8 on the CPU. The published weights are fine-tuned on the Python
language reference, once in fp32 and once in FP8. Then one feature is made an outlier, which changes
nothing in fp32 and makes FP8 round the other features away.
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from greentrain.training.precision import PrecisionSwitch

MODEL = "distilbert/distilgpt2"
BOTH = ("fp32", "fp8")  # most CPUs are very slow in bf16
LENGTH, HELD_OUT = 64, 20


def loss_of(model, passage):
    return model(passage, labels=passage).loss


def train(model, passages, precision, rate):
    """Returns the rise of the loss in FP8: by two passes over each batch, and as estimated."""
    switch = PrecisionSwitch()
    switch.begin(BOTH, simulated=True)
    switch.wrap(model, ("fp8",))
    switch.switch(precision, switch.offer()[0])
    switch.loss_gap(0, 1.0)
    optimizer, rise = torch.optim.AdamW(model.parameters(), lr=rate, fused=True), 0.0
    for step, passage in enumerate(passages, 1):
        loss = loss_of(model, passage)
        loss.backward()
        if gap := switch.loss_gap(step, loss):
            with torch.no_grad():  # and so in fp32
                rise += loss.item() - loss_of(model, passage).item()
        optimizer.step()
        optimizer.zero_grad()
    switch.switch(None, BOTH)
    if gap is None:
        return ""
    return (
        f"{rise / gap.loss:+.2%} by two passes, {gap.rise / gap.loss:+.2%} estimated; "
        f"a layer was spoiled in {gap.spoiled} of {len(passages)} steps"
    )


def with_outlier(size):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()  # no dropout
    block = model.transformer.h[3]
    with torch.no_grad():
        block.ln_2.weight[0] *= size
        block.ln_2.bias[0] *= size
        block.mlp.c_fc.weight[0] /= size
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    torch.set_num_threads(1)
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    passages = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, 1, LENGTH)
    passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
    for precision in BOTH:
        model = with_outlier(1)
        gaps = train(model, passages[: args.steps], precision, 5e-5)
        with torch.no_grad():
            held_out = statistics.fmean(loss_of(model, one).item() for one in passages[-HELD_OUT:])
        print(f"{precision}: held-out loss {held_out:.4f}", gaps, flush=True)
    for power in (16, 18, 24):
        gaps = train(with_outlier(2**power), passages[: args.steps // 4], "fp8", 0.0)
        print(f"fp8 with an outlier of 2^{power}: {gaps}", flush=True)
