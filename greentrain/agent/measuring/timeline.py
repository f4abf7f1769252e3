"""Lays a rank's steps and phases over the node's energy samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from greentrain.agent.ipc.marks import Mark
from greentrain.agent.ipc.protocol import NodeMark
from greentrain.core.energy import Energy, PhaseTotal

MAX_PHASES = 32
# Counters tick about ten times a second. One that stands still for longer is taken at its word.
_LONGEST_TICK_SECONDS = 0.5
_MAX_SAMPLES = 4096
_INNER_STEPS = 3  # a phase that comes in this many steps in a row is a part of each


class Timeline:
    """Energy between two samples is spread evenly, so a step shorter than a tick gets its share.

    Every joule goes to exactly one named phase or to training.
    """

    def __init__(
        self, started: float, now: float, energy: Energy, phases: dict[str, PhaseTotal]
    ) -> None:
        self._started = started
        self._samples = deque([(now, energy)], maxlen=_MAX_SAMPLES)  # since before the cursor
        self._cursor = (now, energy)  # all before this has been shared out
        self._waiting: deque[Mark] = deque()
        self._stepping: set[str] = set()
        self._streaks: dict[str, tuple[int, int]] = {}  # its latest step, and how many in a row
        self.phase: str | None = None
        self.phases = dict(phases)
        self.mark = NodeMark()
        self.step_seconds: float | None = None
        self.step_energy: Energy | None = None

    @property
    def overheads(self) -> dict[str, PhaseTotal]:
        """The phases apart from training.

        One in which steps end, or that comes in every step, is training by another name.
        """
        return {name: total for name, total in self.phases.items() if name not in self._stepping}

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
        due = []
        while self._waiting and (final or self._waiting[0].monotonic <= now):
            due.append(self._waiting.popleft())
        for index, mark in enumerate(due):
            phase = self._phase_name(mark)
            # Only changes of phase and the newest steps matter, however fast the steps come.
            if phase != self.phase or index >= len(due) - 4:
                self._advance(min(now, mark.monotonic))
                self._apply(mark, phase)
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
        energy = self._energy_at(time)
        if self.phase is not None:
            total = self.phases[self.phase]
            self.phases[self.phase] = PhaseTotal(
                total.count, total.seconds + time - then, total.energy + energy.minus(before)
            )
        self._cursor = (time, energy)

    def _apply(self, mark: Mark, phase: str | None) -> None:
        if mark.step > self.mark.step:
            if self.phase is not None and self.phase == phase:
                self._stepping.add(self.phase)
            self._stepping.update(n for n, (_, run) in self._streaks.items() if run >= _INNER_STEPS)
            time, energy = self._cursor
            seconds = time - self._started
            for total in self.overheads.values():
                seconds, energy = seconds - total.seconds, energy.minus(total.energy)
            earlier, self.mark = self.mark, NodeMark(mark.step, mark.tokens, seconds, energy)
            steps = mark.step - earlier.step
            self.step_seconds = (seconds - earlier.seconds) / steps
            self.step_energy = energy.minus(earlier.energy).times(1 / steps)
        if phase is not None and phase != self.phase:
            total = self.phases.get(phase, PhaseTotal())
            self.phases[phase] = PhaseTotal(total.count + 1, total.seconds, total.energy)
            step, run = self._streaks.get(phase, (-2, 0))
            self._streaks[phase] = mark.step, run + mark.step - step if mark.step <= step + 1 else 1
        self.phase = phase
