"""One seeded fault in one real, budgeted job."""

import random
import signal
import time

from tests.jobs.faults import promises
from tests.jobs.faults.faults import FAULTS, send
from tests.jobs.faults.jobs import JOB_GPUS, Job, Node, set_marker
from tests.tools import wait_until

SHAPES = ((1, 1), (1, 2), (2, 1), (2, 2))  # nodes, and ranks on each
STRIDE = 5  # steps


class Case:
    """A `timed` case runs freely, is struck at a random moment, and is held to seconds and joules.

    Any other holds on a machine of any speed: its ranks wait at a gate until the fault has struck
    and shown, and only the promises that do not depend on time are checked.
    """

    def __init__(self, folder, launch, seed, timed=True, fault=None, shape=None):
        self.folder, self.random, self.timed = folder, random.Random(seed), timed
        self._launch, self.choices = launch, {}
        self.fault = fault or list(FAULTS)[seed % len(FAULTS)]
        shapes = SHAPES[FAULTS[self.fault].needs_store :]
        self.shape = nodes, ranks_per_node = shape or shapes[seed // len(FAULTS) % len(shapes)]
        self.nodes = [Node(folder, index) for index in range(nodes)]
        self.job = Job(
            folder / "job", launch, self.nodes, ranks_per_node, seconds=8 if timed else 3
        )
        self.jobs = [self.job]
        self.rank = self.pick("rank", self.job.ranks)
        self.node = self.job.places[self.rank]
        moments = ["start", "end", *["training"] * 3] if FAULTS[self.fault].any_moment else []
        self.moment = self.pick("moment", moments) if moments and timed else "training"
        self.was_capped = False
        # What the fault allows or demands:
        self.exit_codes = ()  # of the rank that it struck
        self.must_say = None
        self.may_refuse_to_start = self.delays_verdicts = self.loses_readings = False
        self.disk_worked = True
        self.paused_seconds = 0.0

    def __str__(self):
        choices = ", ".join(f"{name} {value!r}" for name, value in self.choices.items())
        return f"{self.fault} on {self.shape[0]} x {self.shape[1]} ranks ({choices})"

    def check(self):
        self._open_gate_to(0)
        try:
            self.job.start()
            self._wait_for_the_moment()
            self.was_capped = self.node.is_capped
            FAULTS[self.fault](self)
            (self.job.folder / "gate").unlink(missing_ok=True)
            for job in self.jobs:
                job.wait()
            promises.check(self)
        except BaseException:
            self._kill()
            raise

    def pick(self, name, options):
        self.choices[name] = self.random.choice(options)
        return self.choices[name]

    def ledger(self, node=None):
        """The struck node's or another's, once it has a reading."""
        path = self.job.ledger(node or self.node)
        wait_until(lambda: path.exists() and b'"reading"' in path.read_bytes(), "the ledger")
        return path

    def expect_exit(self, *codes):
        self.exit_codes = codes

    def train_on(self, steps=STRIDE):
        """Since the fault lasts meanwhile, this returns only if no step waits for its end."""
        step = self.job.count("step") + steps
        self._open_gate_to(step)
        return self.job.wait_for(lambda: self.job.count("step") >= step, f"step {step}")

    def await_warning(self, text):
        """The user must hear it, and later read it in the report, unless the job ends first."""
        if self.timed:
            self.job.wait_for(lambda: text in self.job.output, repr(text))
        elif self.job.is_training:
            wait_until(lambda: text in self.job.output or self.job.codes, repr(text), 120)
        if self.train_on() or text in self.job.output:
            self.must_say = text

    def start_another(self, nodes, gpus=JOB_GPUS):
        self.jobs.append(Job(self.folder / "other", self._launch, nodes, gpus=gpus).start())

    def plain_digests(self, job, steps):
        """Of the same training without greentrain."""
        folder = job.folder / "plain"
        plain = Job(folder, self._launch, job.nodes, len(job.ranks) // len(job.nodes))
        plain.start(plain_steps=steps).wait()
        return [entry["digest"] for entry in plain.events(0)]

    def _open_gate_to(self, step):
        if not self.timed:
            set_marker(self.job.folder / "gate", step)

    def _wait_for_the_moment(self):
        job = self.job
        if self.moment != "training":
            event = "starting" if self.moment == "start" else "ending"
            job.wait_for(lambda: job.count(event), f"the {self.moment}")
            time.sleep(self.random.uniform(0, 1.0 if self.moment == "start" else 0.2))
        elif self.timed:
            self.train_on(self.pick("step", range(1, 80)))
        else:
            while self.train_on() and not self.node.is_capped and job.count("step") < 6 * STRIDE:
                pass
            for node in self.nodes:
                self.ledger(node)

    def _kill(self):
        for job in self.jobs:
            if job.codes is None and job.pids:
                send(job.pids["ranks"], signal.SIGKILL)
            send(job.helpers(job.nodes), signal.SIGKILL)
