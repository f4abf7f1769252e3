"""The job's other ranks on this node, found without their help: they may never start a Monitor."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

from greentrain.hardware.interface import RankView
from greentrain.training.cluster.launchers import env_int, launcher_rank
from greentrain.training.gpu.devices import hardware_variables

# Equal in all processes of one launch. At least one differs in any other launch on the node.
_LAUNCH_VARIABLES = (
    *("MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "PALS_APID"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "FLUX_JOB_ID", "LSB_JOBID", "LSB_JOBINDEX", "PBS_JOBID"),
)


def find_neighbours(own: RankView, store_port: int | None) -> tuple[RankView, ...]:
    # These are the variables that each process was started with, not those that it has set since.
    environs: dict[int, Mapping[str, str]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid():
                environs[process.pid] = process.environ()
    mine = environs.pop(own.pid, {})
    names = (*_LAUNCH_VARIABLES, "MASTER_ADDR", "GREENTRAIN_NODE_NAME")
    alike = {
        pid: environ
        for pid, environ in environs.items()
        if all(environ.get(name) == mine.get(name) for name in names)
    }
    pids = _started_as_ranks(mine, alike) or _connected_to(store_port) & alike.keys()
    # A script that chooses its own GPUs here will have done so in the others too.
    variables_hold = hardware_variables(mine) == own.environ
    return tuple(
        RankView(
            pid, hardware_variables(alike[pid]) if variables_hold else {}, (), own.will_tell, True
        )
        for pid in sorted(pids)
    )


def _started_as_ranks(mine: Mapping[str, str], others: Mapping[int, Mapping[str, str]]) -> set[int]:
    """The oldest process of each other rank. The rest are its children."""
    place = launcher_rank(mine)
    if place is None or not any(name in mine for name in _LAUNCH_VARIABLES):
        return set()
    oldest: dict[int | None, tuple[float, int]] = {}
    for pid, environ in others.items():
        with suppress(psutil.Error):
            rank, age = env_int(place.rank_variable, environ), psutil.Process(pid).create_time()
            oldest[rank] = min((age, pid), oldest.get(rank, (age, pid)))
    return {pid for rank, (_, pid) in oldest.items() if rank not in (None, place.rank)}


def _connected_to(port: int | None) -> set[int]:
    """Ranks that the script has started itself have no variables, but use the same store."""
    with suppress(psutil.Error, OSError):
        links = [link for link in psutil.net_connections("tcp") if link.raddr[1:] == (port,)]
        own = {link.raddr for link in links if link.pid == os.getpid()}
        pids = {link.pid for link in links if link.pid and link.raddr in own}
        return pids - {parent.pid for parent in psutil.Process().parents()}
    return set()
