"""A loop that survives a preemption: it saves on SIGTERM, and resumes. It needs no GPU.

greentrain run --budget "50 kWh" --run-dir runs/gpt -- python examples/preemptible.py checkpoint.pt
"""

import signal
import sys
import time
from pathlib import Path

import torch

TOTAL_STEPS = 1_000_000
SAVE_SECONDS = 600  # a machine can also go without notice

signals: list[int] = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))

checkpoint = Path(sys.argv[1])
model = torch.nn.Linear(256, 256)
optimizer = torch.optim.AdamW(model.parameters())
step = 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]


def save() -> None:
    """Under another name first, so that a kill in mid-write leaves the last checkpoint whole."""
    draft = checkpoint.with_suffix(".draft")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    torch.save(state, draft)
    draft.replace(checkpoint)


print(f"Starting at step {step}.", flush=True)
saved_at = time.monotonic()
while step < TOTAL_STEPS and not signals:
    batch = torch.randn(64, 256)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    step += 1
    if time.monotonic() - saved_at > SAVE_SECONDS:
        save()
        saved_at = time.monotonic()
save()
print(f"Saved step {step}.")
sys.exit(0 if step == TOTAL_STEPS else 128 + signal.SIGTERM)  # 0 would mean that the work is done
