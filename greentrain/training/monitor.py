"""The object that a training loop talks to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from greentrain import sweeps
from greentrain.agent.ipc.marks import MARK, SLOTS
from greentrain.agent.ipc.protocol import RankState
from greentrain.agent.ipc.spawn import fill_standard_descriptors
from greentrain.carbon.sources import check_carbon_settings
from greentrain.control.types import CHECKPOINT_PHASE, ExpectedPhase, StopReason
from greentrain.core.errors import GreentrainError, SettingError, StartError
from greentrain.ledger.records import JobState, Status, Workload
from greentrain.settings import Settings, resolve_settings
from greentrain.settings.arguments import add_arguments, given_arguments
from greentrain.training import lifecycle
from greentrain.training.annealing.annealer import Annealer
from greentrain.training.cluster.world import World, find_world
from greentrain.training.counters import NEVER, Counters, Unit, phase_label
from greentrain.training.gpu.eager import never_compiled
from greentrain.training.log import warn
from greentrain.training.precision import PrecisionSwitch
from greentrain.training.precision.following import check_fp8
from greentrain.training.progress import Progress
from greentrain.training.resume.carryover import Reopened, ResumeRequest
from greentrain.training.resume.checkpoint_state import Saved, from_state, to_state
from greentrain.training.resume.kept_settings import passed_on
from greentrain.training.session import Session
from greentrain.training.startup.pending import LATE_LEAD, NO_LEAD, PendingStart
from greentrain.training.startup.rendezvous import Rendezvous, measuring_is_optional

if TYPE_CHECKING:
    import argparse

Model = TypeVar("Model")
Self = TypeVar("Self", bound="Monitor")
_CHECKPOINT = CHECKPOINT_PHASE.encode()
_write_mark, _MARK_BYTES = MARK.pack_into, MARK.size


class Monitor:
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

    It owns the start and the end of a run, and three parts: `Counters` (what this rank has done),
    `Progress` (where the whole run stands) and, while it runs, a `Session` (all communication).
    """

    def __init__(self, **settings: Any) -> None:
        self._prepare(resolve_settings(settings, check=check_carbon_settings))

    add_arguments = staticmethod(add_arguments)

    @classmethod
    def from_args(cls, args: argparse.Namespace, **settings: Any) -> Monitor:
        """From the flags that `Monitor.add_arguments(parser)` added. Keywords win over them."""
        monitor, flags = cls.__new__(cls), given_arguments(args)
        monitor._prepare(resolve_settings(settings, flags, check=check_carbon_settings))
        return monitor

    def _prepare(self, settings: Settings) -> None:
        check_carbon_settings(settings)
        self.settings = settings
        self.should_stop = False
        """True on every rank from the same step on: save a checkpoint and leave the loop."""
        self._counters = Counters()
        self._progress = Progress(self._counters)
        self._annealer = Annealer(self._progress)
        self._session: Session | None = None
        self._pending: PendingStart | None = None
        self._switch = PrecisionSwitch()
        self._workload = Workload(settings.flops_per_token)
        self._expected: dict[str, ExpectedPhase] = {}
        self._expects_start, self._described_by_user = True, False
        self._world: World | None = None  # given by `greentrain run`; else found at each start
        self._trials: list[Any] = []  # of a sweep, which hear of the run's end

    def start(self: Self) -> Self:
        """Meet the other ranks and begin to measure. After a `stop`, it resumes the run."""
        if self.running:
            return self
        settings, self._expects_start = self.settings, False
        with sweeps.starting(self, warn) as trial, measuring_is_optional(settings):
            if (last := self._progress.session) and (not trial or trial.has(last.run_dir)):
                settings = Settings.parse({**settings.given, "run_dir": str(last.run_dir)})
            if not trial or trial.has(settings.run_dir):  # or it may be another trial's
                lifecycle.end_run_in(settings.run_dir)
            fill_standard_descriptors()
            rendezvous = self._rendezvous(settings)
            if settings.steers or not rendezvous.goes_ahead():
                self._open_session(settings, rendezvous)
                return self
            self._progress.guess_first_step(settings.run_dir)
            self._counters.reset()
            self.should_stop = False
            self._pending = PendingStart(settings, rendezvous)
        return self

    def stop(self) -> None:
        """Put the hardware back, close the ledger and print the summary."""
        if self.running:
            self._end(lifecycle.outcome_of(sys.exc_info()[1]))  # it may be in a `finally` block

    def __enter__(self: Self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.running:  # a generator may be closed only as Python exits, with `lifecycle` gone
            self._end(lifecycle.outcome_of(error))

    def step(self, tokens: Any = None, loss: Any = None, samples: Any = None) -> None:
        """Call once per optimizer step, with this rank's loss, and its tokens or samples."""
        own = self._counters
        own.steps = steps = own.steps + 1
        if tokens is not None:
            if tokens.__class__ is int and 0 <= tokens < NEVER:
                own.tokens += tokens
            else:
                self._count("tokens", tokens)
        if samples is not None:
            if samples.__class__ is int and 0 <= samples < NEVER:
                own.samples += samples
            else:
                self._count("samples", samples)
        if steps >= own.next_check:
            self._check(loss)
            return
        own.marks = n = own.marks + 1  # `Counters.mark`, without the cost of a call
        at = n % SLOTS * _MARK_BYTES
        _write_mark(own.ring, at, n, steps, monotonic(), own.tokens, own.samples, own.phase, n)
        if loss is not None and steps >= own.next_loss and self._session:
            self._session.sample_loss(loss)

    def evaluated(self, loss: Any) -> None:
        """Optional: the loss on held-out data. Calls between the same two steps are averaged."""
        self._finish_start_if_lead_came()
        if self._session and loss is not None:
            self._session.sample_loss(loss, held_out=True)

    def worked(self, seconds: float) -> None:
        """Optional: this rank's GPU has computed for so long, not counting waits for others."""
        if isinstance(seconds, int | float) and 0 <= seconds < 1e9:
            self._counters.work_seconds += float(seconds)  # msgspec cannot encode numpy's floats
        elif self._session:
            self._session.notice("worked", "worked() ignores all but a plain number of seconds.")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count what happens inside apart from training. "checkpoint" also sizes the reserve."""
        self._finish_start_if_lead_came()
        outer, label = self._counters.phase, phase_label(name)
        self._counters.phase = b"" if label == b"train" else label
        if self._session:
            self._session.mark(wait=label == _CHECKPOINT)
        try:
            yield
        except Exception as error:
            if label == _CHECKPOINT and self._session:  # or the record would look like a clean stop
                self._session.notice("checkpoint-failed", f"The checkpoint failed: {error!r:.200}")
            raise
        finally:
            self._counters.phase = outer
            if self._session:
                self._session.find_devices()
                self._session.mark()

    def expect_phase(
        self, name: str, every_steps: int, *, steps: float = 0.0, seconds: float = 0.0
    ) -> None:
        """Say that a phase follows every so many steps, so that its first visit is budgeted too.

        Give its cost as a number of training `steps`, or in `seconds`. A rough figure will do.
        """
        if not (1 <= every_steps < NEVER and 0 <= steps < NEVER and 0 <= seconds < NEVER):
            raise ValueError("expect_phase needs every_steps of 1 or more, and no negative cost")
        label = phase_label(name).decode(errors="ignore")  # the cut may split a character
        self._expected[label] = ExpectedPhase(label, int(every_steps), float(steps), float(seconds))
        if self._session:
            self._session.announce(expected=tuple(self._expected.values()))

    def wrap(self, model: Model) -> Model:
        """Let the precision of `model` be changed. It is altered in place, and returned."""
        if not (hasattr(model, "forward") and hasattr(model, "parameters")):
            raise TypeError(f"wrap takes a torch.nn.Module, not {type(model).__name__}")
        self._switch.wrap(model, (self._session or self).settings.precisions[1:])
        if self._workload.parameters is None:
            from greentrain.training.flops import model_workload

            if workload := model_workload(model, replicas=self.settings.replicas):
                flops = self._workload.flops_per_token or workload.flops_per_token
                self._set_workload(flops, workload.parameters, workload.saved_share)
        if self._session:
            check_fp8(self._switch, self._session)
        return model

    def add_precision(
        self, name: str, enable: Callable[[], object], disable: Callable[[], object]
    ) -> None:
        """Offer a cheaper mode of your own, to be tried after the built-in ones.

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

    def anneal(self, *optimizers: Any) -> None:
        """If the budget will end the run early, end these optimizers' learning rates with it."""
        self._annealer.add(optimizers)
        if self._session:
            self._annealer.follow(self._session)

    def describe_model(self, flops_per_token: float | None, parameters: int | None = None) -> None:
        """Give the whole model's training cost, for MFU. The `flops_per_token` setting wins."""
        self._described_by_user = True
        self._set_workload(flops_per_token, parameters)

    @property
    def running(self) -> bool:
        return self._session is not None or self._pending is not None

    @property
    def steps(self) -> int:
        """Steps done towards `total_steps`, over all attempts."""
        self._finish_start_if_lead_came()
        return self._progress.read_steps()

    @property
    def affordable_steps(self) -> int | None:
        """The value of `steps` at which the run is expected to end; the same on every rank."""
        self._finish_start_if_lead_came()
        total, session = self.settings.total_steps, self._progress.session
        if session is None or (expected := session.follower.verdict.affordable_steps) is None:
            return total
        affordable = self.steps
        if self.resume_time or not self.should_stop:
            affordable = max(expected + self._progress.offset, affordable)
        return min(affordable, total) if total else affordable

    @property
    def should_save(self) -> bool:
        """True on every rank after one step before a cooldown: save a checkpoint, and keep it."""
        return self._annealer.should_save

    @property
    def lr_scale(self) -> float:
        """What annealing multiplies the learning rates by in the coming step."""
        self._annealer.loop_scales = True
        return self._annealer.next_scale()

    @property
    def stop_reason(self) -> StopReason | None:
        """Why `should_stop` is true; the same on every rank. None if all the work is done."""
        session, total = self._progress.session, self.settings.total_steps
        return session.state.stop if session and self._progress.steps != total else None

    @property
    def resume_time(self) -> float | None:
        """If `should_stop` is for a pause: the Unix time at which to go on, on every rank."""
        session, total = self._progress.session, self.settings.total_steps
        return session.state.resume_time if session and self._progress.steps != total else None

    @property
    def precision(self) -> str | None:
        return self._switch.current

    @property
    def run_dir(self) -> Path | None:
        self._finish_start_if_lead_came()
        if self._pending and not self._pending.settings.run_dir:  # only the lead can name it
            self._finish_start()
        return (self._progress.session or self.settings).run_dir

    @property
    def live(self) -> JobState | None:
        """The whole job's totals and forecast, a few seconds old at most. It waits for no rank."""
        self._finish_start_if_lead_came()
        return session.job if (session := self._progress.session) else None

    def summary(self) -> dict[str, Any]:
        """What `greentrain report --format json` prints. It reads the run directory."""
        from greentrain.report.build import load_run

        self._finish_start()
        if self._progress.session is None:
            raise StartError("there is nothing to summarise: the monitor has not measured a run")
        if self._session:
            self._session.wait_for_record()
        return load_run(self._progress.session.run_dir).to_dict()

    def state_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint, so that a resume knows its step, run and spending."""
        self._finish_start_if_lead_came()
        return to_state(self._progress.save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a checkpoint's run and step, on every rank. Energy once spent stays spent."""
        saved, session = from_state(state), self._session
        if session is None:
            self._progress.load_at_start(saved)
        elif not self._progress.load(session, saved, self.settings):
            self._restart(session, saved)
        else:
            self._annealer.follow(session)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a spawned DataLoader worker gets, has the settings and nothing running."""
        return _from_given, (dict(self.settings.given),)

    def _set_workload(self, flops: float | None, size: int | None, saved: float = 1.0) -> None:
        flops = self.settings.flops_per_token or flops
        self._workload = Workload(
            None if flops is None else float(flops), None if size is None else int(size), saved
        )
        if self._session:
            self._session.announce(workload=self._workload)

    def _rendezvous(self, settings: Settings) -> Rendezvous:
        return Rendezvous(self._world or find_world(settings), settings.start_timeout)

    def _open_session(
        self, settings: Settings, rendezvous: Rendezvous, reopened: Reopened | None = None
    ) -> None:
        expected = tuple(self._expected.values())
        state = RankState(stage=settings.stage, workload=self._workload, expected=expected)
        resume = ResumeRequest(self._progress.to_load, reopened)
        session = Session(settings, rendezvous, self._counters, self._switch, state, resume)
        self._start_settings = settings
        kept = passed_on(session.settings.given)
        if kept.keys() - self.settings.given.keys():
            with suppress(SettingError):  # this rank's settings may conflict with rank 0's
                self.settings = Settings.parse({**kept, **self.settings.given})
        self._progress.begin(session)
        self._session, self.should_stop = session, False
        lifecycle.register(self, session)
        check_fp8(self._switch, session)
        self._check(None)
        if self.should_stop and rendezvous.ranks_ahead:  # they may be in their first step already
            self.should_stop = False
            self._counters.check_soon()

    def _finish_start(self) -> None:
        """For a rank that has gone ahead: join rank 0, or lead if it has no Monitor."""
        pending, self._pending = self._pending, None
        self._progress.guessed_first_step = None
        if pending is None or pending.is_inherited:
            return
        with self._counters.preserved(), measuring_is_optional(pending.settings):
            self._open_session(pending.settings, pending.rendezvous)
        session = self._session
        if session and session.rendezvous.leads:
            session.notice("ahead", NO_LEAD)
        elif session and session.link.supervisor and self._counters.steps:
            session.notice("ahead", LATE_LEAD)

    def _finish_start_if_lead_came(self) -> None:
        if (pending := self._pending) and pending.lead_has_come():
            self._finish_start()

    def _restart(self, session: Session, saved: Saved) -> None:
        """Before the first step: start again, as if `saved` had been loaded before the start."""
        session.update(handed_over=True)
        self._close_session("completed")
        # Under `greentrain run` the attempt goes on, so its files stay.
        reopened = None if session.carryover.takes_over else session.discard()
        self._progress.load_at_start(saved)
        self._progress.session, settings = None, self._start_settings
        with self._counters.preserved(), measuring_is_optional(settings):
            self._open_session(settings, self._rendezvous(settings), reopened)

    def _count(self, unit: Unit, count: Any) -> None:
        self._finish_start()
        if self._session:
            with self._session.guard(f"Counting {unit} (give one number, at least zero)"):
                self._counters.add(unit, count)

    @never_compiled
    def _check(self, loss: Any) -> None:
        """The rest of a step that is due for more than a mark."""
        self._finish_start()
        if session := self._session:
            if self._counters.steps:
                session.note_step()
            self._follow_verdict(session, loss)
        elif self._progress.session:
            self._counters.steps -= 1  # a step after the end is no part of the run
        elif self._expects_start:
            self._expects_start = False
            warn("step() came before start(), so nothing is measured. Use `with Monitor(...):`.")

    def _follow_verdict(self, session: Session, loss: Any) -> None:
        self._progress.recount_if_past_total(session)
        if session.check_if_due(loss, next_step=self._progress.recount_at):
            self.should_stop = session.state.stopped_at is not None
            self._annealer.follow(session)

    def _catch_up(self, session: Session) -> None:
        """Take on the count of the ranks that went on stepping while this one had no data."""
        if (steps := session.share_steps()) > self._counters.steps:
            self._counters.steps = steps
            self._follow_verdict(session, None)

    def _end(self, outcome: Status) -> None:
        try:
            self._close_session(outcome)
        finally:
            sweeps.ended(self)

    def _close_session(self, outcome: Status) -> None:
        if outcome == "completed":
            with suppress(GreentrainError):
                self._finish_start()
        session, self._session, self._pending = self._session, None, None
        if session is None:
            self._progress.guessed_first_step = None
            return
        try:
            self._progress.correct_recount(session, outcome)
            if outcome == "completed":  # after an error, the GPU may never answer
                session.mark(wait=True)
                session.collect_device_counts()
                session.rendezvous.wait_for_latecomers()
        finally:
            lifecycle.unregister(session)
            self._detach()
            with session.guard("Ending the run"):
                if is_void := session.found_budget_spent and not session.state.handed_over:
                    session.update(handed_over=True)  # so that no summary or page is written
                session.end(outcome)
                if is_void:
                    session.discard()

    def _detach(self) -> None:
        """Stop talking to the agent: at the end of the run, and in a forked child."""
        self._session = None
        self._counters.attach(None)
        self._annealer.end()


def _from_given(given: dict[str, Any]) -> Monitor:
    """Pickles name this function, so it must keep its name and module."""
    monitor = Monitor.__new__(Monitor)
    monitor._prepare(Settings.parse(given))
    monitor._expects_start = False
    return monitor
