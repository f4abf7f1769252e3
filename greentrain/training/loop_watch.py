"""Sets the observers on a rank's loop, and puts what they have found into a message."""

from __future__ import annotations

from typing import Protocol

from greentrain.agent.ipc.protocol import Observed
from greentrain.training.counters import Counters
from greentrain.training.observers.compute_type import ComputeType
from greentrain.training.observers.data_waits import DataWaits


class Watch(Protocol):
    def look(self) -> Observed: ...
    def close(self) -> Observed: ...


class LoopWatch:
    def __init__(self, counters: Counters) -> None:
        def phase() -> str | None:
            """What comes before the first step has ended is start-up."""
            return counters.phase.decode(errors="ignore") if counters.steps else None

        self._waits = DataWaits(phase, lambda: counters.queue.record)
        self._counters, self._type = counters, ComputeType()

    def look(self) -> Observed:
        """Call it on the training thread. torch may have been imported since the last call."""
        self._waits.watch()
        if self._counters.steps:  # by then, torch.compile has been loaded if it is used
            self._type.watch()
        return self._found()

    def close(self) -> Observed:
        self._waits.close()
        self._type.close()
        return self._found()

    def _found(self) -> Observed:
        waits, kind = self._waits, self._type
        return Observed(dict(waits.seconds), waits.long_seconds, kind.precision, kind.has_bf16)
