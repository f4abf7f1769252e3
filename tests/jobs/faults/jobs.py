"""Nodes of stand-in GPUs on this machine, and the jobs of `training.py` on them, from outside."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from greentrain.ledger import layout
from tests.jobs.harness.jobs import ENV
from tests.jobs.programs.rank import LOAD_WATTS
from tests.standins import StandInNode, build
from tests.tools import ROOT, wait_until

INJECTED = Path(__file__).parent / "injected"
STEP_SECONDS = 0.08
IDLE_WATTS = 15.0
GPUS_PER_NODE, JOB_GPUS, OTHER_GPUS = 3, (0, 1), (2,)
PATIENCE_SECONDS = 180


@contextmanager
def launcher():
    """A function that starts the job in a folder. Forking saves each job an import of torch."""
    build.nvml(), build.physics()  # compiled once, before any thread needs them
    env = {**os.environ, **ENV, "PYTHONPATH": os.pathsep.join([str(ROOT), f"{ROOT}/exporters"])}
    env = {name: value for name, value in env.items() if not name.startswith("GREENTRAIN_")}
    command = [sys.executable, "-m", "tests.jobs.faults.training"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as process:
        yield lambda folder: os.write(process.stdin.fileno(), f"{folder}\n".encode())


def set_marker(path, value):
    """A link, since it appears together with its value."""
    path.with_suffix(".new").symlink_to(str(value))
    path.with_suffix(".new").replace(path)


class Node:
    """It has one GPU more than a job takes, which is someone else's."""

    def __init__(self, folder, index):
        self.name = f"node{index}"
        self.folder = folder / self.name
        buses = [16 * (index + 1) + gpu for gpu in range(GPUS_PER_NODE)]
        self.gpus = StandInNode(self.folder, gpus=GPUS_PER_NODE, buses=buses)
        self.gpus.configure(None, tick=0.1)
        for gpu in JOB_GPUS:
            self.gpus.set_load(gpu, IDLE_WATTS)
        self.found_caps = self.gpus.caps()
        own = dict.fromkeys(("GREENTRAIN_LEASE_DIR", "HOME", "FAULT_NODE"), str(self.folder))
        self.env = self.gpus.env | own

    @property
    def is_capped(self):
        return self.gpus.caps() != self.found_caps

    @property
    def leases(self):
        return list(self.folder.glob("greentrain-leases-*/*"))


class Job:
    """Its budget is `seconds` of its GPUs' full draw, and far too little for its steps."""

    def __init__(self, folder, launch, nodes, ranks_per_node=1, gpus=JOB_GPUS, seconds=2.0):
        self.folder, self.run_dir = folder, folder / "run"
        self.nodes, self.gpus, self._launch = nodes, gpus, launch
        self.watts = LOAD_WATTS * len(gpus) * len(nodes)
        self.budget_joules = seconds * self.watts
        self.places = [node for node in nodes for _ in range(ranks_per_node)]
        self.ranks = range(len(self.places))
        shares = [gpus[rank % ranks_per_node :: ranks_per_node] for rank in self.ranks]
        self._plan = {"ranks": list(map(self._rank_plan, self.places, shares))}
        self.pids = None
        folder.mkdir()
        for name in ("output", *(f"rank-{rank}" for rank in self.ranks)):
            (folder / name).touch()

    def start(self, **more):
        (self.folder / "plan").write_text(json.dumps(self._plan | more))
        self._launch(self.folder)
        self.pids = wait_until(lambda: self._read("pids"), "the launch", PATIENCE_SECONDS)
        return self

    def _rank_plan(self, node, gpus):
        path = os.pathsep.join(map(str, (INJECTED, ROOT)))
        return {
            "gpus": gpus,
            "env": node.env | {"FAULT_RUN_DIR": str(self.run_dir), "PYTHONPATH": path},
            "settings": {
                "budget": f"{self.budget_joules} J",
                "scope": "gpu",
                "total_steps": 50_000,
                "run_dir": str(self.run_dir),
                "node_name": node.name,
                "devices": [node.gpus.uuids[index] for index in self.gpus],
            },
        }

    def _read(self, name):
        path = self.folder / name
        return json.loads(path.read_text()) if path.exists() else None

    @property
    def codes(self):
        """The ranks' exit codes, or None while one of them runs."""
        return self._read("codes")

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def events(self, rank, kind=None):
        lines = (self.folder / f"rank-{rank}").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if kind in (None, entry["event"])]

    def count(self, kind):
        """How often every rank has logged it."""
        logs = ((self.folder / f"rank-{rank}").read_bytes() for rank in self.ranks)
        return min(log.count(f'"{kind}"'.encode()) for log in logs)

    def wait_for(self, condition, what):
        """Whether it came about before the ranks left their loop."""
        wait_until(lambda: condition() or not self.is_training, what, PATIENCE_SECONDS)
        return self.is_training

    @property
    def is_training(self):
        return self.codes is None and not self.count("ending")

    def ledger(self, node):
        return layout.node_file(self.run_dir, 1, node.name, layout.LEDGER_SUFFIX)

    def rank_pids(self, nodes):
        return [self.pids["ranks"][rank] for rank in self.ranks if self.places[rank] in nodes]

    def helpers(self, nodes):
        """The agents, and all else that the ranks on `nodes` have started."""
        folders, found = {str(node.folder) for node in nodes}, []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                env = process.environ()
                if env.get("FAULT_RUN_DIR") == str(self.run_dir) and env["FAULT_NODE"] in folders:
                    found.append(process.pid)
        return found

    def wait(self):
        wait_until(lambda: self.codes, "the ranks to end", PATIENCE_SECONDS)
        wait_until(lambda: not self.helpers(self.nodes), "the agents to end", 90)
