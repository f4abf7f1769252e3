"""A job of Hydra's multirun. One that was cut off returns NaN to the sweeper."""

from __future__ import annotations

import math
import sys
from collections import Counter
from numbers import Real
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback

from greentrain.sweeps.trial import Trial, calling, sweep_ending


def find() -> Trial | None:
    scope = calling("hydra.core.utils", "run_job")
    if scope is None or scope["job_subdir_key"] is None:  # a single run has no subfolder
        return None
    callbacks, hydra = scope["callbacks"].callbacks, scope["config"].hydra
    if not (callbacks and isinstance(callbacks[0], _JobEnds)):
        callbacks.insert(0, _JobEnds())  # a job's end goes to the callbacks in reverse order
    ends: _JobEnds = callbacks[0]
    if ends.trial is None:
        folder, overrides = Path(hydra.runtime.cwd, hydra.sweep.dir), scope["overrides"]
        if folder.is_relative_to(hydra.runtime.cwd):
            folder = folder.relative_to(hydra.runtime.cwd)
        pairs = (text.lstrip("+").partition("=") for text in overrides)
        parameters = {name: value for name, _, value in pairs}
        sweep = "-".join(folder.parts[-2:]).lstrip("/-") or hydra.job.name
        # A sweep that is launched again may have another folder, and number its jobs otherwise.
        ends.seen[key := repr(sorted(overrides))] += 1
        ends.trial = Trial(sweep, str(hydra.job.num), parameters, f"{key} {ends.seen[key]}")
    return ends.trial


class _JobEnds(Callback):  # type: ignore[misc]
    """Joins the sweep's callbacks at the first start of a Monitor."""

    def __init__(self) -> None:
        self.trial: Trial | None = None
        self.seen: Counter[str] = Counter()  # a sweeper may try the same overrides twice
        self._finished = 0
        self._scores: list[tuple[float, str]] = []

    def on_job_end(self, config: Any, job_return: Any, **kwargs: Any) -> None:
        trial, self.trial = self.trial, None
        if trial is None:
            return
        has_failed, value = job_return.status.name == "FAILED", job_return._return_value
        if (cut := trial.cut()) is None:
            self._finished += not has_failed
            if isinstance(value, Real) and math.isfinite(value):
                self._scores.append((float(value), trial.number))
            return
        job_return.status = type(job_return.status).COMPLETED
        job_return.return_value = [math.nan] * len(value) if _is_several(value) else math.nan
        text = trial.ending(cut, value if has_failed else None)
        # Other launchers run jobs side by side, and would end those in mid-step.
        launching = calling("hydra._internal.core_plugins.basic_launcher", "launch")
        if not (cut.ends_sweep and launching):
            trial.warn(text)
            return
        trial.warn(f"{text} {sweep_ending(self._finished, self._best(config))}")
        for earlier in launching["runs"]:
            if earlier.status.name == "FAILED":  # Hydra reports it only after the last job
                sys.excepthook(type(error := earlier._return_value), error, error.__traceback__)
                raise SystemExit(1)
        raise SystemExit(0)

    def _best(self, config: Any) -> str | None:
        """Hydra's own sweeper has no direction, so the message says which was taken."""
        if not self._scores:
            return None
        is_highest = str(config.hydra.sweeper.get("direction")).endswith("maximize")
        score, number = max(self._scores) if is_highest else min(self._scores)
        return f"trial {number} returned the {'highest' if is_highest else 'lowest'}, {score:.6g}"


def _is_several(value: object) -> bool:
    return isinstance(value, list | tuple)
