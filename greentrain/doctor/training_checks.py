"""The checks that train a model: of throughput, precisions, budgets and a trainer."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from greentrain.core.formatting import format_energy, format_number
from greentrain.doctor.findings import Check
from greentrain.doctor.harness import Harness
from greentrain.doctor.overhead import check_overhead
from greentrain.doctor.queue_checks import WARM_UP_STEPS, QueueCheck, captured
from greentrain.doctor.workload import SmallTransformer, wait_for
from greentrain.hardware import simulated
from greentrain.hardware.sensor import explain
from greentrain.hardware.simulated_gpu import shared_clock
from greentrain.training.precision import PrecisionSwitch

PRECISIONS = ("fp32", "tf32", "bf16", "fp8")
_SIMULATED = "a simulated GPU runs only under a monitor"


class StepCost(NamedTuple):
    seconds: float
    joules: float
    loss: float
    follows: bool  # whether the model really computed in that precision
    loss_gap: float | None = None  # share by which FP8 raised the loss of the same batches


def _repeat(step: Callable[[], object], seconds: float) -> tuple[int, float]:
    """The number of steps that fit, and the seconds of one."""
    began, steps = time.monotonic(), 0
    while not steps or time.monotonic() - began < seconds:
        step()
        steps += 1
    return steps, (time.monotonic() - began) / steps


class TrainingChecks:
    """Each check takes its name. The budgets are sized from the first measured cost of a step."""

    def __init__(self, harness: Harness, backend: str) -> None:
        self._harness, self._backend, self._seconds = harness, backend, harness.seconds
        self._device = torch.device(backend)
        self._costs: dict[str, StepCost] = {}

    def run_all(self, *, compiled: bool) -> Iterator[Check]:
        checks: dict[str, Callable[[str], Check]] = {
            # First, since a GPU in exclusive mode takes no other process once this one has used it.
            "throughput with greentrain": self._overhead,
            "a step by precision, eager": self.precisions,
            "a step by precision, compiled": partial(self.precisions, compiled=True),
            "a budget kept by precision": self._budget_by_precision,
            "a budget kept by stopping": self._budget_by_stopping,
            "a loop that never waits, eager": self._never_waiting,
            "a loop that never waits, under CUDA graphs": partial(self._never_waiting, graph=True),
            "a Transformers run": self._trainer,
        }
        if not compiled:
            del checks["a step by precision, compiled"]
        for name, check in checks.items():
            try:
                yield check(name)
            except Exception as error:
                yield Check(name, False, explain(error))

    def precisions(self, name: str, *, compiled: bool = False) -> Check:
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
        astray = [name for name, cost in costs.items() if not cost.follows]
        parts += [f"the model did not follow the switch to {name}" for name in astray]
        figures = {f"{name}_step_joules": cost.joules for name, cost in costs.items()}
        figures |= {f"{name}_step_seconds": cost.seconds for name, cost in costs.items()}
        if "fp8" in costs and (gap := costs["fp8"].loss_gap) is not None:
            parts.append(f"fp8 changes the loss by an estimated {gap:+.2%}")
            figures["fp8_loss_gap_ratio"] = gap
        passed = learns and not astray and all(cost.joules > 0 for cost in costs.values())
        return Check(name, passed, "; ".join(parts), figures)

    def _budget_by_precision(self, name: str) -> Check:
        full, cheapest = self._fp32_cost().joules, min(c.joules for c in self._costs.values())
        if cheapest > 0.8 * full:
            return Check(name, None, "no lower precision saves a fifth of a step's energy here")
        return self._budget_check(name, (full + cheapest) / 2, list(self._costs))

    def _budget_by_stopping(self, name: str) -> Check:
        return self._budget_check(name, self._fp32_cost().joules / 2, None)

    def _overhead(self, name: str) -> Check:
        if self._backend == "cpu":
            return Check(name, None, _SIMULATED)
        ranks = min(2, getattr(torch, self._backend).device_count())
        return check_overhead(name, self._harness, self._backend, ranks)

    def _never_waiting(self, name: str, graph: bool = False) -> Check:
        if self._backend == "cpu":
            return Check(name, None, _SIMULATED)
        if graph and self._backend != "cuda":
            return Check(name, None, "this GPU has no CUDA graphs")
        work, module = SmallTransformer(self._device), getattr(torch, self._backend)
        step = captured(work.step, module) if graph else work.step
        return QueueCheck(self._harness, module, step, work.token_count).run(name)

    def _trainer(self, name: str) -> Check:
        if not (find_spec("transformers") and find_spec("accelerate")):
            return Check(name, None, "needs `pip install greentrain[transformers]`")
        from greentrain.doctor.trainer_check import check_trainer

        cost = self._fp32_cost()
        joules = 4 * self._seconds * cost.joules / cost.seconds
        return check_trainer(name, self._harness, self._device, joules)

    def _fp32_cost(self) -> StepCost:
        if not self._costs:
            self._costs, _ = self._measure_precisions(compiled=False)
        return self._costs["fp32"]

    def _measure_precisions(self, compiled: bool) -> tuple[dict[str, StepCost], dict[str, str]]:
        work, switch = SmallTransformer(self._device), PrecisionSwitch()
        gpu = simulated.attach(self._harness.settings, 0)
        switch.begin(PRECISIONS, simulated=gpu or False)
        switch.wrap(work.model, PRECISIONS)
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
                switch.loss_gap(0, loss)
                before = gpu_joules()
                steps, step_seconds = _repeat(step, self._seconds)
                joules = (gpu_joules() - before) / steps
                switch.loss_gap(steps, loss)
                wait_for(self._device)  # the totals arrive from the GPU only now
                gap = switch.loss_gap(steps, None)
                follows = work.computes_in_bf16() == (name in ("bf16", "fp8"))
                follows &= name != "fp8" or bool(gap and gap.rise)
                ratio = gap.rise / gap.loss if gap else None
                costs[name] = StepCost(step_seconds, joules, float(loss), follows, ratio)
        return costs, refusals

    def _budget_check(self, name: str, step_joules: float, precisions: list[str] | None) -> Check:
        """On `step_joules` a step, a run must finish by its `precisions`, or stop without any."""
        steps = max(100, round(6 * self._seconds / self._fp32_cost().seconds))
        budget, work = steps * step_joules, SmallTransformer(self._device)
        work.finished_step()
        goal = {"budget": f"{budget} J", "total_steps": steps, "precisions": precisions}
        with self._harness.monitor(**goal) as monitor:
            monitor.wrap(work.model)
            while monitor.steps < steps and not monitor.should_stop:
                monitor.step(work.token_count, work.finished_step())  # both on the device
            monitor.stop()
            report = monitor.summary()
        done, used = report["steps"], (report["energy"]["gpu_joules"] or 0.0) / budget
        if report["tokens"] != done * int(work.token_count):
            raise ValueError(f"{report['tokens']} tokens were counted in {done} steps")
        switched = any(action["kind"] == "precision" for action in report["actions"])
        kept = switched and done == steps if precisions else report["status"] == "budget_exhausted"
        text = f"{done} of {steps} steps, with {used:.1%} of {format_energy(budget)}"
        return Check(name, kept and 0 < used <= 1, text, {"steps": done, "budget_used_ratio": used})
