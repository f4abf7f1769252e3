"""The folder that a relative run directory is in.

Ray Train moves each worker into a scratch folder that no later job finds again. What a worker
records belongs beside the experiment's checkpoints instead.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path


def working_folder() -> Path:
    return ray_experiment() or Path.cwd()


def ray_experiment() -> Path | None:
    """The experiment's folder, if this is a worker of Ray Train. It imports nothing."""
    if train := sys.modules.get("ray.train"):
        with suppress(Exception):  # Ray raises outside a worker
            storage = train.get_context().get_storage()
            if storage.storage_filesystem.type_name == "local":
                return Path(storage.experiment_fs_path)
            return Path.home() / "ray_results" / str(storage.experiment_dir_name)  # Ray's default
    return None
