"""The job's processes on this node: its ranks, and all that they have started."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from greentrain.core.processes import can_inspect
from greentrain.hardware.sensor import attempt

FIRST_RESCAN_SECONDS, RESCAN_SECONDS = 0.4, 5.0
# System services that hold a GPU context. The kernel cuts a process's name at 15 characters.
_SERVICES = (
    "nvidia-cuda-mps", "gnome-remote-de", "gnome-shell", "kwin_", "Xorg", "Xwayland", "nxnode",
    "dcvagent", "rustdesk", "sunshine",
)  # fmt: skip
# Programs that have a daemon start the real work, outside the job's process tree.
_CLIENTS = ("docker", "docker-compose", "podman", "nerdctl", "ray", "srun", "systemd-run")


def _process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid) if can_inspect() else None
    except (psutil.Error, ValueError, OverflowError):
        return None


def is_service(pid: int) -> bool:
    process = _process(pid)
    return process is not None and (attempt(process.name) or "").startswith(_SERVICES)


class JobProcesses:
    """The process trees of this node's ranks, scanned again every few seconds."""

    def __init__(self, rank_pids: Iterable[int], wrapper_pids: Iterable[int] = ()) -> None:
        ranks = frozenset(rank_pids)
        self.rank_pids, self.rank_count = ranks.union(wrapper_pids), len(ranks)
        self._parents: dict[int, int] = {}
        self._trees: dict[int, list[psutil.Process]] = {}
        self._began, self._scanned = time.monotonic(), -math.inf
        self._lock = threading.Lock()

    def trees(self, fresh: bool = False) -> dict[int, list[psutil.Process]]:
        """Each rank with its descendants. A rank inside another's tree has none of its own."""
        with self._lock:
            # Sooner at first, when a job starts its processes: their time would arrive as a spike.
            pause = min(RESCAN_SECONDS, max(FIRST_RESCAN_SECONDS, self._scanned - self._began))
            if fresh or time.monotonic() - self._scanned >= pause:
                self._trees, self._scanned = self._scan(), time.monotonic()
            return self._trees

    def owns(self, pid: int) -> bool:
        process = _process(pid)
        parents = attempt(process.parents) if process else None
        return pid in self.rank_pids or any(one.pid in self.rank_pids for one in parents or ())

    def delegates(self) -> bool:
        """Whether the job runs a client such as docker, whose work is in other processes."""
        trees = self.trees(fresh=True).values()
        return any(attempt(process.name) in _CLIENTS for tree in trees for process in tree)

    def allowed_cpu_ratio(self) -> float:
        """The part of the node's CPUs that the ranks may run on."""
        allowed: set[int] = set()
        for process in filter(None, map(_process, self.rank_pids)):
            with suppress(psutil.Error, AttributeError):  # macOS has no affinity
                allowed.update(process.cpu_affinity())
        return min(1.0, len(allowed) / (psutil.cpu_count() or 1)) or 1.0

    def _scan(self) -> dict[int, list[psutil.Process]]:
        # Only new pids are looked at, so that a node with thousands of processes costs little.
        known, self._parents = self._parents, {}
        for pid in psutil.pids():
            with suppress(psutil.Error):
                self._parents[pid] = known[pid] if pid in known else psutil.Process(pid).ppid()
        children: dict[int, list[int]] = {}
        for pid, parent in self._parents.items():
            children.setdefault(parent, []).append(pid)
        members = {root: [root] for root in self.rank_pids}
        for tree in members.values():
            for pid in tree:
                tree.extend(child for child in children.get(pid, ()) if child not in tree)
        inner = {pid for tree in members.values() for pid in tree[1:]}
        return {
            root: list(filter(None, map(_process, tree)))
            for root, tree in members.items()
            if root not in inner
        }
