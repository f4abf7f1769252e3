"""The known loads of the checks: matrix products, and a small transformer on random tokens."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

VOCABULARY = 256


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


@contextmanager
def multiplying(device: torch.device) -> Iterator[None]:
    done = threading.Event()

    def multiply() -> None:
        matrix = torch.randn(4096, 4096, device=device)
        while not done.is_set():
            for _ in range(8):
                torch.mm(matrix, matrix)
            wait_for(device)

    thread = threading.Thread(target=multiply, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Sizes(NamedTuple):
    width: int
    depth: int
    batch: tuple[int, int]  # rows, and tokens in a row


def sizes(device: torch.device) -> Sizes:
    return Sizes(32, 1, (2, 16)) if device.type == "cpu" else Sizes(768, 4, (32, 256))


class SmallTransformer:
    """Sized for its device. It learns one batch by heart, so its loss must fall."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        if device.type == "cpu":
            torch.set_num_threads(1)  # threads only slow a model this small
        width, depth, shape = sizes(device)
        layers = (
            nn.TransformerEncoderLayer(
                width, max(1, width // 64), 4 * width, 0.0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        head = nn.Linear(width, VOCABULARY, bias=False)
        self.model = nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, head).to(device)
        self.forward: Callable[..., Any] = self.model
        self.device = device
        self._tokens = torch.randint(VOCABULARY, shape, device=device)
        self.token_count = torch.tensor(self._tokens.numel(), device=device)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def computes_in_bf16(self) -> bool:
        """Its output is fp32 either way, but a product in bf16 leaves the low bits empty."""
        logits = self.forward(self._tokens).detach()
        return torch.equal(logits, logits.bfloat16().float())

    def finished_step(self) -> Any:
        loss = self.step()
        wait_for(self.device)
        return loss

    def step(self) -> Any:
        """On a GPU, this only queues the work."""
        logits = self.forward(self._tokens).flatten(0, 1)
        loss: Any = nn.functional.cross_entropy(logits, self._tokens.flatten())
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()
