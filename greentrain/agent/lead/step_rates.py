"""How fast the job has been stepping in the last few seconds."""

from __future__ import annotations

from collections import deque

from msgspec.structs import replace

from greentrain.control.types import StepMark
from greentrain.ledger.records import JobState

_HUNG_AFTER_SECONDS = 60.0
_WINDOW_SECONDS = 3.0


class StepRates:
    def __init__(self, began: float) -> None:
        self._marks: deque[StepMark] = deque(maxlen=64)
        self._last_step_time = began

    def note(self, mark: StepMark, now: float) -> None:
        if not self._marks or mark.step > self._marks[-1].step:
            self._marks.append(mark)
            self._last_step_time = now

    def add_to(self, job: JobState) -> JobState:
        marks = self._marks
        while len(marks) > 2 and marks[-1].seconds - marks[1].seconds >= _WINDOW_SECONDS:
            marks.popleft()
        if len(marks) < 2 or (seconds := marks[-1].seconds - marks[0].seconds) <= 0:
            return job
        steps = marks[-1].step - marks[0].step
        if job.time - self._last_step_time > max(_HUNG_AFTER_SECONDS, 10 * seconds / steps):
            # A job that hangs must not look busy.
            tokens, samples = (0.0 if count else None for count in (job.tokens, job.samples))
            return replace(job, tokens_per_second=tokens, samples_per_second=samples)
        return replace(
            job,
            step_seconds=seconds / steps,
            step_joules=(marks[-1].joules - marks[0].joules) / steps,
            tokens_per_second=max(0.0, marks[-1].tokens - marks[0].tokens) / seconds or None,
            samples_per_second=max(0.0, marks[-1].samples - marks[0].samples) / seconds or None,
        )
