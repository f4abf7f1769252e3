"""Lays a rank's steps and phases over the node's energy samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import pairwise

from greentrain.agent.ipc.marks import Mark
from greentrain.control.types import CHECKPOINT_PHASE, PhaseCost, StepMark
from greentrain.core.energy import Energy, PhaseTotal, Scope

MAX_PHASES = 32
# Counters tick about ten times a second. One that stands still for longer is taken at its word.
_LONGEST_TICK_SECONDS = 0.5
_MAX_SAMPLES = 4096
_INNER_STEPS = 3  # a phase that comes in this many steps in a row is a part of each


class Timeline:
    """Owns the division of a total: every joule goes to one named phase or to training.

    Energy between two samples is spread evenly, so a step shorter than a tick gets its share.
    `mark` and `overheads` are what the controller is told, and count only the joules in `scope`.
    """

    def __init__(
        self,
        started: float,
        now: float,
        energy: Energy,
        phases: dict[str, PhaseTotal],
        scope: Scope = "gpu",
        pue: float = 1.0,
    ) -> None:
        self._started, self._scope, self._pue = started, scope, pue
        self._samples = deque([(now, energy)], maxlen=_MAX_SAMPLES)  # since before the cursor
        self._cursor = (now, energy)  # all before this has been shared out
        self._waiting: deque[Mark] = deque()
        self._training_phases: set[str] = set()  # steps end in them, or they come in every step
        self._training_energy = Energy()  # up to `mark`
        self._streaks: dict[str, tuple[int, int]] = {}  # its latest step, and how many in a row
        self.phase: str | None = None
        self.phases = dict(phases)
        # By phase, its seconds, each weighted by the phase's share of the sample that it fell in.
        self.resolved_seconds: dict[str, float] = {}
        self._in_sample: dict[str, tuple[float, float]] = {}  # the latest's start, and its seconds
        self.mark = StepMark()
        self.start_up: PhaseTotal | None = None  # training up to the first step that was seen
        self.step_seconds: float | None = None
        self.step_energy: Energy | None = None

    @property
    def overheads(self) -> dict[str, PhaseCost]:
        """The phases that are not training by another name."""
        return {
            name: PhaseCost(
                total.count, total.seconds, total.energy.in_scope(self._scope, self._pue)
            )
            for name, total in self.phases.items()
            if name not in self._training_phases
        }

    @property
    def overhead_phase(self) -> str | None:
        """The phase in force, unless that is training."""
        return None if self.phase in self._training_phases else self.phase

    def is_apart(self, phase: bytes) -> bool:
        """Whether no step is expected in this phase. That holds for a save in every step too."""
        name = phase.decode(errors="ignore")
        return name == CHECKPOINT_PHASE or (bool(name) and name not in self._training_phases)

    def add(
        self,
        now: float,
        energy: Energy,
        marks: Iterable[Mark],
        final: bool = False,
        until: float | None = None,
    ) -> None:
        """Take the node's total at monotonic time `now`, and the marks passed since the last call.

        Later calls may still bring marks from `until` on.
        """
        self._waiting.extend(marks)
        then, before = self._samples[-1]
        between_ticks = energy.gpu_joules is not None and energy.gpu_joules == before.gpu_joules
        if between_ticks and now - then < _LONGEST_TICK_SECONDS and not final:
            return
        self._samples.append((now, energy))
        while self._waiting and (final or self._waiting[0].monotonic <= now):
            mark = self._waiting.popleft()
            self._advance(min(now, mark.monotonic))
            self._apply(mark)
        self._advance(now if until is None else min(now, until))

    def _phase_name(self, mark: Mark) -> str | None:
        name = mark.phase.decode(errors="ignore") or None
        return name if not name or name in self.phases or len(self.phases) < MAX_PHASES else "other"

    def _energy_at(self, time: float) -> Energy:
        samples = self._samples
        while len(samples) > 1 and samples[1][0] <= time:
            samples.popleft()
        if len(samples) == 1 or time <= samples[0][0]:
            return samples[0][1]
        (start, before), (end, after) = samples[0], samples[1]
        return before + after.minus(before).times((time - start) / (end - start))

    def _advance(self, time: float) -> None:
        then, before = self._cursor
        time = max(then, time)
        if self.phase is not None:
            self._resolve(self.phase, then, time)
        energy = self._energy_at(time)
        if self.phase is not None:
            total = self.phases[self.phase]
            self.phases[self.phase] = PhaseTotal(
                total.count, total.seconds + time - then, total.energy + energy.minus(before)
            )
        self._cursor = (time, energy)

    def _resolve(self, phase: str, since: float, until: float) -> None:
        for (start, _), (end, _) in pairwise(self._samples):
            if start >= until:
                break
            if (seconds := min(end, until) - max(start, since)) > 0:
                sample, before = self._in_sample.get(phase, (start, 0.0))
                before = before if sample == start else 0.0
                self._in_sample[phase] = start, before + seconds
                gain = ((before + seconds) ** 2 - before**2) / (end - start)
                self.resolved_seconds[phase] = self.resolved_seconds.get(phase, 0.0) + gain

    def _end_step(self, mark: Mark) -> None:
        inner = (name for name, (_, run) in self._streaks.items() if run >= _INNER_STEPS)
        self._training_phases.update(inner)
        time, energy = self._cursor
        seconds = time - self._started
        for name, total in self.phases.items():
            if name not in self._training_phases:
                seconds, energy = seconds - total.seconds, energy.minus(total.energy)
        steps = mark.step - self.mark.step
        self.step_seconds = (seconds - self.mark.seconds) / steps
        self.step_energy = energy.minus(self._training_energy).times(1 / steps)
        self._training_energy = energy
        self.start_up = self.start_up or PhaseTotal(mark.step, seconds, energy)
        self.mark = StepMark(
            mark.step, mark.tokens, seconds, energy.in_scope(self._scope, self._pue)
        )

    def _apply(self, mark: Mark) -> None:
        phase = self._phase_name(mark)
        if mark.step > self.mark.step:
            if phase is not None and phase == self.phase:
                self._training_phases.add(phase)
            self._end_step(mark)
        if phase is not None and phase != self.phase:
            total = self.phases.get(phase, PhaseTotal())
            self.phases[phase] = PhaseTotal(total.count + 1, total.seconds, total.energy)
            step, run = self._streaks.get(phase, (-2, 0))
            self._streaks[phase] = mark.step, run + mark.step - step if mark.step <= step + 1 else 1
        self.phase = phase
