"""Runs a command as if its loop were ours: this process is the rank, the command does the work."""

from __future__ import annotations

import json
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from greentrain.control.interface import StopReason
from greentrain.launch import pausing
from greentrain.launch.child import Child, check_command
from greentrain.launch.steps import StepCount
from greentrain.launch.tasks import clear_exchange, find_task, task_world
from greentrain.settings import Settings
from greentrain.settings.resolve import WRAPPED_VARIABLE
from greentrain.training import handover
from greentrain.training.agreement import ANSWER_SECONDS
from greentrain.training.monitor import Monitor
from greentrain.training.session import Session
from greentrain.training.world import World

_POLL_SECONDS = 0.02
_LOOK_AROUND_SECONDS = 0.2
_TASKS_START_SECONDS = 120


@dataclass(frozen=True)
class Options:
    stop_signal: signal.Signals
    signal_workers: bool
    grace_seconds: float | None
    kill_at_budget: bool
    count_steps: bool
    task: str | None


class CommandMonitor(Monitor):
    """A monitor whose fellow ranks are the other tasks of `greentrain run`."""

    def __init__(self, settings: Settings, world: World) -> None:
        self._prepare(settings)
        self._world = world

    @property
    def session(self) -> Session | None:
        return self._session

    @property
    def attempt(self) -> int:
        return self._last_session.header.attempt if self._last_session else 0

    def _find_world(self, settings: Settings) -> World:
        return self._world

    def end(self, exit_code: int | None) -> None:
        """None hands the run over to a Monitor in the command."""
        if self._session and exit_code is None:
            self._session.update(handed_over=True)
        self._end("completed" if exit_code == 0 else "interrupted")


def run_command(command: Sequence[str], settings: Settings, options: Options) -> int:
    """The command's exit code; of its last start, if the run pauses."""
    check_command(command)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the exit code is lost
    rank, size = (0, 1) if settings.standalone else find_task(options.task, settings.steers)
    while True:
        code, monitor, child = _run_once(command, settings, options, rank, size)
        run_dir = monitor.run_dir
        if rank or run_dir is None or child.told_to_end:
            return code
        until = pausing.resume_time(run_dir, monitor.attempt)
        if until is None or child.told_to_end:  # a signal may have come during that wait
            return code
        # After our own signal, any code but a signal's may mean that a checkpoint was written.
        saved = code < 128 if monitor.resume_time else code == 0
        if not pausing.should_restart(until, saved, size, settings.quiet):
            return code
        if (interrupted := pausing.wait_until(until)) is not None:
            return interrupted
        settings = Settings.parse({**settings.given, "run_dir": str(run_dir)})


def _run_once(
    command: Sequence[str], settings: Settings, options: Options, rank: int, size: int
) -> tuple[int, CommandMonitor, Child]:
    given = dict(settings.given)
    own = Settings.parse({"start_timeout": f"{_TASKS_START_SECONDS}s", **given})
    monitor = CommandMonitor(own, task_world(settings, rank, size))
    steps = StepCount()
    code: int | None = 1
    try:
        monitor.start()
        environ = dict(os.environ)
        if monitor.session:
            monitor.session.wait_for_record()  # a Monitor in the command must find this run
            environ[WRAPPED_VARIABLE] = json.dumps(given | {"run_dir": str(monitor.run_dir)})
            environ |= steps.environ() if options.count_steps else {}
        child = Child(command, environ)
        code = None
        if monitor.session:
            with monitor.session.guard("Watching the command"):
                code = _watch(child, monitor, monitor.session, steps, options)
    finally:
        monitor.end(code)
        steps.close()
    code = child.wait()
    if rank == 0 and size > 1:
        clear_exchange(settings)
    return code, monitor, child


def _watch(
    child: Child, monitor: CommandMonitor, session: Session, steps: StepCount, options: Options
) -> int | None:
    """Until the command ends, or a Monitor in it asks for the run."""
    session.announce(grace_seconds=options.grace_seconds)
    counted, next_look, signalled = 0, 0.0, False
    newest_time = arrived = 0.0
    while True:
        code = child.exit_code()
        for _ in range(counted, counted := steps.read()):
            monitor.step()
        if code is not None:
            return code
        if time.monotonic() >= next_look and (job := monitor.live):
            next_look = time.monotonic() + _LOOK_AROUND_SECONDS
            if handover.is_requested(session.run_dir, session.header.attempt):
                return None
            session.relay.refresh()
            if job.time != newest_time:
                newest_time, arrived = job.time, time.monotonic()
            if not signalled and (stop := _stop(session, time.monotonic() - arrived)):
                signalled = True
                session.stop_now(counted, stop, session.relay.bulletin.orders.resume_time)
                child.ask_to_stop(
                    options.stop_signal, steps.workers() if options.signal_workers else None
                )
            elif signalled and any(state.spent > state.budget.value for state in job.budgets):
                _overrun(child, session, options)
        time.sleep(_POLL_SECONDS)


def _stop(session: Session, age_seconds: float) -> StopReason | None:
    """The guard's word. If it has fallen silent, a budget lasts as long as it last said."""
    orders = session.relay.bulletin.orders
    has_limit = session.settings.budget and session.settings.on_exhausted == "stop"
    if has_limit and age_seconds > max(ANSWER_SECONDS, orders.seconds_left):
        return orders.stop or "no_answer"
    return orders.stop


def _overrun(child: Child, session: Session, options: Options) -> None:
    if options.kill_at_budget:
        session.notice(
            "killed", "The budget is spent and the command has not ended, so it is killed."
        )
        child.kill()
    else:
        session.notice(
            "overrun",
            f"The budget is spent, but the command still runs after {options.stop_signal.name}."
            " Next time raise --grace, choose another --stop-signal, or pass --kill-at-budget.",
        )
