"""The part of a Monitor that runs inside the loop: it marks steps and phases, and makes checks."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from greentrain.agent.ipc.marks import MARK, MAX_PHASE_BYTES, RING_BYTES, SLOTS
from greentrain.control.types import CHECKPOINT_PHASE, Work
from greentrain.training.gpu.deferred import DeviceSum, is_on_device
from greentrain.training.gpu.device_queue import DeviceQueue
from greentrain.training.log import warn
from greentrain.training.precision import PrecisionSwitch
from greentrain.training.session import NEVER, Session

_write_mark = MARK.pack_into
_MARK_BYTES = MARK.size
_CHECKPOINT = CHECKPOINT_PHASE.encode()


class Stepper:
    """`Monitor` adds the start and the end of a run, and all that can be read of it."""

    should_stop: bool
    _session: Session | None
    _last_session: Session | None
    _switch: PrecisionSwitch
    _expects_start: bool

    def _reset(self, ring: mmap.mmap | bytearray) -> None:
        self._ring = ring
        self._queue = DeviceQueue(ring)
        self._marks = self._steps = 0
        self._tokens = self._work_seconds = 0.0
        self._phase = b""
        self._next_check = 0
        self._check_due = 0  # `_next_check` may be sooner, to follow a GPU
        self._recount_at = NEVER
        self._device_tokens: DeviceSum | None = None

    def step(self, tokens: Any = None, loss: Any = None) -> None:
        """Call once per optimizer step, with the tokens that this rank processed and its loss."""
        self._steps = steps = self._steps + 1
        if tokens is not None:
            if tokens.__class__ is int and 0 <= tokens < NEVER:
                self._tokens += tokens
            else:
                self._count_tokens(tokens)
        if steps >= self._next_check:
            self._check(loss)
            return
        self._marks = n = self._marks + 1
        _write_mark(
            self._ring, n % SLOTS * _MARK_BYTES, n, steps, monotonic(), self._tokens, self._phase, n
        )

    def worked(self, seconds: float) -> None:
        """Optional: this rank's GPU has computed for so long, not counting waits for others."""
        if isinstance(seconds, int | float) and 0 <= seconds < 1e9:
            self._work_seconds += float(seconds)  # numpy's is a float too, but cannot be sent
        elif self._session:
            self._session.notice("worked", "worked() ignores all but a plain number of seconds.")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count what happens inside apart from training. "checkpoint" also sizes the reserve."""
        self._join_if_led()
        outer = self._phase
        label = phase_label(name)
        self._phase = b"" if label == b"train" else label
        self._mark_for_device(wait=label == _CHECKPOINT)
        try:
            yield
        except Exception as error:
            if label == _CHECKPOINT and self._session:  # or the record would look like a clean stop
                self._session.notice("checkpoint-failed", f"The checkpoint failed: {error!r:.200}")
            raise
        finally:
            self._phase = outer
            if self._session:
                self._session.find_devices()
            self._mark_for_device()

    def _mark(self) -> None:
        self._marks = n = self._marks + 1
        values = (n, self._steps, monotonic(), self._tokens, self._phase, n)
        _write_mark(self._ring, n % SLOTS * _MARK_BYTES, *values)

    def _mark_for_device(self, wait: bool = False) -> None:
        """A mark whose time will be when the GPU gets there."""
        self._mark()
        if self._session:
            self._session.follow_device(self._queue, self._marks, self._steps, wait)

    def _check(self, loss: Any) -> None:
        self._finish_start()
        session = self._session
        if session is None:
            self._step_outside_a_run()
            return
        if self._steps:
            session.meeting.require_all()
        if session.gpu and self._steps:
            with session.guard("The simulated GPU"):
                session.gpu.end_step(self._switch.current)
        self._follow_orders(session, loss)

    def _follow_orders(self, session: Session, loss: Any) -> None:
        if self._steps >= self._recount_at:
            self._recount(session)
        due = self._steps >= self._check_due
        if due and self._device_tokens:
            with session.guard("Reading the token count"):
                self._tokens += self._device_tokens.take_arrived()
        if due:
            session.find_devices()
        self._mark_for_device()
        if due and self._work_seconds:
            session.update(work=Work(self._steps, self._work_seconds))
        if due:
            self._check_due = self._steps + 1  # should the check fail, the next step tries again
            with session.guard("Checking the budget"):
                self._check_due = session.check(self._steps, loss, self._queue)
            self.should_stop = session.state.stopped_at is not None
        event_due = self._steps + session.steps_to_next_event(self._queue)
        self._next_check = 0 if session.gpu else min(self._check_due, event_due, self._recount_at)

    def _catch_up(self, session: Session, steps: int) -> None:
        """With the other ranks, which have taken steps while this one had no data."""
        if steps > self._steps:
            self._steps = steps
            self._follow_orders(session, None)

    def _step_outside_a_run(self) -> None:
        if self._last_session:
            self._steps -= 1  # it comes after the end, and is no part of the run
        elif self._expects_start:
            self._expects_start = False
            warn("step() came before start(), so nothing is measured. Use `with Monitor(...):`.")

    def _count_tokens(self, tokens: Any) -> None:
        self._finish_start()
        if self._session is None:
            return
        with self._session.guard("Counting tokens (give one number, at least zero)"):
            if is_on_device(tokens) and self._device_tokens:
                self._device_tokens.add(tokens)
            elif is_on_device(tokens):
                self._device_tokens = DeviceSum(tokens)
            elif 0 <= (number := float(tokens)) < NEVER:
                self._tokens += number
            else:
                raise ValueError(tokens)

    def _count_all_device_tokens(self, session: Session) -> None:
        """This waits for the device, so it is only for a checkpoint or the end."""
        if self._device_tokens:
            with session.guard("Reading the token count"):
                self._tokens += self._device_tokens.take_all()
                self._mark()

    def _check_soon(self) -> None:
        """Called from another thread."""
        self._check_due = self._next_check = 0

    def _detach(self) -> None:
        """From here on, this monitor touches nothing. A forked child's copy ends so too."""
        self._session = None
        self._ring = bytearray(RING_BYTES)
        self._queue = DeviceQueue(self._ring)
        self._next_check = 0

    def _recount(self, session: Session) -> None:
        """For a loop that has not gone on from where it was taken to."""
        raise NotImplementedError

    def _finish_start(self) -> None:
        """For a start that has returned before rank 0 came."""
        raise NotImplementedError

    def _join_if_led(self) -> None:
        """The same, but only if rank 0 has come since."""
        raise NotImplementedError


def phase_label(phase: str) -> bytes:
    return str(phase).encode(errors="backslashreplace")[:MAX_PHASE_BYTES]
