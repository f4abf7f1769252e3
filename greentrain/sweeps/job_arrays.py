"""A task of a scheduler's job array. It has a job id of its own, which names its folder."""

from __future__ import annotations

import os
import re


def tags() -> dict[str, str]:
    env = os.environ
    pbs = re.match(r"(\d+)\[(\d+)\]", env.get("PBS_JOBID", ""))
    for array, index in (
        (env.get("SLURM_ARRAY_JOB_ID"), env.get("SLURM_ARRAY_TASK_ID")),
        (env.get("LSB_JOBID"), env.get("LSB_JOBINDEX", "").lstrip("0")),  # 0 outside an array
        pbs.groups() if pbs else (None, None),
    ):
        if array and index and f"{array}{index}".isdecimal():
            return {"sweep": f"job{array}", "trial": index}
    return {}
