"""What the checks of every kind of sweep use."""

import importlib
import logging.handlers
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from greentrain import Monitor
from greentrain.allowance.status import read_status
from greentrain.cli.main import main
from greentrain.ledger.attempts import read_history
from tests.jobs.integrations.checks.shared import STOP, report_of

# A trial of the examples takes 750 J. The rest is for a first one that idles on a busy machine.
JOULES, STEPS = 2200, 20
FLAGS = ("--allowance", "lab", "--steps", str(STEPS), "--sensors", STOP["sensors"])


def new_allowance(joules=JOULES):
    _allowance("create", "lab", "--budget", f"{joules} J", "--scope", "gpu")
    return str(Path("lab").absolute())


def set_budget(budget):
    _allowance("set", "lab", "--budget", budget)


def spent_allowance(folder):
    _allowance("create", str(folder), "--budget", "1 J")


def _allowance(*arguments):
    result = CliRunner().invoke(main, ["allowance", *arguments])
    assert result.exit_code == 0, result.output


def run_example(name, *flags):
    with mock.patch.object(sys, "argv", [name, *flags]):
        if name == "with_hydra":  # which takes an imported module for a package of configs
            return runpy.run_module(name, run_name="__main__")
        return importlib.import_module(name).main()


@contextmanager
def messages():
    """Yields a function for our warnings about trials and sweeps so far."""
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("greentrain")
    logger.addHandler(handler)
    try:
        texts = lambda: (record.getMessage() for record in handler.buffer)  # noqa: E731
        yield lambda: [text for text in texts() if " scored" in text or "sweep ends" in text]
    finally:
        logger.removeHandler(handler)


def train(steps, **settings):
    with Monitor(total_steps=steps, **STOP | settings) as monitor:
        for _ in range(steps):
            if monitor.should_stop:
                break
            monitor.step()
    return monitor


def tags_of(run_dir):
    return read_history(Path(run_dir)).header.tags


def check_trials(folder, joules=JOULES, steps=STEPS):
    """The allowance was kept, by runs of one attempt each. Returns the finished ones' tags."""
    runs = {path.parent: report_of(path.parent) for path in Path(folder).glob("**/attempt-0001")}
    spent = sum(report.energy.gpu_joules for report in runs.values())
    assert 0.5 * joules < spent <= joules and read_status(Path("lab")).spent.joules > 0.98 * spent
    assert {report.attempts for report in runs.values()} == {1}
    assert len({tags_of(run)["sweep"] for run in runs}) == 1
    assert len({tags_of(run)["trial"] for run in runs}) == len(runs)
    finished = [tags_of(run) for run, report in runs.items() if report.steps == steps]
    assert finished and len(runs) - len(finished) <= 1
    return {tags["trial"]: tags for tags in finished}
