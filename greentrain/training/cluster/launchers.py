"""What a launcher's variables say: which of how many processes this one is."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class LauncherRank(NamedTuple):
    rank: int
    size: int
    rank_variable: str
    size_variable: str


def launcher_rank(environ: Mapping[str, str] = os.environ) -> LauncherRank | None:
    for rank_variable, size_variable in _launchers(environ):
        rank, size = env_int(rank_variable, environ), env_int(size_variable, environ)
        if rank is not None and size is not None:
            return LauncherRank(rank, size, rank_variable, size_variable)
    return None


def multi_process_variable() -> str | None:
    """A variable which says that there are several processes, even if not which one this is."""
    if found := launcher_rank():
        return found.size_variable if found.size > 1 else None
    # An elastic job's PET_NNODES is a range, such as 2:4.
    names = (*(size for _, size in _launchers(os.environ)), "PALS_LOCAL_SIZE")
    most = {name: os.environ.get(name, "").rpartition(":")[2] for name in names}
    return next((name for name in names if most[name].isdecimal() and int(most[name]) > 1), None)


def env_int(variable: str, environ: Mapping[str, str] = os.environ) -> int | None:
    text = environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _launchers(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The variables for rank and size. Launchers nest (srun torchrun): the innermost is first."""
    if "LOCAL_RANK" in environ:
        yield "RANK", "WORLD_SIZE"
    yield "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"
    # Outside torchrun, Kubeflow's RANK counts pods, while its WORLD_SIZE counts processes.
    yield "PET_NODE_RANK", "PET_NNODES"
    yield "RANK", "WORLD_SIZE"
    in_shell = _in_srun_shell(environ)
    if not in_shell or "MPI_LOCALRANKID" in environ:  # srun --mpi=pmi2 sets these too
        yield "PMI_RANK", "PMI_SIZE"
    yield "PALS_RANKID", "PMI_SIZE"
    yield "FLUX_TASK_RANK", "FLUX_JOB_SIZE"
    yield "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"
    if not in_shell:
        # Not SLURM_NTASKS, which is also set in a batch script that runs a single process.
        yield "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"


def _in_srun_shell(environ: Mapping[str, str]) -> bool:
    """Whether this was typed into the shell of `srun --pty`, whose other tasks do not run it."""
    if "SLURM_PTY_PORT" not in environ or env_int("SLURM_PROCID", environ):
        return False
    import psutil

    # The tasks of an srun inside that shell inherit the variable, but have no terminal.
    # A task that runs a script has one, but only a shell for typing makes new process groups.
    try:
        task = psutil.Process(int(environ["SLURM_TASK_PID"]))
        return task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
    except (KeyError, ValueError, OSError, psutil.Error):
        return True
