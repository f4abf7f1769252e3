"""One rank's part in one attempt. Apart from marks, all its work is done at checks."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import (
    AnyMessage,
    Checkpoint,
    Done,
    Flush,
    Hello,
    LeadUpdate,
    Loaded,
    NodeReport,
    RankState,
    Say,
)
from greentrain.control.types import LossSample, Notice, StopReason
from greentrain.core.energy import Totals
from greentrain.core.processes import machine_id
from greentrain.hardware import simulated
from greentrain.ledger import layout
from greentrain.ledger.reader import read_side_file
from greentrain.ledger.records import Snapshot, Status
from greentrain.settings import Settings
from greentrain.training.agreement.relay import Relay
from greentrain.training.agreement.verdicts import (
    ANSWER_SECONDS,
    LATE_VERDICT_SECONDS,
    Follower,
    LoneFollower,
)
from greentrain.training.gpu.deferred import Deferred
from greentrain.training.gpu.device_queue import DeviceQueue
from greentrain.training.gpu.devices import devices_in_use, event_recorder, rank_view
from greentrain.training.log import inform, warn
from greentrain.training.precision import PrecisionSwitch
from greentrain.training.resume.carryover import ResumeRequest
from greentrain.training.startup import wrapper_turns
from greentrain.training.startup.rendezvous import Rendezvous, Unavailable
from greentrain.training.startup.sequence import Startup

if TYPE_CHECKING:
    from greentrain.hardware.simulated_gpu import SimulatedGpu

NEVER = 1 << 62
_IDLE_CHECK_SECONDS = 2.0
_LONGEST_EVENT_SECONDS = 1.0  # between two looks at how far the GPU has got
# Devices and models are looked at during the first checks only, and whenever a model is wrapped.
_INSPECTED_CHECKS = 4
# How long a rank waits at its end. The one that speaks for the node waits for the caps to be back.
_FIRST_RANK_END_SECONDS = 12.0
_OTHER_RANK_END_SECONDS = 2.0
_INTERRUPTED_END_SECONDS = 1.5
_PAGE_SECONDS = 3.0
_RECORD_SECONDS = 2.0
_FRESH_SECONDS, _FRESH_RATIO = (
    0.5,
    1e-3,
)  # the longest wait for totals, and the age that is no matter
# At its last affordable step, a rank asks this often.
_ASKING_SECONDS, _ASKING_SECONDS_PER_RANK = 0.002, 1e-4


class Session:
    def __init__(
        self,
        settings: Settings,
        meeting: Rendezvous,
        ring: int,
        switch: PrecisionSwitch,
        state: RankState,
        resume: ResumeRequest,
    ) -> None:
        """Meets the other ranks. `ring` is the descriptor of the marks."""
        self.gpu: SimulatedGpu | None = None
        self.meeting = meeting
        self.world = world = meeting.world
        self.check_soon: Callable[[], None] = lambda: None
        self.state = state
        self._switch, self._saved = switch, resume.saved
        self._state_lock = threading.RLock()
        self._loss: tuple[int, Deferred] | None = None
        self._inspections_left = _INSPECTED_CHECKS
        self._last_check = (0, time.monotonic())
        self._heard = time.monotonic()  # from the agent
        self._summary = ""
        self._recorded = threading.Event()
        self._snapshot: Snapshot | None = None
        self._waited, self._saved_at, self._pid = 0.0, NEVER, os.getpid()
        try:
            started = Startup(settings, meeting, resume).run(ring, self._greeter)
        except BaseException:
            wrapper_turns.give_back(world)
            if self.gpu:
                self.gpu.close()
            raise
        self.settings, self.run_dir, self.header = started.settings, started.run_dir, started.header
        self.carryover, self._abandon = started.carryover, started.abandon
        self._link, self.speaks_for_node = started.link, started.node_index is not None
        if world.rank == 0:
            self.update(grace_seconds=wrapper_turns.grace_seconds(self.run_dir))
        may_stop = self.settings.steers or started.header.time_limit is not None
        self._follows = may_stop and not world.wrapper  # which reads the orders itself
        try:
            self.relay = Relay(
                meeting.board,
                started.verdict,
                started.lead_update,
                node_index=started.node_index,
                node_count=started.node_count,
                follows_verdicts=self._follows and world.size > 1,
                to_agent=self._link.send,
                at_check=self._tell_agent,
                on_lost=self._store_lost,
            )
            relay = self.relay
            self.follower: Follower | LoneFollower = (
                Follower(started.verdict, relay.verdicts, relay.ask)
                if world.size > 1
                else LoneFollower(started.verdict, lambda: relay.lead_update.orders, relay.ask)
            )
            threading.Thread(
                target=self._link.listen, args=(self._deliver,), name="greentrain-link", daemon=True
            ).start()
        except RuntimeError as error:  # the limit on processes counts threads too
            self._link.close()
            raise Unavailable(f"it could not start: {error!r}") from error

    def update(self, **changes: Any) -> None:
        with self._state_lock:
            self.state = replace(self.state, **changes)

    def announce(self, **changes: Any) -> None:
        """For a change that the agent should hear of at once."""
        self.update(**changes)
        self._tell_agent()

    def stop_now(self, step: int, stop: StopReason, resume_time: float | None = None) -> None:
        if self.state.stopped_at is None:
            self.announce(stopped_at=step, stop=stop, resume_time=resume_time)

    def share_steps(self, step: int) -> int:
        """The most steps that any rank has told of."""
        return self.relay.raise_count("steps", step, ANSWER_SECONDS)

    def inspect_again(self) -> None:
        self._inspections_left = _INSPECTED_CHECKS

    def check(self, step: int, loss: Any, queue: DeviceQueue) -> int:
        """The work of a step that is due for more than a mark. Returns the next such step."""
        if (self._inspections_left or self._switch.has_failed) and step > 0:
            self._inspections_left = max(0, self._inspections_left - 1)
            with self.guard("Finding this rank's GPU and precisions"):
                self._inspect()
        if self._switch.has_choice:
            with self.guard("Reading the loss"):
                self._sample_loss(step, loss)
        if not self._follows:
            self.relay.ask(step)
            return self._next_idle_check(step)
        next_check = self.follower.advance(step)
        if self.follower.verdict.holds_at(step):
            next_check = self._ask_for_more(step, queue)
        verdict = self.follower.verdict
        if verdict.stop or verdict.holds_at(step):
            self.stop_now(step, verdict.stop or "no_answer", verdict.resume_time)
            return NEVER
        if self._switch.has_choice:
            with self.guard("Changing precision"):
                self._follow_precision(verdict.precision, step)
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
        """Name this rank's GPUs, unless that has been done. Some runs use one without a step."""
        if not (self.gpu or self.state.devices):
            with self.guard("Finding this rank's GPU"):
                if devices := devices_in_use():
                    self.announce(devices=devices)

    def follow_device(self, queue: DeviceQueue, sequence: int, step: int, wait: bool) -> None:
        """Learn when the GPU gets to the newest mark: later, or now by waiting for it."""
        if self.gpu or self.state.devices:
            with self.guard("Following the GPU's queue"):
                if queue.record is None:
                    queue.follow(self.gpu.record if self.gpu else event_recorder(), sequence)
                queue.note(sequence, step)
                if wait:
                    queue.wait()

    def steps_to_next_event(self, queue: DeviceQueue) -> int:
        seconds = min(_LONGEST_EVENT_SECONDS, self.relay.lead_update.orders.observe_seconds / 2)
        return NEVER if queue.record is None else queue.steps_within(seconds)

    def end(self, outcome: Status) -> None:
        with self.guard("Restoring the precision"):
            self._switch.switch(None, self.state.precisions)
        self.find_devices()
        if wrapper_turns.is_awaited(self.world):
            self.update(handed_over=True)
        self.announce(outcome=outcome)
        self._see_out(outcome)

    @property
    def ledger(self) -> Path:
        header = self.header
        return layout.node_file(self.run_dir, header.attempt, header.node, layout.LEDGER_SUFFIX)

    def fresh_snapshot(self, step: int) -> Snapshot | None:
        """On the lead, for a checkpoint. It asks anew only where the totals' age matters."""
        began, job = time.monotonic(), self.relay.lead_update.job
        is_recent = self._snapshot and time.time() - job.time < _FRESH_RATIO * job.totals.seconds
        # However often the state is taken, the waits cost the job no more than a thousandth.
        may_wait = self._waited < _FRESH_SECONDS + _FRESH_RATIO * (job.time - self.header.time)
        is_routine, self._saved_at = step == self._saved_at + 1, step  # taken at every step
        is_worth_it = may_wait and not is_recent and not is_routine
        if self.meeting.leads and is_worth_it and os.getpid() == self._pid:
            if self._link.done.is_set() or self.wait_for_record(_FRESH_SECONDS):
                self._snapshot = read_side_file(self.ledger)
            self._waited += time.monotonic() - began
        is_ours = self._snapshot and self._snapshot.header.identity == self.header.identity
        return self._snapshot if is_ours else None

    def wait_for_record(self, seconds: float = _RECORD_SECONDS) -> bool:
        """Give the agent a moment to bring the run directory up to date."""
        self._recorded.clear()
        self._link.send(Flush())
        return self._recorded.wait(seconds)

    def clear(self) -> None:
        """After the end: remove this node's part of an attempt that took no step."""
        if not self.speaks_for_node:
            return
        for suffix in (layout.LEDGER_SUFFIX, layout.LATEST_SUFFIX, layout.LOG_SUFFIX):
            with suppress(OSError):
                self.ledger.with_suffix(suffix).unlink()
        if self._abandon:
            self._abandon()
        for folder in (self.ledger.parent, *[self.run_dir] * self.carryover.may_move):
            with suppress(OSError):  # the last node to leave it empty removes it
                folder.rmdir()

    def close_in_child(self) -> None:
        self._link.close_in_child()

    def _ask_for_more(self, step: int, queue: DeviceQueue) -> int | None:
        """Wait at the last step known to be affordable, until the guard allows more or stops.

        The GPU works off its queue meanwhile. If no answer comes, the ranks agree to stop.
        """
        follower, waited, next_check = self.follower, 0.0, None
        pause = max(_ASKING_SECONDS, _ASKING_SECONDS_PER_RANK * self.world.size)
        try:
            while follower.verdict.holds_at(step) and not follower.is_cut_off:
                if waited > ANSWER_SECONDS + LATE_VERDICT_SECONDS:
                    break  # the store is silent too
                if self.state.waiting_at is None and queue.is_empty():
                    self.announce(waiting_at=step)
                began = time.monotonic()
                if min(waited, began - self._heard) > ANSWER_SECONDS / 2 and self._link.keeper:
                    self._heard = began
                    self._link.keeper.send_signal(signal.SIGKILL)  # another agent takes over
                follower.ask_again(step, pause, gives_up=waited > ANSWER_SECONDS)
                next_check = follower.advance(step)
                if self.state.waiting_at is not None:  # a suspended job has not waited
                    waited += min(time.monotonic() - began, pause + 0.5)
        finally:
            self.announce(waiting_at=None)
        return next_check

    def _see_out(self, outcome: Status) -> None:
        link = self._link
        if link.keeper and not link.done.is_set():
            # An agent that someone has stopped would stay behind, with the caps lowered.
            link.keeper.send_signal(signal.SIGCONT)
        seconds = _FIRST_RANK_END_SECONDS + self.settings.prometheus_linger
        # A scheduler may kill the agent once the ranks are gone, and a site's command is slow.
        if outcome == "interrupted" and not (link.keeper and self.settings.cap_command):
            seconds = _INTERRUPTED_END_SECONDS
        elif not link.keeper:
            seconds = _OTHER_RANK_END_SECONDS
        try:
            if link.done.wait(seconds) and self.header.lead and outcome != "interrupted":
                link.closed.wait(_PAGE_SECONDS)
        finally:
            link.hang_up()
            wrapper_turns.give_back(self.world)
            self.relay.close(1.0)
            self.meeting.leave(together=outcome != "interrupted")
            if self.gpu:
                self.gpu.close()
        if self._summary and not self.settings.quiet:
            inform(self._summary)

    def _greeter(self, settings: Settings, carried: dict[str, Totals]) -> Callable[[], Hello]:
        if saved := self._saved:
            self.update(loaded=Loaded(Checkpoint(saved.steps, saved.tokens, carried), 0))
        self.gpu = simulated.attach(settings, self.world.rank)
        self._switch.begin(settings.precisions, self.gpu is not None, settings.replicas)
        self.update(precision=self._switch.current)
        view = rank_view(self.gpu.ref if self.gpu else None)
        return lambda: Hello(
            rank=self.world.rank, machine=machine_id(), view=view, state=self.state
        )

    def _deliver(self, message: AnyMessage) -> None:
        self._heard = time.monotonic()
        if isinstance(message, LeadUpdate | NodeReport):
            self.relay.carry(message)
            orders, next_step = self.relay.lead_update.orders, self.follower.verdict.next_step
            overtaken = orders.last_step is not None and orders.last_step < next_step
            if (overtaken or orders.stop) and self.world.size == 1:
                self.check_soon()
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

    def _tell_agent(self) -> None:
        with self._state_lock:
            self.update(verdict_index=self.relay.verdict_index)
            self._link.send(self.state)

    def _store_lost(self, error: Exception) -> None:
        if self.state.outcome != "running":
            return  # rank 0 may simply have finished first
        has_limit = self.follower.verdict.last_step is not None
        outlook = " Training stops at the last step known to be affordable." * has_limit
        self.notice("store-lost", f"Lost torch's store ({type(error).__name__}).{outlook}")

    def _inspect(self) -> None:
        if not self.gpu:
            self.update(devices=devices_in_use())
        if self._switch.has_choice:
            offered, refusals = self._switch.offer()
            # The first step shows whether the model already runs under autocast.
            self.update(precisions=offered, precision=self._switch.current or offered[0])
            for name, reason in refusals.items():
                self.notice(f"no-{name}", f"Precision will not be changed to {name}: {reason}.")

    def _sample_loss(self, step: int, loss: Any) -> None:
        if self._loss is None and loss is not None:
            self._loss = (step, Deferred(loss))
        if self._loss and (value := self._loss[1].result()) is not None:
            self.update(loss=LossSample(self._loss[0], value if math.isfinite(value) else None))
            self._loss = None

    def _follow_precision(self, ordered: str | None, step: int) -> None:
        offered = self.state.precisions
        wanted = ordered if ordered in offered else next(iter(offered), None)
        if wanted is not None and wanted != self.state.precision:
            self.inspect_again()
            self._switch.switch(wanted, offered)
            self.announce(precision=wanted, precision_step=step)

    def _next_idle_check(self, step: int) -> int:
        (last_step, then), now = self._last_check, time.monotonic()
        self._last_check = (step, now)
        steps = step - last_step
        return step + max(1, min(2 * steps, int(steps * _IDLE_CHECK_SECONDS / (now - then + 1e-9))))
