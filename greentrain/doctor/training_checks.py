"""Checks of precisions and budgets, in a loop that waits for each step."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from greentrain.core.formatting import format_energy, format_number
from greentrain.doctor.findings import Check
from greentrain.doctor.harness import Harness
from greentrain.doctor.workload import SmallTransformer
from greentrain.hardware import simulated
from greentrain.hardware.simulated_gpu import shared_clock
from greentrain.training.precision import PrecisionSwitch

PRECISIONS = ("fp32", "tf32", "bf16")
WARM_UP_STEPS = 5


class StepCost(NamedTuple):
    seconds: float
    joules: float
    loss: float
    in_bf16: bool


def _repeat(step: Callable[[], object], seconds: float) -> tuple[int, float]:
    began, steps = time.monotonic(), 0
    while not steps or time.monotonic() - began < seconds:
        step()
        steps += 1
    return steps, time.monotonic() - began


class TrainingChecks:
    def __init__(self, harness: Harness, device: torch.device) -> None:
        self._harness, self._device, self._seconds = harness, device, harness.seconds
        self._costs: dict[str, StepCost] = {}

    def precisions(self, *, compiled: bool = False) -> Check:
        """Joules per step in each precision, switching one model in mid-run."""
        costs, refusals = self._measure_precisions(compiled)
        self._costs = self._costs or costs
        losses = [cost.loss for cost in costs.values()]
        learns = all(map(math.isfinite, losses)) and losses[-1] <= 1.05 * losses[0]
        parts = [
            f"{name} {format_number(cost.joules)} J and {format_number(cost.seconds * 1e3)} ms"
            for name, cost in costs.items()
        ]
        parts += [f"no {name} ({reason})" for name, reason in refusals.items()]
        parts.append(f"loss from {losses[0]:.3g} to {losses[-1]:.3g}")
        astray = [name for name, cost in costs.items() if cost.in_bf16 != (name == "bf16")]
        parts += [f"the model did not follow the switch to {name}" for name in astray]
        figures = {f"{name}_step_joules": cost.joules for name, cost in costs.items()}
        figures |= {f"{name}_step_seconds": cost.seconds for name, cost in costs.items()}
        passed = learns and not astray and all(cost.joules > 0 for cost in costs.values())
        name = f"a step by precision, {'compiled' if compiled else 'eager'}"
        return Check(name, passed, "; ".join(parts), figures)

    def budget_by_precision(self) -> Check:
        name = "a budget kept by precision"
        full, cheap = self._cost("fp32"), min(self._costs.values(), key=lambda cost: cost.joules)
        if cheap.joules > 0.8 * full.joules:
            return Check(name, None, "no lower precision saves a fifth of a step's energy here")
        steps = self._steps()
        budget = steps * (full.joules + cheap.joules) / 2
        report = self._run(budget, steps, precisions=list(self._costs))
        switched = any(action["kind"] == "precision" for action in report["actions"])
        return self._budget_check(
            name, report, budget, steps, switched and report["steps"] == steps
        )

    def budget_by_stopping(self) -> Check:
        steps = self._steps()
        budget = steps * self._cost("fp32").joules / 2
        report = self._run(budget, steps)
        stopped = report["status"] == "budget_exhausted"
        return self._budget_check("a budget kept by stopping", report, budget, steps, stopped)

    def busy_watts(self) -> float:
        cost = self._cost("fp32")
        return cost.joules / cost.seconds

    def _cost(self, precision: str) -> StepCost:
        if not self._costs:
            self.precisions()
        return self._costs[precision]

    def _steps(self) -> int:
        return max(100, round(6 * self._seconds / self._cost("fp32").seconds))

    def _measure_precisions(self, compiled: bool) -> tuple[dict[str, StepCost], dict[str, str]]:
        work, switch = SmallTransformer(self._device), PrecisionSwitch()
        gpu = simulated.attach(self._harness.settings, 0)
        switch.begin(PRECISIONS, simulated=gpu is not None)
        switch.wrap(work.model)
        if compiled:
            work.forward = torch.compile(work.model)
        offered, refusals = switch.offer()

        def step() -> Any:
            loss = work.finished_step()
            if gpu:
                gpu.end_step(switch.current)
                time.sleep(max(0.0, gpu.record().finish - shared_clock()))
            return loss

        costs = {}
        with ExitStack() as cleanup:
            gpu_joules = cleanup.enter_context(self._harness.meter(gpu.ref if gpu else None))
            cleanup.callback(switch.switch, None, offered)
            if gpu:
                cleanup.callback(gpu.close)
            for name in offered:
                switch.switch(name, offered)
                loss = [step() for _ in range(WARM_UP_STEPS)][-1]
                before = gpu_joules()
                steps, seconds = _repeat(step, self._seconds)
                joules = (gpu_joules() - before) / steps
                costs[name] = StepCost(
                    seconds / steps, joules, float(loss), work.computes_in_bf16()
                )
        return costs, refusals

    def _run(self, budget_joules: float, steps: int, **settings: Any) -> dict[str, Any]:
        work = SmallTransformer(self._device)
        work.finished_step()
        settings |= {"budget": f"{budget_joules} J", "total_steps": steps}
        with self._harness.monitor(**settings) as monitor:
            monitor.wrap(work.model)
            while monitor.steps < steps and not monitor.should_stop:
                monitor.step(work.token_count, work.finished_step())  # both on the device
            monitor.stop()
            report = monitor.summary()
        if report["tokens"] != report["steps"] * int(work.token_count):
            raise ValueError(f"{report['tokens']} tokens were counted in {report['steps']} steps")
        return report

    @staticmethod
    def _budget_check(
        name: str, report: dict[str, Any], budget: float, steps: int, kept: bool
    ) -> Check:
        joules = report["energy"]["gpu_joules"] or 0.0
        text = (
            f"{report['steps']} of {steps} steps, with {joules / budget:.1%} of "
            f"{format_energy(budget)}"
        )
        figures = {"steps": report["steps"], "budget_used_ratio": joules / budget}
        return Check(name, kept and 0 < joules <= budget, text, figures)
