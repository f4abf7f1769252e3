"""Which of several `greentrain run` tasks this is, and how they reach each other."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from greentrain.errors import SettingError
from greentrain.ledger import layout
from greentrain.settings import Settings
from greentrain.training.folder_store import FolderStore
from greentrain.training.run_dir import DEFAULT_PARENT, unusable
from greentrain.training.scheduler import batch_job
from greentrain.training.store import LocalStore
from greentrain.training.world import World

# Rank and size, innermost launcher first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PALS_RANKID", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def find_task(given: str | None) -> tuple[int, int]:
    """Rank and size, from `--task I/N` or from the launcher."""
    if given is not None:
        rank, _, size = given.partition("/")
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise SettingError(f"--task: {given!r} should look like 0/4, and count from 0")
        return int(rank), int(size)
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    if "PALS_RANKID" in os.environ:
        raise SettingError(
            "PALS does not say how many tasks there are. Pass mpiexec's -n as in "
            "`mpiexec -n 8 --env PMI_SIZE=8 greentrain run ...`"
        )
    return 0, 1


def exchange_folder(settings: Settings) -> Path:
    """Where the tasks meet: a place that all of them can name before they have spoken."""
    if settings.run_dir:
        return settings.run_dir / layout.EXCHANGE
    job = batch_job()
    if job.id is None:
        raise SettingError("run_dir: several tasks need --run-dir, on a file system that all share")
    step = layout.file_stem(f"{job.id}.{os.environ.get('SLURM_STEP_ID', 0)}")
    return Path(DEFAULT_PARENT).absolute() / f"{layout.EXCHANGE}-{step}"


def task_world(settings: Settings, rank: int, size: int) -> World:
    if size == 1:
        return World(0, 1, LocalStore(), wrapper=True)
    folder = exchange_folder(settings)
    try:
        store = FolderStore(folder)
    except OSError as error:
        raise unusable(folder.parent, error) from None
    advice = (
        f"All {size} tasks must see {folder.parent}, or they cannot keep one budget. Put run_dir "
        "on a shared file system, or use a Monitor in the script, which needs none"
    )
    return World(rank, size, store, advice=advice, wrapper=True)


def clear_exchange(settings: Settings) -> None:
    shutil.rmtree(exchange_folder(settings), ignore_errors=True)
