"""A job of Hydra's multirun. One that was cut off returns a score that cannot win."""

from __future__ import annotations

import math
import os
import sys
from collections import Counter
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, cast

from hydra.experimental.callback import Callback
from omegaconf import ListConfig, OmegaConf

from greentrain.sweeps.trial import Trial, calling, sweep_ending

_PLUGINS = "hydra._internal.core_plugins"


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
        launch, fixed = _read_launch(folder)
        if folder.is_relative_to(hydra.runtime.cwd):
            folder = folder.relative_to(hydra.runtime.cwd)
        pairs = (text.lstrip("+").partition("=") for text in overrides)
        parameters = {name: value for name, _, value in pairs}
        sweep = "-".join(folder.parts[-2:]).lstrip("/-") or hydra.job.name
        # A sweep that is launched again may have a larger budget, and number its jobs otherwise.
        swept = sorted(set(overrides) - set(fixed))
        ends.seen[key := repr(swept)] += 1
        ends.trial = Trial(sweep, str(hydra.job.num), parameters, f"{key} {ends.seen[key]}", launch)
        ends.trial.is_alone = not swept  # as where `--multirun` only submits one job to Slurm
    return ends.trial


def _read_launch(folder: Path) -> tuple[str, list[str]]:
    """A name for this launch of the sweep, which outlasts a requeue, and the overrides as typed."""
    with suppress(OSError):  # only Hydra's own sweeper leaves this file
        typed = OmegaConf.load(path := folder / "multirun.yaml").hydra.overrides.task
        return str(path.stat().st_mtime_ns), cast(list[str], OmegaConf.to_container(typed))
    return os.environ.get("SLURM_JOB_ID") or os.urandom(8).hex(), []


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
        job_return.return_value = no_score(value, config.hydra.sweeper.get("direction"))
        text = trial.ending(cut, value if has_failed else None)
        # An exit would end other launchers' jobs in mid-step, and lose other sweepers' results.
        launching = calling(f"{_PLUGINS}.basic_launcher", "launch")
        if not (cut.ends_sweep and launching and calling(f"{_PLUGINS}.basic_sweeper", "sweep")):
            trial.warn(text)
            return
        trial.warn(f"{text} {sweep_ending(self._finished, self._best())}")
        for earlier in launching["runs"]:
            if earlier.status.name == "FAILED":  # Hydra reports it only after the last job
                sys.excepthook(type(error := earlier._return_value), error, error.__traceback__)
                raise SystemExit(1)
        raise SystemExit(0)

    def _best(self) -> str | None:
        """Hydra's own sweeper has no direction, so the message says which was taken."""
        if not self._scores:
            return None
        score, number = min(self._scores)
        return f"trial {number} returned the lowest, {score:.6g}"


def no_score(value: object, direction: object) -> float | list[float]:
    """NaN, or the worst score for Optuna's sweeper, which has a direction and crashes on NaN."""
    if direction is None:
        return [math.nan] * len(value) if isinstance(value, list | tuple) else math.nan
    if isinstance(direction, ListConfig):
        return [_worst(one) for one in direction]
    return _worst(direction)


def _worst(direction: object) -> float:
    return -math.inf if str(direction).endswith("maximize") else math.inf
