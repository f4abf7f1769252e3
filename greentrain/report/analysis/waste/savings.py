"""What each remedy would save. Each draws on a part of the run that no other is promised."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from greentrain.control.types import CHECKPOINT_PHASE
from greentrain.core.gpus import SPEEDUPS, find_gpu
from greentrain.core.units import HOUR
from greentrain.report.analysis.meters import derived_basis
from greentrain.report.analysis.waste.breakdown import RunParts, Stretch
from greentrain.report.model import Report, Waste, WasteKind

# A run that is shorter than this is a trial. So is one of a few steps, unless they take long.
TRIAL_SECONDS = 30.0
TRIAL_STEPS, TRIAL_STEPS_SECONDS = 20, 600.0
# The least that is worth a line, as a share of the run's energy and in seconds. More is asked of
# what every run needs some of.
_LEAST: dict[WasteKind, tuple[float, float]] = {
    "stalls": (0.0, 0.0),
    "unused_gpus": (0.0, 0.0),
    "repeated": (0.005, 5.0),
    "data": (0.02, 5.0),
    "start_up": (0.05, 20.0),
    "checkpoint": (0.05, 5.0),
    "eval": (0.05, 5.0),
    "precision": (0.05, 5.0),
    "phase": (0.1, 5.0),
    "mfu": (0.1, 5.0),
}
_ROUTINE_PHASES: dict[str, WasteKind] = {CHECKPOINT_PHASE: "checkpoint", "eval": "eval"}
PHASE_SHARE = 0.01  # of the steps' time, to which a phase's visits are thinned
LONGEST_INTERVAL_SECONDS = 4 * HOUR  # between two of them, since a failure loses all since the last
# MosaicML's 142 published FSDP runs in bf16 reach an MFU of 26% to 64%.
REACHABLE_MFU, LOW_MFU = 0.3, 0.15
_LEAST_MFU = 0.001  # below it, the model is a toy or its tokens are miscounted
_COMPUTE_BOUND_MFU = 0.5
_BUSY_SHARE = 0.9  # of its cap, which a GPU draws when it is well fed


def with_waste(report: Report, parts: RunParts) -> Report:
    """The largest comes first."""
    total, pue = report.energy.it_joules, report.energy.pue
    if not total:
        return report
    is_trial = parts.seconds < TRIAL_SECONDS or (
        report.steps_counted and parts.steps < TRIAL_STEPS and parts.seconds < TRIAL_STEPS_SECONDS
    )
    finder = _Finder(report, parts, total, pue)
    found = finder.stalls() if is_trial else finder.everything()
    if finder.idle_meters:
        # Beside a GPU that does nothing, those that work only seem to stand out.
        balance = report.balance and replace(report.balance, stragglers=[])
        report = replace(report, balance=balance, outliers=[])
    return replace(report, waste=sorted(found, key=lambda waste: -waste.joules))


class _Finder:
    """Owns `work`, the steps' own time and energy, which shrinks by each remedy that it finds."""

    def __init__(self, report: Report, parts: RunParts, total: float, pue: float) -> None:
        self._report, self._parts, self._total, self._pue = report, parts, total, pue
        self._work = parts.work
        self._again = Stretch()  # the steps that were done twice
        if report.repeated and parts.steps:
            self._again = parts.work * min(1.0, report.repeated.steps / parts.steps)
        unused = set(parts.unused_gpus)
        self._gpus = [gpu for gpu in report.devices if (gpu.node, gpu.uuid) not in unused]
        self.idle_meters = len(report.devices) - len(self._gpus)
        self._model = find_gpu(self._gpus[0].name) if self._gpus else None
        self._precision = parts.computing.precision if parts.computing else None
        # Meters outnumber the GPUs of one attempt if a resume came to other nodes.
        each = self._gpus[0].torch_devices if self._gpus else 0
        self._devices = report.gpus - each * self.idle_meters
        self._packages = self._devices / each * self._gpus[0].share if each else 0.0

    def everything(self) -> Iterator[Waste]:
        parts = self._parts
        yield from self.stalls()
        yield from self._offer("start_up", parts.start_up, parts.start_up, count=parts.starts)
        yield from self._offer("data", parts.data, parts.data, estimated=True)
        if parts.unused_gpus:
            yield from self._unused_gpus()
        for name in parts.phases:
            yield from self._phase(name)
        yield from self._repeated()
        # A run that has tried to leave fp32 has measured what that does, and has no one peak.
        has_switched = any(action.kind == "precision" for action in self._report.actions)
        is_mixed = has_switched and self._precision not in ("bf16", "fp16")
        if self._work.seconds and self._work.gpu_joules and self._gpus and not is_mixed:
            mfu = self._mfu()
            yield from self._lower_precision(mfu)
            yield from self._low_mfu(mfu)

    def stalls(self) -> Iterator[Waste]:
        stalls = self._parts.stalls
        return self._offer("stalls", stalls, stalls, count=len(self._report.stalls))

    def _unused_gpus(self) -> Iterator[Waste]:
        parts = self._parts
        return self._offer(
            "unused_gpus",
            parts.unused,
            parts.unused,
            count=len(parts.unused_gpus),
            gpus=[name for _, name in parts.unused_gpus],
            uncounted_joules=parts.uncounted_joules * self._pue,
        )

    def _phase(self, name: str) -> Iterator[Waste]:
        """Visit it less often. Rarer checkpoints mean more steps done again, if any were."""
        parts, kind = self._parts, _ROUTINE_PHASES.get(name, "phase")
        spent, visits = parts.phases[name], parts.visits[name]
        if not (spent.seconds and visits and parts.steps):
            return
        fitted = name in parts.corrections
        offer = partial(self._offer, kind, spent=spent, estimated=fitted, name=name, count=visits)
        if kind == "phase" and visits <= max(1, parts.starts):
            yield from offer(spent)
            return
        lost = self._again if kind == "checkpoint" else Stretch()
        kept = max(
            1.0,
            visits * PHASE_SHARE * parts.work.seconds / spent.seconds,
            parts.work.seconds / LONGEST_INTERVAL_SECONDS,
            visits * math.sqrt(lost.joules / (spent.joules or math.inf)),  # the sum's least
        )
        every = _round_down(parts.steps / kept)
        if (rarer := visits * every / parts.steps) > 1:
            saved = spent * (1 - 1 / rarer) - lost * (rarer - 1)
            yield from offer(saved, every_steps=every)

    def _repeated(self) -> Iterator[Waste]:
        """Checkpoints twice as often halve the steps that are lost, and cost twice as much."""
        saved = self._again * 0.5 - self._parts.phases.get(CHECKPOINT_PHASE, Stretch())
        steps = self._report.repeated.steps if self._report.repeated else 0
        for waste in self._offer("repeated", saved, self._again, estimated=True, count=steps):
            self._work -= self._again * 0.5
            yield waste

    def _mfu(self) -> float | None:
        """Of the steps alone, on the GPUs in use, against the peak of their precision."""
        work = self._report.throughput
        precision = self._precision or work.mfu_precision
        if not (self._model and work.flops and work.processed_tokens and self._devices > 0):
            return None
        flops = work.flops * self._parts.tokens / work.processed_tokens
        peak = self._model.peak_flops(precision)
        if precision == "tf32":  # a GPU may ignore the flag
            peak = peak or self._model.peak_flops("fp32")
        return flops / (self._parts.work.seconds * self._devices * peak) if peak else None

    def _busy_watts(self) -> float | None:
        cap = self._gpus[0].found_cap_watts or (self._model and self._model.limit_watts)
        return _BUSY_SHARE * cap * self._packages if cap else None

    def _lower_precision(self, mfu: float | None) -> Iterator[Waste]:
        """bf16 speeds up only the share of a step in which the GPUs compute."""
        seen, model, work = self._parts.computing, self._model, self._work
        precision, busy, idle = self._precision, self._busy_watts(), self._parts.idle_watts
        if not (seen and seen.has_bf16 and precision in ("fp32", "tf32") and busy and busy > idle):
            return
        # A GPU that is not known may be a desktop's, whose bf16 is only twice its fp32.
        speedup = SPEEDUPS["bf16"] / SPEEDUPS[precision if model else "tf32"]
        if model:
            own = model.peak_flops(precision) or model.peak_flops("fp32") or math.inf
            speedup = min(speedup, (model.peak_flops("bf16") or 0.0) / own)
        by_power = (work.gpu_joules / work.seconds - idle) / (busy - idle)
        share = min(1.0, by_power if mfu is None else mfu / _COMPUTE_BOUND_MFU)
        if speedup > 1 and share > 0:
            saved = work * (share * (1 - 1 / speedup))
            for waste in self._offer("precision", saved, work, estimated=True, name=precision):
                self._work -= saved
                yield waste

    def _low_mfu(self, mfu: float | None) -> Iterator[Waste]:
        """The same work in less time, on GPUs that then draw nearly their cap."""
        work, busy = self._work, self._busy_watts()
        if mfu is None or busy is None or not _LEAST_MFU <= mfu < LOW_MFU:
            return
        faster = work * (mfu / REACHABLE_MFU)
        better = Stretch(
            faster.seconds, max(faster.gpu_joules, busy * faster.seconds), faster.host_joules
        )
        # The GPUs alone may need more than before, which the hosts' saving has to pay for.
        saved = work - better - Stretch(0.0, 0.0, max(0.0, better.gpu_joules - work.gpu_joules))
        name = self._precision or self._report.throughput.mfu_precision
        yield from self._offer("mfu", saved, work, estimated=True, mfu=mfu, name=name)

    def _offer(
        self, kind: WasteKind, saved: Stretch, spent: Stretch, estimated: bool = False, **facts: Any
    ) -> Iterator[Waste]:
        """Nothing, if the saving is too small to be worth the reader's time."""
        (share, seconds), energy, pue = _LEAST[kind], self._report.energy, self._pue
        if saved.joules <= share * self._total or saved.seconds < seconds:
            return
        basis = energy.facility_basis if saved.host_joules or pue != 1 else energy.gpu_basis
        yield Waste(
            kind=kind,
            joules=saved.joules * pue,
            ratio=saved.joules / self._total,
            basis=derived_basis(basis) if estimated else basis,
            gpu_joules=saved.gpu_joules,
            host_joules=saved.host_joules,
            seconds=saved.seconds,
            spent_joules=spent.joules * pue,
            spent_seconds=spent.seconds,
            **facts,
        )


def _round_down(steps: float) -> int:
    """To two figures."""
    unit = 10 ** max(0, len(str(int(steps))) - 2)
    return max(1, int(steps // unit * unit))
