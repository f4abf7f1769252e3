"""What a batch scheduler says about the job."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from greentrain.training.cluster.launchers import env_int

_ANSWER_SECONDS = 5.0
_NO_LIMIT_SECONDS = 2**31  # Flux prints the largest unsigned integer


class BatchJob(Struct, frozen=True):
    id: str | None = None
    restart_count: int | None = None  # None where the scheduler does not tell
    task: int | None = None
    end_time: Callable[[], float | None] = lambda: None  # Flux and LSF run a command for it


def batch_job() -> BatchJob:
    # Flux comes first, since it often runs inside another scheduler's job.
    if job_id := _flux_id():
        return BatchJob(job_id, 0, env_int("FLUX_TASK_RANK"), _flux_end)
    if job_id := os.environ.get("SLURM_JOB_ID", ""):
        restart_count, end = env_int("SLURM_RESTART_COUNT") or 0, env_int("SLURM_JOB_END_TIME")
        return BatchJob(job_id, restart_count, env_int("SLURM_PROCID"), lambda: end)
    if job_id := _lsf_id():
        task = env_int("JSM_NAMESPACE_RANK")
        return BatchJob(job_id, None, env_int("LSF_PM_TASKID") if task is None else task, _lsf_end)
    return BatchJob(os.environ.get("PBS_JOBID"), task=env_int("PALS_RANKID"))


def batch_account() -> str | None:
    """The project that the scheduler charges."""
    names = ("SLURM_JOB_ACCOUNT", "PBS_ACCOUNT", "LSB_PROJECT_NAME")
    return next(filter(None, map(os.environ.get, names)), None)


def _flux_id() -> str:
    """An id is unique only within its instance. A batch script has the instance's alone."""
    names = ("FLUX_ENCLOSING_ID", "FLUX_JOB_ID")
    job_id = ".".join(filter(None, map(os.environ.get, names)))
    if not job_id and "FLUX_URI" in os.environ:
        job_id = _output_of("flux", "getattr", "jobid")
    return job_id.replace("ƒ", "f")  # Flux reads both


def _flux_end() -> float | None:
    now, left = time.time(), _output_of("flux", "job", "timeleft")
    return now + int(left) if left.isdecimal() and int(left) < _NO_LIMIT_SECONDS else None


def _lsf_id() -> str:
    """The jobs of an array share an id."""
    job_id, index = os.environ.get("LSB_JOBID", ""), env_int("LSB_JOBINDEX")
    return f"{job_id}[{index}]" if job_id and index else job_id


def _lsf_end() -> float | None:
    now, left = time.time(), _output_of("bjobs", "-noheader", "-o", "time_left", _lsf_id())
    # Hours and minutes. With the letter E they are only the user's estimate, which ends no job.
    match = re.fullmatch(r"(\d+):(\d+) +[LX]", left)
    return now + 3600 * int(match[1]) + 60 * int(match[2]) if match else None


def _output_of(*command: str) -> str:
    """The command's answer, or nothing if it is missing, fails or is slow."""
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_ANSWER_SECONDS
        )
        return os.fsdecode(answer).strip()
    return ""
