"""Follows the cooldown that the wrapper has put in the shared file."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from . import shared

_SCALE_DIGITS = 9  # so that a knot that is added on the line changes no rate


class CommandAnnealer:
    """Owns the scaling of a worker's rates, and the step at which its state is saved."""

    def __init__(self, file: shared.SharedFile, worker: shared.Worker) -> None:
        self._scale, self._saved_step = 1.0, 0
        kind = shared.borrowed("training/annealing/scaling")["RateScaler"]
        self.scaler: Any = kind(lambda: self._scale, lambda: suppress(Exception))
        self._file, self._worker = file, worker

    def begin_step(self) -> bool:
        """Returns whether the state is to be saved first."""
        self.scaler.put_back()
        step, was_cooling = self._worker.begun, self._scale < 1
        line = _line_at(self._file, step)
        self._scale = 1.0 if self._worker.has_monitor else _scale_at(line, step)
        saves = self._saved_step < line.save_step < step and not was_cooling
        if saves:
            self._saved_step = step
        return bool(saves)


def _line_at(file: shared.SharedFile, step: int) -> shared.CooldownLine:
    while (version := file.cooldown_version) % 2 and file.is_alive(shared.WRAPPER):
        time.sleep(0.0001)
    newest = file.cooldown_line(version)
    return newest if step >= newest.first_step else file.cooldown_line(version - 2)


def _scale_at(line: shared.CooldownLine, step: int) -> float:
    if not line.knots:
        return 1.0
    interpolate = shared.borrowed("core/numeric")["interpolate"]
    scale: float = interpolate(step, line.steps[: line.knots], line.scales[: line.knots])
    return round(scale, _SCALE_DIGITS)
