"""One rank's part in one attempt: all that it says to its agent and to the other ranks."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from greentrain.agent.ipc.marks import create_ring
from greentrain.agent.ipc.protocol import (
    AnyMessage,
    Done,
    Flush,
    Hello,
    LeadUpdate,
    Loaded,
    NodeReport,
    RankState,
    Say,
)
from greentrain.control.types import Notice, StopReason, Work
from greentrain.core.energy import Totals
from greentrain.core.processes import machine_id
from greentrain.hardware import simulated
from greentrain.ledger import layout
from greentrain.ledger.reader import read_side_file
from greentrain.ledger.records import JobState, Status
from greentrain.settings import Settings
from greentrain.training.agreement.relay import Relay
from greentrain.training.agreement.verdicts import (
    ANSWER_SECONDS,
    LATE_VERDICT_SECONDS,
    Follower,
    LoneFollower,
)
from greentrain.training.counters import NEVER, Counters
from greentrain.training.gpu.devices import devices_in_use, rank_view
from greentrain.training.gpu.eager import never_compiled
from greentrain.training.log import inform, warn
from greentrain.training.loop_observers import LoopObservers, Observers
from greentrain.training.losses import READING_LOSS, LossSampler
from greentrain.training.observers.events import event_recorder
from greentrain.training.precision import PrecisionSwitch, following
from greentrain.training.resume.carryover import Reopened, ResumeRequest
from greentrain.training.stalling import Stalling
from greentrain.training.startup import wrapper_turns
from greentrain.training.startup.rendezvous import Rendezvous, Unavailable
from greentrain.training.startup.sequence import Startup

if TYPE_CHECKING:
    from greentrain.hardware.simulated_gpu import SimulatedGpu

_IDLE_CHECK_SECONDS = 2.0
_LONGEST_EVENT_SECONDS = 1.0  # between two looks at how far the GPU has got
# Devices and models are looked at during the first checks only, and whenever a model is wrapped.
_INSPECTED_CHECKS = 4
# How long a rank waits for its agent at the end. The supervisor waits for the caps to be back.
_SUPERVISOR_END_SECONDS = 12.0
_OTHER_RANK_END_SECONDS = 2.0
_INTERRUPTED_END_SECONDS = 1.5
_PAGE_SECONDS = 3.0  # for the lead's agent to write the report's page
_RECORD_SECONDS = 2.0
_LATE_NODE_SECONDS = 3.0  # for the first report of a node that joined just before the end
_TOO_SHORT_TO_KEEP_SECONDS = 1.0  # a discarded attempt this short has seen no counter tick
_BRIEF_VISIT_SECONDS = 5.0  # for a job to find its budget spent, and leave
# At its last affordable step, a rank asks for more this often.
_ASKING_SECONDS, _ASKING_SECONDS_PER_RANK = 0.002, 1e-4


class Session:
    """Owns a rank's link to its agent, its relay to the store, and the state that it reports.

    It lasts from a start to an end. The training thread works here only at a check: it looks at
    the GPU and the loss, and follows the verdict. `_deliver` runs on the link's thread.
    """

    def __init__(
        self,
        settings: Settings,
        rendezvous: Rendezvous,
        counters: Counters,
        switch: PrecisionSwitch,
        state: RankState,
        resume: ResumeRequest,
    ) -> None:
        """Meets the other ranks, and resets `counters` once that has succeeded."""
        self.rendezvous, self.counters, self.state = rendezvous, counters, state
        self.world = world = rendezvous.world
        self._simulated_gpu: SimulatedGpu | None = None
        self._switch, self._saved = switch, resume.saved
        self._state_lock = threading.RLock()
        self.losses = LossSampler(counters)
        self._inspections_left = _INSPECTED_CHECKS
        self._last_check = (0, time.monotonic())
        self._heard_from_agent = time.monotonic()
        self._summary = ""
        self.observers: Observers = LoopObservers(counters)
        self._recorded = threading.Event()
        self.stalling = Stalling(world.wrapper)
        start = Startup(settings, rendezvous, resume)
        descriptor, ring = create_ring()
        try:
            start.run(descriptor, self._make_hello)
        except BaseException:
            wrapper_turns.give_back(world)
            if self._simulated_gpu:
                self._simulated_gpu.close()
            raise
        finally:
            os.close(descriptor)
        self.settings, self.run_dir, self.header = start.settings, start.run_dir, start.header
        self.link, self.carryover, self._attempt = start.link, start.carryover, start.attempt
        if world.rank == 0:
            self.update(grace_seconds=wrapper_turns.grace_seconds(self.run_dir))
        if start.has_missed_steps:
            self.update(
                cannot_agree=f"rank {world.rank} started its Monitor steps after the others"
            )
        try:
            self.relay = relay = Relay(
                rendezvous.board,
                start.verdict,
                start.lead_update,
                node_index=start.node_index,
                follows_verdicts=world.size > 1 and not world.wrapper,
                to_agent=self.link.send,
                at_check=self._tell_agent,
                on_lost=self._store_lost,
            )
            self.follower: Follower | LoneFollower = (
                Follower(start.verdict, relay.verdicts, relay.ask)
                if world.size > 1
                else LoneFollower(start.verdict, lambda: relay.lead_update.orders, relay.ask)
            )
            threading.Thread(
                target=self.link.listen, args=(self._deliver,), name="greentrain-link", daemon=True
            ).start()
        except RuntimeError as error:  # the limit on processes counts threads too
            self.link.close()
            raise Unavailable(f"it could not start: {error!r}") from error
        counters.reset(ring)

    @property
    def job(self) -> JobState:
        return self.relay.lead_update.job

    @property
    def ledger(self) -> Path:
        header = self.header
        return layout.node_file(self.run_dir, header.attempt, header.node, layout.LEDGER_SUFFIX)

    @property
    def found_budget_spent(self) -> bool:
        """Whether the job only came to find the budget spent, and so leaves no attempt on record.

        One that steps all the same, or stays for long, counts like any other.
        """
        past = self.carryover
        has_record = past.earlier.recorded.seconds > 0 and not past.takes_over
        is_brief = self.job.time - self.header.time < _BRIEF_VISIT_SECONDS
        return past.is_spent and has_record and is_brief and not self.counters.steps

    def update(self, **changes: Any) -> None:
        with self._state_lock:
            self.state = replace(self.state, **changes)

    def announce(self, **changes: Any) -> None:
        """Update the state and send it now, not at the next check."""
        self.update(**changes)
        self._tell_agent()

    def stop_now(self, stop: StopReason, resume_time: float | None = None) -> None:
        if self.state.stopped_at is None:
            self.announce(stopped_at=self.counters.steps, stop=stop, resume_time=resume_time)

    def share_steps(self) -> int:
        """Tell the other ranks this one's steps. Returns the most that any has told."""
        return self.relay.share_steps(self.counters.steps, ANSWER_SECONDS)

    def inspect_again(self) -> None:
        self._inspections_left = _INSPECTED_CHECKS

    def note_step(self) -> None:
        """Before the check that follows a step. Raises if a run with a goal lacks some ranks."""
        self.rendezvous.require_all()
        self.stalling.note_step()
        if self._simulated_gpu:
            with self.guard("The simulated GPU"):
                self._simulated_gpu.end_step(self._switch.current)

    def check_if_due(self, loss: Any, next_step: int) -> bool:
        """Mark the step, check it if due, and schedule the next call, by `next_step` at latest."""
        own = self.counters
        if is_due := own.steps >= own.check_due:
            if own.on_device:
                with self.guard("Reading the count of tokens or samples"):
                    own.collect(wait=False)
            self.find_devices()
        if loss is not None and (own.steps >= own.next_loss or self._switch.has_choice):
            self.sample_loss(loss)
        self.mark()
        if is_due:
            with self.guard("Observing the loop"):
                self.update(observed=self.observers.read())
            if own.work_seconds:
                self.update(work=Work(own.steps, own.work_seconds))
            own.check_due = own.steps + 1  # should the check fail, the next step tries again
            with self.guard("Checking the budget"):
                own.check_due = self.check(own.steps)
        if own.queue.record is not None:
            seconds = min(_LONGEST_EVENT_SECONDS, self.relay.lead_update.orders.observe_seconds / 2)
            next_step = min(next_step, own.steps + own.queue.steps_within(seconds))
        own.next_check = 0 if self._simulated_gpu else min(own.check_due, next_step)
        return is_due

    def check(self, step: int) -> int:
        """Follow the verdict: stop, wait or change precision. Returns the next step to check."""
        if (self._inspections_left or self._switch.has_failed) and step > 0:
            self._inspections_left = max(0, self._inspections_left - 1)
            with self.guard("Finding this rank's GPU and precisions"):
                if not self._simulated_gpu:
                    self.update(devices=devices_in_use())
                if self._switch.has_choice:
                    following.offer(self._switch, self)
        if self._switch.has_choice:
            self.update(loss=(loss := self.losses.newest))
            with self.guard("Comparing the precisions"):
                self.update(loss_gap=self._switch.loss_gap(step, loss and loss.value))
        if self.world.wrapper:  # it reads the orders itself
            self.relay.ask(step)
            return self._next_idle_check(step)
        # Ranks that annealed apart would never be replicas again, or hang in its checkpoint.
        in_lockstep = self._switch.needs_all_ranks or self.state.anneal or self.settings.anneal
        has_goal = self.settings.steers or self.relay.lead_update.orders.may_cap
        next_check = self.follower.advance(step, in_lockstep and has_goal)
        if self.follower.verdict.holds_at(step):
            next_check = self._ask_for_more(step)
        verdict = self.follower.verdict
        if verdict.stop or verdict.holds_at(step):
            self.stop_now(verdict.stop or "no_answer", verdict.resume_time)
            return NEVER
        if self._switch.has_choice:
            with self.guard("Changing precision"):
                following.follow(self._switch, self, verdict.precision, step)
        return NEVER if next_check is None else next_check

    @contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """The rank's one catch-all: what fails is reported once, and training goes on."""
        try:
            yield
        except Exception as error:
            self.notice(part, f"{part} failed, and training goes on: {error!r}")

    def notice(self, key: str, text: str) -> None:
        """Warn through the agent, so that thousands of ranks say it once."""
        with self._state_lock:
            if all(notice.key != key for notice in self.state.notices):
                self.announce(notices=(*self.state.notices, Notice(key, text)))

    def find_devices(self) -> None:
        """Tell the agent which GPUs this rank uses, once. Some runs use one without a step."""
        if not (self._simulated_gpu or self.state.devices):
            with self.guard("Finding this rank's GPU"):
                if devices := devices_in_use():
                    self.announce(devices=devices)

    def mark(self, wait: bool = False) -> None:
        """Write a mark, and learn when the GPU reaches it: later, or now if told to `wait`."""
        own, gpu = self.counters, self._simulated_gpu
        own.mark()
        if gpu or self.state.devices:
            with self.guard("Following the GPU's queue"):
                if own.queue.record is None:
                    own.queue.follow(gpu.record if gpu else event_recorder(), own.marks)
                own.queue.note(own.marks, own.steps)
                if wait:
                    own.queue.wait()
        with self.guard(READING_LOSS):
            self.losses.pass_on()

    @never_compiled
    def sample_loss(self, loss: Any, held_out: bool = False) -> None:
        with self.guard(READING_LOSS):
            self.losses.take(loss, held_out)

    def collect_device_counts(self) -> None:
        """It waits for the GPU, so it is only for a checkpoint or the end."""
        if (own := self.counters).on_device:
            with self.guard("Reading the count of tokens or samples"):
                own.collect(wait=True)
                own.mark()

    def wait_for_record(self, seconds: float = _RECORD_SECONDS) -> bool:
        """Give the agent a moment to bring the run directory up to date."""
        self._recorded.clear()
        self.link.send(Flush())
        return self._recorded.wait(seconds)

    def end(self, outcome: Status) -> None:
        self.update(observed=self.observers.close())
        with self.guard("Restoring the precision"):
            self._switch.switch(None, self.state.precisions)
        self.find_devices()
        if wrapper_turns.wrapper_takes_back(self.world):
            self.update(handed_over=True)
        try:
            if outcome == "completed" and self.header.lead and self.job.ranks < self.world.size:
                self.relay.wait_for_late_nodes(_LATE_NODE_SECONDS)
            self.announce(outcome=outcome)
            self._wait_for_agent(outcome)
        finally:
            self.link.hang_up()
            self.stalling.close()
            wrapper_turns.give_back(self.world)
            self.relay.close(1.0)
            self.rendezvous.leave(together=outcome != "interrupted")
            if self._simulated_gpu:
                self._simulated_gpu.close()
        if self._summary and not self.settings.quiet:
            inform(self._summary)

    def discard(self) -> Reopened:
        """After the end of an attempt without a step: remove this node's files of it."""
        if not self.link.supervisor:
            return Reopened(self.run_dir, self.header, None)
        last = read_side_file(self.ledger)
        if last and last.time - last.header.time < _TOO_SHORT_TO_KEEP_SECONDS:
            last = None
        for suffix in (layout.LEDGER_SUFFIX, layout.LATEST_SUFFIX, layout.LOG_SUFFIX):
            with suppress(OSError):
                self.ledger.with_suffix(suffix).unlink()
        if self._attempt:
            self._attempt.abandon()
        for folder in (self.ledger.parent, *[self.run_dir] * self.carryover.may_move):
            with suppress(OSError):  # the last node to leave it empty removes it
                folder.rmdir()
        return Reopened(self.run_dir, self.header, last)

    def _ask_for_more(self, step: int) -> int | None:
        """Wait at the last step known to be affordable, until the guard allows more or stops.

        The GPU works off its queue meanwhile. If no answer comes, the ranks agree to stop.
        """
        follower, waited, next_check = self.follower, 0.0, None
        pause = max(_ASKING_SECONDS, _ASKING_SECONDS_PER_RANK * self.world.size)
        try:
            while follower.verdict.holds_at(step) and not follower.is_cut_off:
                if waited > ANSWER_SECONDS + LATE_VERDICT_SECONDS:
                    break  # the store is silent too
                if self.state.waiting_at is None and self.counters.queue.is_empty():
                    self.announce(waiting_at=step)
                began = time.monotonic()
                silence = min(waited, began - self._heard_from_agent)
                if silence > ANSWER_SECONDS / 2 and self.link.supervisor:
                    self._heard_from_agent = began
                    self.link.supervisor.send_signal(signal.SIGKILL)  # another agent takes over
                follower.ask_again(step, pause, gives_up=waited > ANSWER_SECONDS)
                next_check = follower.advance(step)
                if self.state.waiting_at is not None:  # capped, since the job may be suspended
                    waited += min(time.monotonic() - began, pause + 0.5)
        finally:
            self.announce(waiting_at=None)
        return next_check

    def _wait_for_agent(self, outcome: Status) -> None:
        link = self.link
        if link.supervisor and not link.done.is_set():
            # A suspended agent would stay behind, with the caps lowered.
            link.supervisor.send_signal(signal.SIGCONT)
        seconds = _SUPERVISOR_END_SECONDS + self.settings.prometheus_linger
        # A scheduler may kill the agent once the ranks are gone, and a site's command is slow.
        if outcome == "interrupted" and not (link.supervisor and self.settings.cap_command):
            seconds = _INTERRUPTED_END_SECONDS
        elif not link.supervisor:
            seconds = _OTHER_RANK_END_SECONDS
        if link.done.wait(seconds) and self.header.lead and outcome != "interrupted":
            link.closed.wait(_PAGE_SECONDS)

    def _make_hello(self, settings: Settings, carried: dict[str, Totals]) -> Callable[[], Hello]:
        """The start-up calls it once the ranks have agreed on the settings."""
        if saved := self._saved:
            loaded = Loaded(saved.steps, saved.tokens, carried, 0, saved.cooldown, saved.samples)
            self.update(loaded=loaded)
        self._simulated_gpu = gpu = simulated.attach(settings, self.world.rank)
        self._switch.begin(settings.precisions, gpu or False, settings.replicas)
        self.update(precision=self._switch.current)
        view = rank_view(gpu.ref if gpu else None)
        return lambda: Hello(
            rank=self.world.rank, machine=machine_id(), view=view, state=self.state
        )

    def _deliver(self, message: AnyMessage) -> None:
        self._heard_from_agent = time.monotonic()
        if isinstance(message, LeadUpdate | NodeReport):
            self.relay.carry(message)
            orders, next_step = self.relay.lead_update.orders, self.follower.verdict.next_step
            overtaken = orders.last_step is not None and orders.last_step < next_step
            if (overtaken or orders.stop) and self.world.size == 1:
                self.counters.check_soon()
        elif isinstance(message, Say) and message.notice.warning:
            warn(message.notice.text)
        elif isinstance(message, Say) and not self.settings.quiet:
            inform(message.notice.text)
        elif isinstance(message, Flush):
            self._recorded.set()
        elif isinstance(message, Done):
            self._summary = message.summary
            if message.job:
                self.relay.lead_update = replace(self.relay.lead_update, job=message.job)
            if message.aborts:
                is_quiet = self.settings.quiet or wrapper_turns.wrapper_takes_back(self.world)
                self.stalling.abort("" if is_quiet else message.summary)

    def _tell_agent(self) -> None:
        with self._state_lock:
            self.update(verdict_index=self.relay.newest.index)
            self.link.send(self.state)

    def _store_lost(self, error: Exception) -> None:
        if self.state.outcome != "running":
            return  # rank 0 may simply have finished first
        has_limit = self.follower.verdict.last_step is not None
        outlook = " Training stops at the last step known to be affordable." if has_limit else ""
        store = "the shared folder" if self.world.meets_in_folder else "torch's store"
        self.update(cannot_agree=f"it has lost {store}")
        self.notice("store-lost", f"Lost {store} ({type(error).__name__}).{outlook}")

    def _next_idle_check(self, step: int) -> int:
        """For a wrapper: about two seconds on, and at most twice as many steps."""
        (last_step, then), now = self._last_check, time.monotonic()
        self._last_check = (step, now)
        steps = step - last_step
        return step + max(1, min(2 * steps, int(steps * _IDLE_CHECK_SECONDS / (now - then + 1e-9))))
