"""The part of a Monitor that knows where the run stands: its step, and its checkpoint state."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import Checkpoint, Loaded
from greentrain.core.energy import Totals
from greentrain.core.io.system_text import without_surrogates
from greentrain.ledger.attempts import beyond
from greentrain.ledger.lineage import meter_kinds, processed_tokens, write_earlier
from greentrain.ledger.records import JobState, Lineage, MeterKind, Spending, Status
from greentrain.settings import Settings
from greentrain.training.counters import Stepper
from greentrain.training.resume import checkpoint_run, kept_settings
from greentrain.training.resume.checkpoint_state import Origin, Saved, from_state, to_state
from greentrain.training.resume.new_run import OWN_BUDGET, has_own_budget
from greentrain.training.session import NEVER, Session

_MOMENT_SECONDS = 5.0


class Resumer(Stepper):
    settings: Settings
    _loaded: Saved | None = None  # for the next start
    _has_recounted = False

    @property
    def steps(self) -> int:
        """Steps done towards `total_steps`, over all attempts."""
        self._join_if_led()
        if not self._steps:
            self._recount_at = NEVER  # a loop that asks first knows where it goes on from
        return self._progress

    def state_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint, so that a resume knows its step, run and spending."""
        self._join_if_led()
        session = self._last_session
        if self._loaded or session is None:
            return to_state(self._loaded or Saved(0, 0.0))
        self._count_all_device_tokens(session)
        steps, tokens = self._progress, self._job_tokens(session)
        return to_state(Saved(steps, tokens, self._origin(session, steps, tokens)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a checkpoint's run and step, on every rank. Energy once spent stays spent."""
        saved, session = from_state(state), self._session
        self._recount_at, self._has_recounted = NEVER, False
        if session is None:
            self._loaded = saved
            return
        header, earlier = session.header, session.carryover.earlier
        origin = None if self._starts_afresh(session, saved) else saved.origin
        other = origin.lineage if origin else Lineage(time=0.0)
        if origin and not checkpoint_run.knows(earlier, header.run_id, origin):
            changes_run = False
            with session.guard("Finding the checkpoint's run"):
                if session.meeting.leads:
                    found = checkpoint_run.trace(origin, saved.steps, self.settings)
                    other, changes_run = found.lineage, _changes_run(session, found)
            if not self._steps and session.meeting.agree_to_restart(changes_run):
                self._start_again(saved)
                return
            if changes_run and not self._steps:
                session.notice("loaded-alone", _LOADED_ALONE)
        lineage = checkpoint_run.adopted(earlier, other, header.run_id, header.identity)
        session.carryover = replace(session.carryover, earlier=lineage)
        if session.meeting.leads and lineage != earlier:
            with suppress(OSError):  # the lead's totals hold the sum too
                write_earlier(session.run_dir, header.attempt, lineage)
        runs = checkpoint_run.carried_runs(lineage, header.run_id)
        session.announce(loaded=Loaded(Checkpoint(saved.steps, saved.tokens, runs), self._steps))

    def _starts_afresh(self, session: Session, saved: Saved) -> bool:
        """Whether the job takes only its step from the checkpoint. If so, the user is told."""
        earlier, run_id = session.carryover.earlier, session.header.run_id
        if saved.origin is None or checkpoint_run.knows(earlier, run_id, saved.origin):
            return False
        if is_fresh := has_own_budget(saved, session.settings):
            session.notice("own-budget", OWN_BUDGET)
        return is_fresh

    @property
    def _progress(self) -> int:
        return self._steps + self._step_offset()

    def _step_offset(self) -> int:
        session = self._last_session
        if self._loaded:
            return self._loaded.steps - self._steps
        if session and (loaded := session.state.loaded):
            return loaded.checkpoint.steps - loaded.at_step
        return session.header.first_step if session else 0

    def _doubt_first_step(self, session: Session) -> None:
        """A loop that loads no state may go on from the run's last step, or begin again."""
        total, self._has_recounted = session.settings.total_steps, False
        if total and session.carryover.is_guess and session.state.loaded is None:
            self._recount_at = max(0, total - session.header.first_step) + 1

    def _recount(self, session: Session) -> None:
        """It has passed the total, so it did begin again."""
        self._recount_at, self._has_recounted = NEVER, True
        session.announce(loaded=Loaded(Checkpoint(0, 0.0), 0))

    def _settle_recount(self, session: Session, outcome: Status) -> None:
        """After a crash, a loop that ends early by itself came from a checkpoint of its own."""
        first, header = (session.settings.total_steps or 0) - self._steps, session.header
        is_done = outcome == "completed" and not session.state.stop
        if self._has_recounted and session.carryover.was_cut and is_done and first > 0:
            tokens = header.first_tokens * first / header.first_step
            session.announce(loaded=Loaded(Checkpoint(first, tokens), 0))

    def _was_turned_away(self, session: Session) -> bool:
        """Whether this job has only come to find the budget spent. It is then no attempt.

        One that steps all the same, or stays for more than a moment, counts like any other.
        """
        carryover, job = session.carryover, session.relay.lead_update.job
        has_record = carryover.earlier.recorded.seconds > 0 and not carryover.takes_over
        seconds = job.time - session.header.time
        return carryover.is_spent and has_record and not self._steps and seconds < _MOMENT_SECONDS

    def _start_again(self, saved: Saved) -> None:
        """Before the first step: as if `saved` had been loaded before the start."""
        raise NotImplementedError

    def _job_tokens(self, session: Session) -> float:
        """The whole job's, without asking any other rank.

        The lead's count is a few steps old, so this rank's rate covers the rest. If the agent's
        counts themselves lag, as those on a device do, it covers the whole attempt.
        """
        loaded, lead_update = session.state.loaded, session.relay.lead_update
        agent_lags = self._device_tokens is not None
        steps, tokens = lead_update.steps_done, lead_update.tokens_done
        if loaded and (agent_lags or loaded.at_step == self._steps):
            steps, tokens = loaded.checkpoint.steps, loaded.checkpoint.tokens
        elif agent_lags:
            steps, tokens = session.header.first_step, session.header.first_tokens
        own = self._tokens / max(1, self._steps)
        return (
            tokens + (self._progress - steps) * own * session.world.size / session.settings.replicas
        )

    def _origin(self, session: Session, steps: int, tokens: float) -> Origin:
        header, carryover, loaded = session.header, session.carryover, session.state.loaded
        job, snapshot = session.relay.lead_update.job, session.fresh_snapshot(self._steps)
        if snapshot and snapshot.job and snapshot.job.time >= job.time:
            job = snapshot.job
        first = (header.first_step, header.first_tokens)
        if loaded:
            first = (loaded.checkpoint.steps, loaded.checkpoint.tokens)
        done = carryover.done_steps + self._steps
        own = job.spending_by_run(header.run_id).get(header.run_id, Totals())
        attempt = Spending(
            id=header.identity,
            run_id=header.run_id,
            totals=beyond(own, carryover.earlier.recorded),
            start=carryover.start or header.time,
            steps=steps,
            tokens=tokens,
            done_steps=done,
            done_tokens=processed_tokens(done, first, (steps, tokens)),
            meters=meter_kinds(snapshot) if snapshot else _meters_by_method(job),
        )
        settings = kept_settings.passed_on(header.settings)
        lineage = Lineage(
            time=job.time,
            attempts=(
                *carryover.earlier.attempts,
                *[attempt] * (not self._was_turned_away(session)),
            ),
            settings=(settings,),
            spent_under=settings if session.state.stop == "budget" else None,
        )
        return Origin(header.run_id, lineage, _folders(session.run_dir))


_LOADED_ALONE = (
    "Not every rank loaded the monitor's state in time, so this is a new run with its own budget "
    "and region, which counts the checkpoint's spending. Load it on every rank, or before start."
)


def _changes_run(session: Session, found: checkpoint_run.Trace) -> bool:
    """Whether a start that had known the checkpoint would have been another."""
    settings = kept_settings.with_kept(session.settings, found.lineage.settings, says=False)
    return (
        (found.home is not None and session.carryover.may_move)
        or settings.given != session.settings.given
        or kept_settings.is_spent(settings, found.lineage.spent_under)
    )


def _meters_by_method(job: JobState) -> tuple[MeterKind, ...]:
    """For a rank that cannot see the lead's meters."""
    gpus = (MeterKind("gpu", method, joules=1.0) for method in job.methods)
    hosts = (MeterKind("node", method, joules=1.0) for method in job.host_methods)
    return tuple(kind for kind in (*gpus, *hosts) if kind.method != "unmeasured")


def _folders(run_dir: Path) -> tuple[str, ...]:
    """A project that is copied or moved as a whole finds its own folder first."""
    folders = [run_dir]
    with suppress(OSError, ValueError):
        folders.insert(0, run_dir.relative_to(Path.cwd()))
    return tuple(without_surrogates(str(folder)) for folder in folders)
