"""The folders that relative paths are in, where a framework has changed the working folder.

Ray moves each worker and trial into a scratch folder that no later job finds again. What they
record belongs beside the experiment's checkpoints instead.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def working_folder() -> Path:
    return ray_experiment() or Path.cwd()


def ray_experiment() -> Path | None:
    """The experiment's folder, in a worker of Ray Train or a trial of Tune. It imports nothing."""
    with suppress(Exception):  # Ray raises outside a worker
        storage = _ray_storage()
        if storage.storage_filesystem.type_name == "local":
            return Path(storage.experiment_fs_path)
        return Path.home() / "ray_results" / str(storage.experiment_dir_name)  # Ray's default
    return None


def ray_trainable() -> Any:
    """The trial of Ray Tune whose actor this process is, or None."""
    with suppress(KeyError, AttributeError):
        actors = sys.modules["ray._private.worker"].global_worker.actors.values()
        kind = sys.modules["ray.tune"].Trainable
        return next((actor for actor in actors if isinstance(actor, kind)), None)
    return None


def _ray_storage() -> Any:
    with suppress(KeyError, AttributeError):
        return sys.modules["ray.train._internal.session"].get_session().storage
    if (trainable := ray_trainable()) is not None:  # a class has no session
        return trainable._storage
    return sys.modules["ray.train"].get_context().get_storage()


def as_launched(path: Path) -> Path:
    """`path`, or if it is not there, the same in the folder that Hydra or Ray Tune has left."""
    folder = os.environ.get("TUNE_ORIG_WORKING_DIR")
    with suppress(KeyError, ValueError):
        folder = sys.modules["hydra.core.hydra_config"].HydraConfig.get().runtime.cwd
    return Path(folder, path) if folder and not os.path.lexists(path) else path
