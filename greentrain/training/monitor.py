"""The object that a training loop talks to."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from greentrain.agent.ipc.marks import RING_BYTES, create_ring
from greentrain.agent.ipc.protocol import RankState
from greentrain.agent.ipc.spawn import fill_standard_descriptors
from greentrain.carbon.sources import check_carbon_settings
from greentrain.control.types import ExpectedPhase
from greentrain.core.errors import GreentrainError, SettingError, StartError
from greentrain.ledger.attempts import read_history
from greentrain.ledger.reader import read_side_file
from greentrain.ledger.records import JobState, Status, Workload
from greentrain.settings import Settings, resolve_settings
from greentrain.settings.arguments import add_arguments, given_arguments
from greentrain.training import lifecycle
from greentrain.training.cluster.world import World, find_world
from greentrain.training.counters import phase_label
from greentrain.training.log import warn
from greentrain.training.precision import PrecisionSwitch
from greentrain.training.progress import Resumer
from greentrain.training.resume.carryover import Reopened, ResumeRequest
from greentrain.training.resume.checkpoint_state import Saved
from greentrain.training.resume.kept_settings import passed_on
from greentrain.training.session import NEVER, Session
from greentrain.training.startup.rendezvous import Rendezvous, Unavailable

if TYPE_CHECKING:
    import argparse

Model = TypeVar("Model")
# A load this soon is part of the start, and no counter has ticked that could cover the restart.
_START_UP_SECONDS = 1.0


class _Ahead(NamedTuple):
    """A start that has returned before rank 0 came, and is finished by the first step."""

    settings: Settings
    meeting: Rendezvous
    first_step: int  # as far as this rank can tell
    pid: int
    thread: int


class Monitor(Resumer):
    """Measures a training run and keeps it inside its budget.

        with Monitor(budget="50 kWh", total_steps=10_000) as monitor:
            for batch in loader:
                if monitor.should_stop:
                    break
                ...
                monitor.step(tokens=n, loss=loss)

    Every rank makes one, and calls `step` for each of its steps. Keywords are settings, which
    docs/reference/settings.md lists. Bad ones raise here or in `start`. After that nothing raises,
    except the first `step` if some ranks were late, or have no Monitor and the run has a goal.
    """

    def __init__(self, **settings: Any) -> None:
        self._prepare(resolve_settings(settings, check=check_carbon_settings))

    add_arguments = staticmethod(add_arguments)

    @classmethod
    def from_args(cls, args: argparse.Namespace, **settings: Any) -> Monitor:
        """From the flags that `Monitor.add_arguments(parser)` added. Keywords win over them."""
        monitor = cls.__new__(cls)
        monitor._prepare(
            resolve_settings(settings, given_arguments(args), check=check_carbon_settings)
        )
        return monitor

    def _prepare(self, settings: Settings) -> None:
        check_carbon_settings(settings)
        self.settings = settings
        self.should_stop = False
        """True on every rank from the same step on: save a checkpoint and leave the loop."""
        self._session: Session | None = None
        self._last_session: Session | None = None
        self._ahead: _Ahead | None = None
        self._switch = PrecisionSwitch()
        self._workload = Workload(settings.flops_per_token)
        self._expected: dict[str, ExpectedPhase] = {}
        self._expects_start = True
        self._reset(bytearray(RING_BYTES))

    def start(self) -> Monitor:
        """Meet the other ranks and begin to measure. After a `stop`, it resumes the run."""
        if self._session or self._ahead:
            return self
        settings, self._expects_start = self.settings, False
        if self._last_session:
            settings = Settings.parse(
                {**settings.given, "run_dir": str(self._last_session.run_dir)}
            )
        lifecycle.end_run_in(settings.run_dir)
        with _starting(settings):
            fill_standard_descriptors()
            meeting = Rendezvous(self._find_world(settings), settings.start_timeout)
            if settings.steers or not meeting.goes_ahead():
                self._join(settings, meeting)
                return self
            first_step = self._progress
            with suppress(Exception):
                if settings.run_dir and (history := read_history(settings.run_dir)):
                    first_step = history.steps
            self._reset(bytearray(RING_BYTES))
            self.should_stop = False
            self._ahead = _Ahead(settings, meeting, first_step, os.getpid(), threading.get_ident())
        return self

    def _find_world(self, settings: Settings) -> World:
        return find_world(settings)

    def _join(
        self, settings: Settings, meeting: Rendezvous, reopened: Reopened | None = None
    ) -> None:
        descriptor, ring = create_ring()
        try:
            state = RankState(
                stage=settings.stage,
                workload=self._workload,
                expected=tuple(self._expected.values()),
            )
            resume = ResumeRequest(self._loaded, reopened)
            session = Session(settings, meeting, descriptor, self._switch, state, resume)
        finally:
            os.close(descriptor)
        if self._loaded:
            self._starts_afresh(session, self._loaded)
        self._loaded, self._asked_for = None, settings
        if kept := passed_on(session.settings.given).keys() - self.settings.given.keys():
            more = {name: session.settings.given[name] for name in kept}
            with suppress(SettingError):  # this rank's may not go with rank 0's
                self.settings = Settings.parse({**more, **self.settings.given})
        self._reset(ring)
        if self._last_session is None and not meeting.ranks_ahead:
            self._doubt_first_step(session)
        self._session = self._last_session = session
        self.should_stop = False
        lifecycle.watch(self, session)
        self._check(None)
        if self.should_stop and meeting.ranks_ahead:  # those may be in their first step already
            self.should_stop = False
            self._check_soon()

    def _finish_start(self) -> None:
        """For a rank that has gone ahead: join rank 0, or lead if it has no Monitor."""
        ahead, self._ahead = self._ahead, None
        if ahead is None or ahead.pid != os.getpid():
            return
        done = self._steps, self._tokens, self._device_tokens, self._work_seconds, self._phase
        with _starting(ahead.settings):
            self._join(ahead.settings, ahead.meeting)
        self._steps, self._tokens, self._device_tokens, self._work_seconds, self._phase = done
        if self._phase:
            self._mark()
        session = self._session
        if session and session.meeting.leads:
            session.notice("ahead", "Rank 0 has no Monitor, so measuring begins only now.")
        elif session and session.speaks_for_node and self._steps:
            session.notice(
                "ahead",
                "Rank 0 came late, so other nodes are measured only from the end of the first "
                "step. To count all of it, put a barrier before the Monitor.",
            )

    def _join_if_led(self) -> None:
        """Rank 0 may have come since this rank went ahead. It does not wait for that."""
        ahead, lead = self._ahead, None
        if ahead and (ahead.pid, ahead.thread) == (os.getpid(), threading.get_ident()):
            with suppress(Exception):  # the first step deals with a lost store
                lead = ahead.meeting.find_lead()
        if lead:
            self._finish_start()

    def stop(self) -> None:
        """Put the hardware back, close the ledger and print the summary."""
        self._end(lifecycle.outcome_now())

    def __enter__(self) -> Monitor:
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._end(lifecycle.outcome_of(error))

    def expect_phase(
        self, name: str, every_steps: int, *, steps: float = 0.0, seconds: float = 0.0
    ) -> None:
        """Say that a phase follows every so many steps, so that its first visit is budgeted too.

        Give its cost as a number of training `steps`, or in `seconds`. A rough figure will do.
        """
        if not (1 <= every_steps < NEVER and 0 <= steps < NEVER and 0 <= seconds < NEVER):
            raise ValueError("expect_phase needs every_steps of 1 or more, and no negative cost")
        label = phase_label(name).decode(errors="ignore")
        self._expected[label] = ExpectedPhase(label, int(every_steps), float(steps), float(seconds))
        if self._session:
            self._session.announce(expected=tuple(self._expected.values()))

    def wrap(self, model: Model) -> Model:
        """Let the precision of `model` be changed. It is altered in place, and returned."""
        if not (hasattr(model, "forward") and hasattr(model, "parameters")):
            raise TypeError(f"wrap takes a torch.nn.Module, not {type(model).__name__}")
        if "bf16" in (self._session or self).settings.precisions[1:]:
            self._switch.wrap(model)
        if self._workload.parameters is None:
            from greentrain.training.flops import model_workload

            if workload := model_workload(model, replicas=self.settings.replicas):
                self.describe_model(
                    self._workload.flops_per_token or workload.flops_per_token, workload.parameters
                )
        if self._session:
            self._session.inspect_again()
        return model

    def add_precision(
        self, name: str, enable: Callable[[], object], disable: Callable[[], object]
    ) -> None:
        """Offer a cheaper mode of your own, such as FP8, to be tried after the built-in ones.

        Both functions are called inside `step`, at the same step on every rank.
        """
        self._switch.add(name, enable, disable)
        if self._session:
            self._session.inspect_again()

    def refuse_precision(self, name: str, reason: str) -> None:
        """Rule out a switch that the caller knows to be unsafe. The user is told `reason`."""
        self._switch.refuse(name, reason)
        if self._session:
            self._session.inspect_again()

    def describe_model(self, flops_per_token: float | None, parameters: int | None = None) -> None:
        """Give the whole model's training cost, for MFU. The `flops_per_token` setting wins."""
        flops = self.settings.flops_per_token or flops_per_token
        self._workload = Workload(
            None if flops is None else float(flops), None if parameters is None else int(parameters)
        )
        if self._session:
            self._session.announce(workload=self._workload)

    @property
    def affordable_steps(self) -> int | None:
        """The value of `steps` at which the run is expected to end; the same on every rank."""
        self._join_if_led()
        total = self.settings.total_steps
        session = self._last_session
        if session is None or (ahead := session.follower.verdict.affordable_steps) is None:
            return total
        affordable = (
            self.steps
            if self.should_stop and not self.resume_time
            else max(ahead + self._step_offset(), self.steps)
        )
        return min(affordable, total) if total else affordable

    @property
    def resume_time(self) -> float | None:
        """If `should_stop` is for a pause: the Unix time at which to go on, on every rank."""
        session, total = self._last_session, self.settings.total_steps
        return session.state.resume_time if session and self._progress != total else None

    @property
    def precision(self) -> str | None:
        return self._switch.current

    @property
    def run_dir(self) -> Path | None:
        self._join_if_led()
        if self._ahead and not self._ahead.settings.run_dir:  # only the lead can name it
            self._finish_start()
        return self._last_session.run_dir if self._last_session else self.settings.run_dir

    @property
    def live(self) -> JobState | None:
        """The whole job's totals and forecast, a few seconds old at most. It waits for no rank."""
        self._join_if_led()
        return self._last_session.relay.lead_update.job if self._last_session else None

    def summary(self) -> dict[str, Any]:
        """What `greentrain report --format json` prints. It reads the run directory."""
        from greentrain.report.build import load_run

        self._finish_start()
        if self._last_session is None:
            raise StartError("there is nothing to summarise: the monitor has not measured a run")
        if self._session:
            self._session.wait_for_record()
        return load_run(self._last_session.run_dir).to_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a spawned DataLoader worker gets, has the settings and nothing running."""
        return _from_given, (dict(self.settings.given),)

    def _step_offset(self) -> int:
        if self._ahead and not self._loaded:
            return self._ahead.first_step
        return super()._step_offset()

    def _start_again(self, saved: Saved) -> None:
        session, phase, reopened = self._session, self._phase, None
        assert session is not None
        session.update(handed_over=True)
        self._end("completed")
        if not session.carryover.takes_over:  # else `greentrain run` keeps the attempt going
            last = read_side_file(session.ledger) if session.speaks_for_node else None
            if last and last.time - last.header.time < _START_UP_SECONDS:
                last = None
            reopened = Reopened(session.run_dir, session.header, last)
            session.clear()
        self._loaded, self._last_session = saved, None
        settings = self._asked_for
        with _starting(settings):
            meeting = Rendezvous(self._find_world(settings), settings.start_timeout)
            self._join(settings, meeting, reopened)
        self._phase = phase
        if phase:
            self._mark()

    def _end(self, outcome: Status) -> None:
        if outcome == "completed":
            with suppress(GreentrainError):
                self._finish_start()
        session, self._session, self._ahead = self._session, None, None
        if session is None:
            return
        try:
            self._settle_recount(session, outcome)
            if outcome == "completed":  # after an error, the device may never answer
                self._mark()
                session.follow_device(self._queue, self._marks, self._steps, wait=True)
                self._count_all_device_tokens(session)
                session.meeting.wait_for_latecomers()
        finally:
            lifecycle.forget(session)
            self._detach()
            with session.guard("Ending the run"):
                if is_void := self._was_turned_away(session) and not session.state.handed_over:
                    session.update(handed_over=True)  # so that no summary or page is written
                session.end(outcome)
                if is_void:
                    session.clear()


@contextmanager
def _starting(settings: Settings) -> Iterator[None]:
    """Without a goal, a failure of ours costs only the measuring."""
    try:
        yield
        return
    except Unavailable as cause:
        error = cause
    except GreentrainError:
        raise
    except Exception as cause:
        error = Unavailable(f"it could not start: {cause!r}")
    if settings.steers:
        raise error.for_goal() from error
    warn(f"This run will not be measured, since {error}.")


def _from_given(given: dict[str, Any]) -> Monitor:
    monitor = Monitor.__new__(Monitor)
    monitor._prepare(Settings.parse(given))
    monitor._expects_start = False
    return monitor
