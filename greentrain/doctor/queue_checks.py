"""A loop that never waits for its GPU: how far it runs ahead, and whether energy is still right."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from greentrain.core.formatting import format_number
from greentrain.doctor.findings import Check
from greentrain.doctor.harness import Harness
from greentrain.training.monitor import Monitor

WARM_UP_STEPS = 5
LEAST_STEPS = 10
TOLERANCE_RATIO = 0.1  # a GPU's step drifts by a few percent as it warms
PHASE_TOLERANCE_RATIO = 0.2  # a phase's edges fall between two readings
LEAST_USED_RATIO = 0.75
Step = Callable[[], Any]  # queues one training step, and returns its loss


def captured(step: Step, cuda: Any) -> Step:
    """The same step, replayed from a CUDA graph."""
    side = cuda.Stream()  # torch wants the warm-up off the default stream
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            step()
    cuda.current_stream().wait_stream(side)
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        loss = step()

    def replay(_owner: Step = step) -> Any:  # a graph does not keep the model's memory alive
        graph.replay()
        return loss

    return replay


class QueueCheck:
    """`backend` is `torch.cuda` or its like. The truth is a second reader of the same meter."""

    def __init__(self, harness: Harness, backend: Any, step: Step, tokens: Any) -> None:
        self._harness, self._backend, self._step, self._tokens = harness, backend, step, tokens

    def run(self, name: str) -> Check:
        self._timed(WARM_UP_STEPS)
        step_seconds = self._timed(LEAST_STEPS) / LEAST_STEPS
        steps = max(LEAST_STEPS, round(self._harness.seconds / step_seconds))
        with self._harness.meter() as meter:
            before, ahead = meter(), self._steps_ahead(steps)
            step_joules = (meter() - before) / steps
            if step_joules <= 0:
                return Check(name, False, "the meter did not move")
            of_work, of_meter, phase = self._accounting(meter, steps, steps * step_joules)
            stopped, used = self._budget(meter, steps, steps * step_joules)
        faults = {
            "energy": of_work < 1 - TOLERANCE_RATIO or of_meter > 1 + TOLERANCE_RATIO,
            "phase": abs(phase - 1) > PHASE_TOLERANCE_RATIO,
            "budget": not (stopped and LEAST_USED_RATIO <= used <= 1),
        }
        text = (
            f"the CPU ran {'at least ' * (ahead > 0.9 * steps)}{ahead} steps ahead "
            f"({format_number(ahead * step_seconds)} s); a run reported {of_work:.1%} of its "
            f"steps' energy, and a phase {phase:.1%} of its own; {used:.1%} of a budget was spent"
        )
        if wrong := [part for part, failed in faults.items() if failed]:
            text += f". Wrong: {', '.join(wrong)}"
        figures = {"ahead_steps": ahead, "ahead_seconds": ahead * step_seconds}
        figures |= {"energy_ratio": of_work, "phase_ratio": phase, "budget_used_ratio": used}
        return Check(name, not wrong, text, figures)

    def _timed(self, steps: int) -> float:
        began = time.monotonic()
        for _ in range(steps):
            self._step()
        self._backend.synchronize()
        return time.monotonic() - began

    def _steps_ahead(self, steps: int) -> int:
        unfinished: deque[Any] = deque()
        most = 0
        for _ in range(steps):
            self._step()
            unfinished.append(self._backend.Event())
            unfinished[-1].record()
            while unfinished and unfinished[0].query():
                unfinished.popleft()
            most = max(most, len(unfinished))
        self._backend.synchronize()
        return most

    def _train(self, monitor: Monitor, steps: int) -> None:
        for _ in range(steps):
            if monitor.should_stop:
                break
            monitor.step(tokens=self._tokens, loss=self._step())

    def _accounting(
        self, meter: Callable[[], float], steps: int, joules: float
    ) -> tuple[float, float, float]:
        """Three stretches of `joules`, the second a phase. The monitor ends with work queued.

        Returns the reported energy over the work's and over the meter's, and the phase's ratio.
        """
        before = meter()
        with self._harness.monitor() as monitor:
            self._train(monitor, steps)
            with monitor.phase("eval"):
                self._timed(steps)  # an evaluation waits at its end, to read its metric
            self._train(monitor, steps)
            monitor.stop()
            report = monitor.summary()
        self._backend.synchronize()
        reported, metered = report["energy"]["gpu_joules"] or 0.0, meter() - before
        phase = next(item for item in report["phases"] if item["name"] == "eval")
        host_watts = (report["energy"]["host_joules"] or 0.0) / report["duration_seconds"]
        phase_joules = phase["it_joules"] - host_watts * phase["seconds"]
        return reported / (3 * joules), reported / metered, phase_joules / joules

    def _budget(self, meter: Callable[[], float], steps: int, joules: float) -> tuple[bool, float]:
        """Train on half the budget needed. Returns whether it stopped, and the share spent."""
        with self._harness.monitor(budget=f"{3 * joules} J", total_steps=6 * steps) as monitor:
            before = meter()
            self._train(monitor, 6 * steps)
            self._backend.synchronize()
            return monitor.should_stop, (meter() - before) / (3 * joules)
