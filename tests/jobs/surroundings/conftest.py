import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from greentrain.hardware.capping.leases import ARRANGED_VARIABLE
from tests.jobs.harness.jobs import ENV, busy_gpus
from tests.tools import wait_until

TRAIN = """
import os, sys
exec(os.environ["TRAINER_PRELUDE"])
from tests.jobs.surroundings.trainer import train
train()
"""


class Shell:
    """A shell command in which `train` runs trainer.py, and "$PYTHON" -c "$TRAIN" does too."""

    def __init__(self, folder, script, env, steps=20, prelude="", **settings):
        folder.mkdir()
        self._result, self._output, self._crash = (folder / n for n in ("result", "out", "crash"))
        own = {
            "PYTHON": sys.executable,
            "TRAIN": TRAIN,
            "TRAINER_PRELUDE": prelude,
            "TRAINER_STEPS": str(steps),
            "TRAINER_SETTINGS": json.dumps(settings),
            "TRAINER_RESULT": str(self._result),
            "TRAINER_CRASH": str(self._crash),
        }
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                ["bash", "-c", f'set -e; train() {{ exec "$PYTHON" "$@" -c "$TRAIN"; }}; {script}'],
                env={**os.environ, **ENV, **env, **own},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def wait_for(self, condition, what):
        wait_until(lambda: condition() or self.process.poll() is not None, what)
        assert condition(), self.output

    def result(self):
        assert self.process.wait(120) == 0, self.output
        return json.loads(self._result.read_bytes())

    def crash(self):
        self._crash.touch()
        assert self.process.wait(120) == 9, self.output

    def kill(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture
def gpus(tmp_path):
    return busy_gpus(tmp_path)


@pytest.fixture
def shell(tmp_path, gpus):
    started = []

    def start(script="train", **options):
        env = {**gpus.env, ARRANGED_VARIABLE: ""}
        started.append(Shell(tmp_path / f"shell-{len(started)}", script, env, **options))
        return started[-1]

    yield start
    for item in started:
        item.kill()
