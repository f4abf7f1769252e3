"""Sitting out a pause on a workstation, and starting the command again."""

from __future__ import annotations

import signal
import sys
import time
from pathlib import Path

from greentrain.core.formatting import format_duration
from greentrain.ledger.attempts import read_history
from greentrain.training.cluster.scheduler import batch_job
from greentrain.training.log import inform, warn

_SETTLE_SECONDS = 15.0  # for the agent of a Monitor in the command to close its ledger
_NAP_SECONDS = 0.25  # the wall clock is read this often, since a suspended machine counts no sleep


def resume_time(run_dir: Path, since_attempt: int) -> float | None:
    """When to go on, if the run's latest attempt ended in a pause."""
    give_up = time.monotonic() + _SETTLE_SECONDS
    history = read_history(run_dir)
    if history is None or "pause" not in history.header.settings:
        return None
    while history and history.status == "running" and time.monotonic() < give_up:
        time.sleep(0.1)
        history = read_history(run_dir)
    if history is None or history.header.attempt < since_attempt or history.lead is None:
        return None
    return history.lead.job.resume_time if history.lead.job else None


def sit_out(until: float, saved: bool, tasks: int, quiet: bool) -> bool:
    """Wait, if the command can start again. `saved` says that it seems to have a checkpoint."""
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(until))
    if not saved:
        warn("The command did not end cleanly at its pause, so it is not started again.")
        return False
    if tasks > 1 or batch_job().id is not None:
        warn(f"Paused. Waiting would hold the job's nodes, so requeue it to begin at {when}.")
        return False
    # No command hears signals from here until the next start, and the user is about to be told so.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda heard, _: sys.exit(128 + heard))
    if not quiet:
        left = format_duration(max(0.0, until - time.time()))
        inform(f"Paused. The command starts again at {when}, in {left}; Ctrl-C cancels that.")
    while (seconds := until - time.time()) > 0:
        time.sleep(min(seconds, _NAP_SECONDS))
    return True
