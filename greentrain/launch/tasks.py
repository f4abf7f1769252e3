"""Which of several `greentrain run` tasks this is, and how they reach each other."""

from __future__ import annotations

import os

from greentrain.core.errors import SettingError
from greentrain.ledger import layout
from greentrain.settings import Settings
from greentrain.training.cluster.folder_store import FolderStore
from greentrain.training.cluster.launchers import launcher_rank, multi_process_variable
from greentrain.training.cluster.scheduler import batch_job
from greentrain.training.cluster.store import LocalStore
from greentrain.training.cluster.world import World, rendezvous_folder
from greentrain.training.startup.attempt import unusable


def find_task(given: str | None, has_goal: bool = True) -> tuple[int, int]:
    """Rank and size, from `--task I/N` or from the launcher."""
    if given is not None:
        rank, _, size = given.partition("/")
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise SettingError(f"--task: {given!r} should look like 0/4, and count from 0")
        return int(rank), int(size)
    if place := launcher_rank():
        return place.rank, place.size
    if has_goal and "PALS_RANKID" in os.environ:
        raise SettingError(
            "PALS does not say how many tasks there are. Pass mpiexec's -n as in "
            "`mpiexec -n 8 --env PMI_SIZE=8 greentrain run ...`"
        )
    # A script that sets PET_NNODES for its own srun is still the only task.
    if has_goal and multi_process_variable() == "PET_NNODES" and batch_job().id is None:
        raise SettingError(
            f"PET_NNODES={os.environ['PET_NNODES']} does not say which pod this is, so each would "
            "get the whole budget. Pass --task I/N, or use a Monitor in the script"
        )
    return 0, 1


def task_world(settings: Settings, rank: int, size: int) -> World:
    if size == 1:
        return World(0, 1, LocalStore(), wrapper=True)
    if settings.steers and not (settings.run_dir or batch_job().id):
        raise SettingError("run_dir: several tasks need --run-dir, on a file system that all share")
    folder = rendezvous_folder(settings, layout.EXCHANGE)
    try:
        store = FolderStore(folder)
    except OSError as error:
        raise unusable(folder.parent, error) from None
    advice = (
        f"All {size} tasks must see {folder.parent}, or they cannot keep one budget. Put run_dir "
        "on a shared file system, or use a Monitor in the script, which needs none"
    )
    return World(rank, size, store, advice=advice, wrapper=True)
