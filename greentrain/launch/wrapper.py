"""Runs a command as if its loop were ours: this process is the rank, the command does the work."""

from __future__ import annotations

import json
import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from greentrain.agent.ipc.protocol import ABORT_CODE
from greentrain.agent.status_lines import closing
from greentrain.control.types import StopReason
from greentrain.core.errors import SettingError
from greentrain.launch import pausing, spent_budget
from greentrain.launch.child import Child, check_command
from greentrain.launch.findings import WorkerFindings
from greentrain.launch.injected.shared import HAS_NO_WAY
from greentrain.launch.step_file import StepFile
from greentrain.launch.stop_delivery import Options, StopDelivery
from greentrain.launch.tasks import find_task, task_world
from greentrain.ledger import layout
from greentrain.ledger.attempts import History, read_history
from greentrain.ledger.reader import read_side_file
from greentrain.ledger.records import JobState, Snapshot
from greentrain.settings import Settings
from greentrain.settings.resolve import WRAPPED_VARIABLE
from greentrain.training.agreement.verdicts import ANSWER_SECONDS
from greentrain.training.annealing.annealer import BEFORE_COOLDOWN
from greentrain.training.cluster.folder_store import FolderStore
from greentrain.training.cluster.world import World
from greentrain.training.log import command_runs, inform, warn
from greentrain.training.monitor import Monitor
from greentrain.training.session import Session
from greentrain.training.startup import wrapper_turns

_POLL_SECONDS = 0.02
_LOOK_AROUND_SECONDS = 0.2
_TASKS_START_SECONDS = 120
_LAST_AGENT_SECONDS = 15.0  # to close its ledger, once the command has ended
# A program that has ended its Monitor has this long to exit, before an agent is started for it.
_EXIT_SECONDS = 1.0
_TORCH_IMPORT_SECONDS = 3.0
_START_UP_SECONDS = 60.0
_STEPLESS_SHARE = 0.1  # of what was left of a budget
# The settings of a Monitor in the command hold for the rest of the run, apart from these.
_NOT_INHERITED = ("node_name", "replicas", "run_dir", "stage", "standalone", "start_timeout")


class CommandMonitor(Monitor):
    """A monitor whose fellow ranks are the other tasks of `greentrain run`."""

    def __init__(self, settings: Settings, world: World) -> None:
        self._prepare(settings)
        self._world = world

    @property
    def session(self) -> Session | None:
        return self._session

    def end(self, completed: bool, handed_over: bool = False) -> None:
        if self._session:
            self._session.update(handed_over=handed_over)
        self._end("completed" if completed else "interrupted")


def run_command(command: Sequence[str], settings: Settings, options: Options) -> int:
    """The command's exit code; of its last start, if the run pauses."""
    check_command(command)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the exit code is lost
    rank, size = (0, 1) if settings.standalone else find_task(options.task, settings.steers)
    if spent_budget.refuses_start(settings, warns=rank == 0):
        return 128 + signal.SIGTERM
    while True:
        world = task_world(settings, rank, size)
        start = _CommandRun(settings, options, world)
        try:
            code = start.run(command)
        finally:
            if isinstance(world.store, FolderStore):
                world.store.close()
        if rank or start.attempt == 0 or start.child.told_to_end:
            return code
        until = pausing.resume_time(start.run_dir, start.attempt)
        again = Settings.parse({**settings.given, "run_dir": str(start.run_dir)})
        if settings.run_dir is None:
            spent_budget.warn_if_started_for_nothing(again)
        if until is None or start.child.told_to_end:  # a signal may have come during that wait
            return code
        if not pausing.sit_out(until, start.can_resume(code), size, settings.quiet):
            return code
        settings = again


def _how_to_resume(folder: Path, run_dir: Path) -> str:
    files = sorted(folder.glob("state*.pt"))
    where = f"{len(files)} files, {folder}/state*.pt; each process loads its own"
    path = files[0] if files else folder / "state.pt"
    return (
        f"The training state was saved in {where if len(files) > 1 else path}. "
        f"To go on, with --run-dir {run_dir}:\n"
        f"  state = torch.load({str(path)!r}, weights_only=False)\n"
        '  model.load_state_dict(state["models"][0])\n'
        '  optimizer.load_state_dict(state["optimizers"][0])'
    )


