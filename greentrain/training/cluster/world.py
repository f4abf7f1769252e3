"""Which rank this process is, and how it reaches the others."""

from __future__ import annotations

import os
import socket
import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec import Struct

from greentrain.core.errors import StartError
from greentrain.ledger import layout
from greentrain.settings import Settings
from greentrain.training.cluster.folder_store import FolderStore
from greentrain.training.cluster.group_store import GroupStore
from greentrain.training.cluster.launchers import launcher_rank, multi_process_variable
from greentrain.training.cluster.scheduler import batch_job
from greentrain.training.cluster.store import LocalStore, Store
from greentrain.training.default_dirs import DEFAULT_PARENT


class World(Struct, frozen=True):
    """This process's rank, the number of ranks, and the store that they share."""

    rank: int
    size: int
    store: Store
    # For when the others do not come:
    advice: str = "Every rank must start a Monitor, with no `if rank == 0` around it"
    wrapper: bool = False  # the ranks are tasks of `greentrain run`

    @property
    def meets_in_folder(self) -> bool:
        return isinstance(self.store, FolderStore)

    def collective_partners(self) -> set[int]:
        """The ranks with which this one has finished a collective, as far as can be told."""
        store = self.store
        return set(store.collective_partners()) if isinstance(store, GroupStore) else set()

    def has_met_others(self) -> bool:
        """Whether this rank has finished a collective, which a late rank would have held up."""
        if not isinstance(self.store, GroupStore) and (distributed := initialised_torch()):
            return any(True for _ in GroupStore(distributed, from_start=True).collective_partners())
        return bool(self.collective_partners())


def find_world(settings: Settings) -> World:
    if settings.standalone:
        return World(0, 1, LocalStore())
    if distributed := initialised_torch():
        size = distributed.get_world_size()
        store = GroupStore(distributed) if size > 1 else LocalStore()
        return World(distributed.get_rank(), size, store)
    place, variable = launcher_rank(), multi_process_variable()
    # A script may say that it is alone in a launcher's task, or set PET_NNODES for its own srun.
    is_batch_script = variable == "PET_NNODES" and not place and batch_job().id
    if is_batch_script or os.environ.get("WORLD_SIZE") == "1":
        return World(0, 1, LocalStore())
    if place and variable and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return World(place.rank, place.size, _torchrun_store())
    if variable and settings.steers:
        raise StartError(
            f"{variable}={os.environ[variable]} says that this is one of several ranks, but "
            "torch.distributed is not initialised. Call init_process_group() before starting the "
            "Monitor, or pass standalone=True if each process is a run of its own"
        )
    if place and variable:
        folder = rendezvous_folder(settings, f"{layout.EXCHANGE}-ranks")
        return World(place.rank, place.size, FolderStore(folder))
    return World(0, 1, LocalStore())


def rendezvous_folder(settings: Settings, name: str) -> Path:
    """A place that the processes of one launch can all name before they have spoken."""
    if settings.run_dir:
        return settings.run_dir / name
    names = ("SLURM_STEP_ID", "PMIX_NAMESPACE", "PALS_APID", "PET_MASTER_ADDR")
    launch = ".".join(filter(None, (batch_job().id, *map(os.environ.get, names))))
    launch = launch or f"{socket.gethostname()}.{os.getppid()}"
    return Path(DEFAULT_PARENT).absolute() / f"{name}-{layout.file_stem(launch)}"


def initialised_torch() -> Any:
    """`torch.distributed` if it has a process group, else None. It imports nothing."""
    distributed: Any = sys.modules.get("torch.distributed")
    is_ready = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_ready else None


def _torchrun_store() -> Store:
    """torchrun serves a store from before its workers start."""
    distributed: Any = import_module("torch.distributed")
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store: Store = distributed.TCPStore(host, port, timeout=timedelta(seconds=60))
    return store
