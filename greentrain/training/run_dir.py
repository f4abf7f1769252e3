"""Rank 0's part of a start: choose the run directory, and open the next attempt in it."""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from greentrain.agent.protocol import Earlier
from greentrain.errors import SettingError, StartError
from greentrain.ledger import layout
from greentrain.ledger.attempts import History, read_history
from greentrain.ledger.reader import is_live
from greentrain.ledger.records import FORMAT, Header
from greentrain.processes import machine_id
from greentrain.settings import Settings
from greentrain.training import handover
from greentrain.training.scheduler import BatchJob, batch_job
from greentrain.training.world import World
from greentrain.version import __version__

DEFAULT_PARENT = "greentrain-runs"
# After a restart, the last attempt's agent may still be putting its caps back.
_HANDOVER_SECONDS = 8.0


class OpenAttempt(Struct, frozen=True):
    run_dir: Path
    header: Header
    earlier: Earlier
    created: tuple[Path, ...]  # folders made for it, innermost first
    takes_over: bool  # it carries on the attempt that `greentrain run` began

    def abandon(self) -> None:
        """Remove what was made for it, unless something has been recorded there."""
        for folder in self.created:
            with suppress(OSError):
                folder.rmdir()


def open_attempt(
    settings: Settings, world: World, node: str, restarted_run: Path | None
) -> OpenAttempt:
    """`restarted_run` is the run of the processes that a launcher has just replaced, if any."""
    job, run_dir = batch_job(), settings.run_dir or Path(DEFAULT_PARENT).absolute()
    try:
        run_dir = settings.run_dir or _default_run_dir(settings, job, restarted_run)
        wrapper = handover.take(run_dir, world)
        history = _settled_history(run_dir)
        # An attempt has one lead node, so it can only be carried on from the same one.
        takes_over = wrapper is not None and wrapper.node == node
        number = max(layout.attempt_numbers(run_dir), default=0) + (not takes_over)
        folder = layout.attempt_dir(run_dir, number)
        created = tuple(path for path in (folder, *folder.parents) if not path.exists())
        run_dir.mkdir(parents=True, exist_ok=True)
        folder.mkdir(exist_ok=takes_over)
    except OSError as error:
        raise unusable(run_dir, error) from None
    last = history.header if history else None
    header = Header(
        time=time.time(),
        format=FORMAT,
        version=__version__,
        run_id=last.run_id if last else os.urandom(6).hex(),
        name=settings.name or (last.name if last else run_dir.name),
        project=settings.project or (last.project if last else None),
        run_started=last.run_started if last else time.time(),
        attempt=number,
        node="",
        world_size=world.size,
        wrapper=world.wrapper,
        job_id=job.id,
        restart_count=job.restart_count,
        time_limit=_time_limit(settings, job, last if takes_over else None),
        first_step=history.steps if history else 0,
        first_tokens=history.tokens if history else 0.0,
        pue=settings.pue,
        settings=settings.public(),
    )
    return OpenAttempt(run_dir, header, _earlier(history), created, takes_over)


def _time_limit(settings: Settings, job: BatchJob, wrapper: Header | None) -> float | None:
    if settings.time_limit is None:
        return job.end_time
    return settings.time_limit.unix_time(wrapper.time if wrapper else time.time())


def _earlier(history: History | None) -> Earlier:
    if history is None:
        return Earlier()
    if history.lead is None:
        return Earlier(history.runs)
    return Earlier(history.runs, history.lead.memory, history.lead.action_counts)


def unusable(run_dir: Path, error: OSError) -> SettingError:
    is_file = isinstance(error, FileExistsError | NotADirectoryError)
    cause = "a file is in the way" if is_file and not run_dir.is_dir() else error.strerror
    return SettingError(
        f"run_dir: cannot record to {run_dir}: {cause}. Choose a folder that you can write to"
    )


def _default_run_dir(settings: Settings, job: BatchJob, restarted_run: Path | None) -> Path:
    history = restarted_run and _settled_history(restarted_run)
    if restarted_run and history and _is_unfinished(history, settings, is_newest=True):
        return restarted_run
    parent, stem = Path(DEFAULT_PARENT).absolute(), layout.file_stem(settings.name or "run")
    if job.id is None:
        return parent / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    stem += f"-job{layout.file_stem(job.id)}"
    if settings.standalone and job.task is not None:
        stem += f"-task{job.task}"
    parent.mkdir(exist_ok=True)
    number = 0
    while True:
        number += 1
        run_dir, is_newest = (
            parent / f"{stem}-{number}",
            not (parent / f"{stem}-{number + 1}").exists(),
        )
        history = read_history(run_dir)
        requeued = history and _was_requeued(history, settings, job)
        if history and requeued and _is_unfinished(history, settings, is_newest):
            return run_dir
        with suppress(FileExistsError):  # another process of the same job may be choosing too
            run_dir.mkdir()
            return run_dir


def _is_unfinished(history: History, settings: Settings, is_newest: bool) -> bool:
    """A run may also have left cleanly, after a signal and a checkpoint."""
    if history.status != "completed":
        return True
    recorded = history.header.settings
    totals = Settings.parse({key: recorded[key] for key in recorded if key.startswith("total_")})
    if totals.total_steps is None and totals.total_tokens is None:
        return is_newest and recorded == settings.public()
    return history.steps < (totals.total_steps or math.inf) and history.tokens < (
        totals.total_tokens or math.inf
    )


def _was_requeued(history: History, settings: Settings, job: BatchJob) -> bool:
    """As against an earlier trial of the same job, whose spending must not be inherited."""
    if job.restart_count is None:
        return history.status == "interrupted" and history.header.settings == settings.public()
    return (history.header.restart_count or 0) < job.restart_count


def _settled_history(run_dir: Path) -> History | None:
    """The run's history, once nothing writes to it any more."""
    first = history = read_history(run_dir)
    give_up = time.monotonic() + _HANDOVER_SECONDS
    while first and history and (live := [item for item in history.snapshots if is_live(item)]):
        if time.monotonic() > give_up:
            # A process on another machine shows that it lives only by writing.
            if history.snapshots == first.snapshots and live[0].machine != machine_id():
                break
            raise StartError(
                f"run_dir: {run_dir} is in use by a run that is still going on "
                f"{live[0].header.node}. Stop that run, or choose another folder"
            )
        time.sleep(0.1)
        history = read_history(run_dir)
    return history