def _has_limit(session: Session) -> bool:
    settings = session.settings
    return bool(settings.allowance or (session.job.budgets and settings.on_exhausted == "stop"))


def _ordered_stop(session: Session, age_seconds: float) -> StopReason | None:
    """The stop that the guard has ordered. If it is silent, the time it last allowed holds."""
    orders = session.relay.lead_update.orders
    if _has_limit(session) and age_seconds > max(ANSWER_SECONDS, orders.seconds_left):
        return orders.stop or "no_answer"
    return orders.stop


def _is_stopping(lead: Snapshot | None, since: float) -> bool:
    """Whether a Monitor in the command has stopped, or is too late for that."""
    # Ranks without a Monitor may belong to those that have one, and must not end under them.
    if not (lead and lead.job) or lead.job.ranks < lead.header.world_size:
        return False
    if any(action.kind in ("stop", "pause") and action.time > since for action in lead.actions):
        return True
    is_spent = any(state.spent >= state.budget.value for state in lead.job.budgets)
    return is_spent and lead.header.settings.get("on_exhausted", "stop") == "stop"


def _was_aborted(node: Snapshot | None) -> bool:
    return node is not None and node.aborted and node.status != "running"


class _CommandRun:
    """One start of the command. The wrapper measures whenever no Monitor in the command does."""

    child: Child
    run_dir: Path

    def __init__(self, settings: Settings, options: Options, world: World) -> None:
        self.attempt = 0  # none, unless the run is measured
        self._given = dict(settings.given)
        self._own = {"start_timeout": f"{_TASKS_START_SECONDS}s", **self._given}
        self._options, self._world = options, world
        self._monitor = CommandMonitor(Settings.parse(self._own), world)
        self._inner: History | None = None  # as the last Monitor in the command left the run
        self._has_warned = self._is_aborted = False

    def run(self, command: Sequence[str]) -> int:
        with ExitStack() as cleanup:
            self._steps = StepFile.create(self._options.stop_signal)
            cleanup.callback(self._steps.close)
            self._monitor.start()
            if (session := self._monitor.session) is None:
                self.child = Child(command, os.environ)
                return self.child.wait()
            self.run_dir, self.attempt = session.run_dir, session.header.attempt
            self._node = session.header.node
            self._own["run_dir"] = str(self.run_dir)
            is_first, grace = self._world.rank == 0, self._options.grace_seconds
            self._turns = turns = wrapper_turns.Turns(self.run_dir, session.header, is_first, grace)
            cleanup.callback(turns.close)
            cleanup.callback(lambda: self._monitor.end(completed=False))
            session.wait_for_record()  # a Monitor in the command must find this run
            self._pass_on_cooldown(session, 0)
            try:
                self.child = Child(command, self._environ())
            except SettingError:
                if self._world.size == 1:  # another task's command may have started
                    self._monitor.end(completed=True, handed_over=True)  # quietly, and in full
                    cleanup.close()
                    session.discard()
                raise
            self._delivery = StopDelivery(
                self.child, self._steps, self._options, self._world, turns.folder.name
            )
            try:
                self._take_turns()
            except Exception as error:
                warn(f"The command goes on, but is no longer measured or stopped: {error!r}")
        code = self.child.wait()
        if self._is_aborted:
            return ABORT_CODE
        if self._delivery.lost_work:
            warn("stopped, nothing saved")
        elif self._delivery.saved_in and self._world.rank == 0:
            warn(_how_to_resume(self._delivery.saved_in, self.run_dir))
        return code

    def can_resume(self, code: int) -> bool:
        """After our own signal, any code but a signal's may mean that it wrote a checkpoint."""
        delivery = self._delivery
        if delivery.lost_work or delivery.saved_in:
            return False  # it would begin from nothing
        was_refused = bool(self._steps.trainers.was_refused)  # our callback ended the script
        return was_refused or (code < 128 if delivery.cut_off else code == 0)

    def _environ(self) -> dict[str, str]:
        return {
            **os.environ,
            **(self._steps.environ() if self._options.count_steps else {}),
            WRAPPED_VARIABLE: json.dumps(self._given | {"run_dir": str(self.run_dir)}),
            wrapper_turns.VARIABLE: str(self._turns.folder),
        }

    def _take_turns(self) -> None:
        while session := self._monitor.session:
            command_runs.set()
            code = self._follow_command(session)
            command_runs.clear()
            if code is not None:
                failed = self._inner is not None and self._inner.status == "interrupted"
                self._monitor.end(completed=code == 0 and not failed)
                return
            self._delivery.withdraw()
            self._steps.set_cooldown(None, 0, self.run_dir)
            self._monitor.end(completed=False, handed_over=True)
            self._turns.let_go()
            if self._wait_for_turn():
                self._take_back()
        if self._world.rank == 0:
            self._close_as_recorded()

    def _follow_command(self, session: Session) -> int | None:
        """Until the command ends, or a Monitor in it asks for the run."""
        monitor, delivery, began = self._monitor, self._delivery, time.monotonic()
        first = newest = session.job
        kept = {state.budget for state in first.budgets}  # one that is set too low is no overrun
        session.observers = WorkerFindings(self._steps, session.settings.replicas > 1)
        counted = self._steps.count if delivery.has_trained else 0
        next_look, arrived, reason = 0.0, began, None
        folder = layout.attempt_dir(self.run_dir, session.header.attempt)
        while True:
            code = self.child.exit_code()
            for _ in range(counted, counted := self._steps.count):
                monitor.step()
            if session.stalling.is_aborted:
                return self._abort()
            if code is not None:
                return code
            self._pass_on_cooldown(session, counted)
            if (now := time.monotonic()) >= next_look and (job := monitor.live):
                next_look = now + _LOOK_AROUND_SECONDS
                if self._turns.requests():
                    return None
                session.relay.refresh()
                delivery.track_programs()
                if job.time != newest.time:
                    newest, arrived = job, now
                grace = self._options.grace_seconds
                if grace is None and delivery.is_past_training:
                    grace = 0.0  # what follows the training saves nothing, and may use the reserve
                if session.state.grace_seconds != grace:
                    session.announce(grace_seconds=grace)
                if reason is None or not delivery.is_under_way:
                    reason = _ordered_stop(session, now - arrived)
                    reason = reason or ("no_answer" if delivery.is_asked_elsewhere else None)
                if session.state.workers != (workers := self._steps.trainees()):
                    session.announce(workers=workers)
                self._warn_if_unprotected(session, first, now - began)
                kept |= {one.budget for one in job.budgets if one.spent <= one.budget.value}
                crossed = {
                    state.budget for state in job.budgets if state.spent > state.budget.value
                }
                if reason is not None and crossed & kept:
                    session.notice("overrun", delivery.overrun_warning)
                    if self._options.kill_at_budget:
                        delivery.kill()
            if reason is not None and not delivery.cut_off:
                delivery.advance(folder, monitor.steps == session.settings.total_steps)
            if delivery.cut_off and reason is not None:  # an order that never reached it is no stop
                orders = session.relay.lead_update.orders
                session.stop_now(orders.stop or reason, orders.resume_time)
            time.sleep(_POLL_SECONDS)

    def _pass_on_cooldown(self, session: Session, counted: int) -> None:
        if session.settings.anneal:
            folder = layout.attempt_dir(self.run_dir, session.header.attempt) / BEFORE_COOLDOWN
            cooldown = session.relay.lead_update.orders.cooldown
            self._steps.set_cooldown(cooldown, self._monitor.steps - counted, folder)

    def _abort(self) -> int:
        """For a stall. A shell in the command must not go on to its next line."""
        self._is_aborted = True
        self.child.kill()
        return ABORT_CODE

    def _warn_if_unprotected(self, session: Session, first: JobState, seconds: float) -> None:
        settings, steps, job = session.settings, self._steps, session.job
        may_stop = _has_limit(session)
        if self._has_warned or not (may_stop or settings.pause or session.header.time_limit):
            return
        pairs = zip(first.budgets, job.budgets, strict=False)
        shares = [(b.spent - a.spent) / max(a.budget.value - a.spent, 1e-9) for a, b in pairs]
        if any(worker.way == HAS_NO_WAY for worker in steps.workers()):
            seen = "DeepSpeed's ZeRO 3 hides the model's state"
        elif self._delivery.has_trained or steps.has_trainer:
            return
        elif seconds > _START_UP_SECONDS and max(shares, default=0.0) > _STEPLESS_SHARE:
            seen = "no optimizer step has been seen yet"
        elif seconds > _TORCH_IMPORT_SECONDS and not steps.has_torch:
            seen = "no use of torch has been seen yet"
        else:
            return
        self._has_warned = True
        if self._world.rank == 0 and not self.child.handles(self._options.stop_signal):
            warn(
                f"So far, a stop would save nothing: {seen}, and the command does not handle "
                f"{self._options.stop_signal.name}. Make it save on that signal, or add a Monitor."
            )

    def _wait_for_turn(self) -> bool:
        """While Monitors in the command have the run. False if there is no more to record."""
        is_first, is_alone = self._world.rank == 0, self._world.size == 1
        patience = _LAST_AGENT_SECONDS if is_first else _TASKS_START_SECONDS
        needed_at = requested_at = time.monotonic()
        began, is_stopping = time.time(), False
        ledger = layout.node_file(self.run_dir, self.attempt, self._node, layout.LEDGER_SUFFIX)
        while time.monotonic() < needed_at + patience and self._turns.folder.exists():
            code, requests = self.child.exit_code(), self._turns.requests()
            self._delivery.track_programs(tuple(note.pid * note.is_local for note in requests))
            if code is None or (requests and not is_first):
                needed_at = time.monotonic()
            if not self._steps.workers() and _was_aborted(read_side_file(ledger)):
                self._abort()
                return False
            if code is not None and self.child.told_to_end and not is_alone:
                return False  # the other tasks may be gone
            if not is_stopping and any(not w.has_monitor for w in self._steps.workers()):
                is_stopping = _is_stopping(read_side_file(ledger), began)
            if is_stopping:
                self._delivery.advance_unmonitored(layout.attempt_dir(self.run_dir, self.attempt))
            history = None if requests or not is_first else read_history(self.run_dir)
            if not is_first:
                is_due = True
            elif history is None or wrapper_turns.is_in_use(history):
                is_due, requested_at = False, time.monotonic()
            elif code is None or not is_alone:
                goes_on = self._delivery.is_past_training and bool(self.child.programs())
                # torch is slow to unload, and what no agent reads of that may count as training.
                goes_on |= history.status == "budget_exhausted" and bool(self._steps.has_torch)
                is_due = goes_on or time.monotonic() > requested_at + _EXIT_SECONDS
            elif history.header.wrapper or (code and history.status == "completed"):
                is_due = True  # the ledger has the wrong ending
            else:
                return False
            if is_due and not self._delivery.is_saving and self._turns.take_back():
                self._delivery.withdraw()
                return True
            time.sleep(_LOOK_AROUND_SECONDS / 2)
        return False

    def _take_back(self) -> None:
        """Go on as the Monitor in the command would have: with its settings, and its ending."""
        if (history := read_history(self.run_dir)) and not history.header.wrapper:
            self._inner = history
        inner, given = self._inner, self._own
        if inner:
            public = Settings.parse(given).public()
            given = {k: v for k, v in given.items() if k in _NOT_INHERITED or k not in public}
            given |= {k: v for k, v in inner.header.settings.items() if k not in _NOT_INHERITED}
        self._monitor = monitor = CommandMonitor(Settings.parse(given), self._world)
        if job := inner.lead.job if inner and inner.lead else None:
            monitor.describe_model(job.workload.flops_per_token, job.workload.parameters)
        monitor.start()
        if monitor.session and job and job.resume_time:
            monitor.session.stop_now("pause", job.resume_time)
        elif monitor.session and inner and inner.status == "budget_exhausted":
            monitor.session.stop_now((job and job.stop) or "budget")
        elif monitor.session and job and job.stop == "request":
            monitor.session.stop_now(job.stop)

    def _close_as_recorded(self) -> None:
        """A Monitor in the command had the last turn, and left the summary and the page to us."""
        from greentrain.report.build import load_ended_run, write_html
        from greentrain.report.text.waste import summary_lines

        history = read_history(self.run_dir)
        if history and history.status != "running" and history.lead and history.lead.job:
            settings = Settings.parse(history.header.settings)
            report = load_ended_run(self.run_dir)
            if not settings.quiet:
                summary = closing(history.lead, history.lead.job, settings, self.run_dir)
                inform(summary + summary_lines(report.waste))
            write_html(self.run_dir, report)
