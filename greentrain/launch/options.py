"""The flags of `greentrain run` that are not settings."""

from __future__ import annotations

import signal
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    stop_signal: signal.Signals
    signal_workers: bool
    grace_seconds: float | None
    kill_at_budget: bool
    count_steps: bool
    task: str | None
