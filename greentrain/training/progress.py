"""Where a run stands over all its attempts, and how that goes into and out of checkpoints."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import Loaded
from greentrain.control.types import Cooldown
from greentrain.core.energy import Totals
from greentrain.core.io.system_text import without_surrogates
from greentrain.ledger.attempts import beyond, read_history
from greentrain.ledger.lineage import meter_kinds, processed_count, write_earlier
from greentrain.ledger.reader import read_side_file
from greentrain.ledger.records import JobState, Lineage, MeterKind, Snapshot, Spending, Status
from greentrain.ledger.requests import with_changes
from greentrain.settings import Settings
from greentrain.training.counters import NEVER, Counters, Unit
from greentrain.training.resume import checkpoint_run, kept_settings
from greentrain.training.resume.checkpoint_state import Origin, Saved
from greentrain.training.resume.new_run import has_own_budget
from greentrain.training.session import Session

_SNAPSHOT_WAIT_SECONDS = 0.5  # the longest that one checkpoint waits for fresh totals
_NEGLIGIBLE_SHARE = 1e-3  # of the run's time: for the age of the totals, and for all those waits


class Progress:
    """Owns the offset from this rank's counts to those of the whole run.

    The offset comes from a loaded checkpoint, or else from where the last attempt ended. In the
    second case the loop may really have begun again from step 0. That shows when it passes
    `total_steps`, and the run's steps are then recounted.
    """

    def __init__(self, counters: Counters) -> None:
        self.session: Session | None = None  # the latest, whether it runs or has ended
        self.to_load: Saved | None = None  # at the next start
        self.guessed_first_step: int | None = None  # while a start waits for rank 0
        self.recount_at = NEVER
        self.counts_for = 1  # ranks, where this one counts a batch for others that never see it
        self._counters = counters
        self._has_recounted = False

    @property
    def offset(self) -> int:
        if self.to_load:
            return self.to_load.steps - self._counters.steps
        if self.guessed_first_step is not None:
            return self.guessed_first_step
        if self.session and (loaded := self.session.state.loaded):
            return loaded.steps - loaded.at_step
        return self.session.header.first_step if self.session else 0

    @property
    def steps(self) -> int:
        return self._counters.steps + self.offset

    @property
    def anneals(self) -> bool:
        return bool(self.session and (self.session.state.anneal or self.session.settings.anneal))

    @property
    def cooldown(self) -> Cooldown:
        """As agreed; or the checkpoint's, until the lead has heard of that."""
        if (session := self.session) is None:
            return Cooldown()
        agreed, loaded = session.follower.verdict.cooldown, session.state.loaded
        if loaded and loaded.cooldown and (agreed is None or agreed.offset != self.offset):
            agreed = loaded.cooldown
        if agreed and not self.anneals:
            return Cooldown(starts=agreed.starts)
        return agreed or Cooldown()

    def read_steps(self) -> int:
        """`steps`, for the loop. One that asks before its first step goes on from the answer."""
        if not self._counters.steps:
            self.recount_at = NEVER
        return self.steps

    def guess_first_step(self, run_dir: Path | None) -> None:
        self.guessed_first_step = self.steps
        with suppress(Exception):
            if run_dir and (history := read_history(run_dir)):
                self.guessed_first_step = history.steps

    def begin(self, session: Session) -> None:
        if self.to_load:
            _is_new_run(session, self.to_load)
        self.recount_at, total = NEVER, session.settings.total_steps
        if self.session is None and not session.rendezvous.ranks_ahead:
            self._has_recounted = False
            if total and session.carryover.first_step_is_guess and session.state.loaded is None:
                self.recount_at = max(0, total - session.header.first_step) + 1
        self.session, self.to_load, self._snapshots = session, None, _Snapshots(session)

    def recount_if_past_total(self, session: Session) -> None:
        if self._counters.steps >= self.recount_at:
            self.recount_at, self._has_recounted = NEVER, True
            session.announce(loaded=Loaded(steps=0))

    def correct_recount(self, session: Session, outcome: Status) -> None:
        """At the end. After a crash, a loop that finishes early had a checkpoint of its own."""
        first, header = (session.settings.total_steps or 0) - self._counters.steps, session.header
        is_done = outcome == "completed" and not session.state.stop
        if self._has_recounted and session.carryover.was_interrupted and is_done and first > 0:
            share = first / header.first_step
            tokens, samples = share * header.first_tokens, share * header.first_samples
            session.announce(loaded=Loaded(first, tokens, samples=samples))

    def save(self) -> Saved:
        if self.to_load or self.session is None:
            return self.to_load or Saved(0, 0.0)
        self.session.collect_device_counts()
        tokens, samples = (self._job_count(self.session, unit) for unit in ("tokens", "samples"))
        return Saved(self.steps, tokens, self._origin(self.session, tokens, samples), samples)

    def load_at_start(self, saved: Saved) -> None:
        self.to_load, self.recount_at, self._has_recounted = saved, NEVER, False

    def load(self, session: Session, saved: Saved, settings: Settings) -> bool:
        """Into a running session. False if the ranks have agreed to start again instead."""
        self.recount_at, self._has_recounted = NEVER, False
        header, earlier, steps = session.header, session.carryover.earlier, self._counters.steps
        origin = None if _is_new_run(session, saved) else saved.origin
        other = origin.lineage if origin else Lineage(time=0.0)
        if origin and not checkpoint_run.includes(earlier, header.run_id, origin):
            changes_run = False
            with session.guard("Finding the checkpoint's run"):
                if session.rendezvous.leads:
                    found = checkpoint_run.find_run(origin, saved.steps, settings)
                    other, changes_run = found.lineage, _changes_run(session, found)
            if not steps and session.rendezvous.agree_to_restart(changes_run):
                return False
            if changes_run and not steps:
                session.notice(
                    "loaded-alone",
                    "Not every rank loaded the monitor's state in time, so this is a new run with "
                    "its own budget and region. It counts the checkpoint's spending. Load the "
                    "state on every rank, or before start().",
                )
        lineage = checkpoint_run.joined(earlier, other, header)
        session.carryover = replace(session.carryover, earlier=lineage)
        if session.rendezvous.leads and lineage != earlier:
            with suppress(OSError):  # the lead's totals hold the sum too
                write_earlier(session.run_dir, header.attempt, lineage)
        runs = checkpoint_run.carried_runs(lineage, header.run_id)
        loaded = Loaded(saved.steps, saved.tokens, runs, steps, saved.cooldown, saved.samples)
        session.announce(loaded=loaded)
        return True

    def _job_count(self, session: Session, unit: Unit) -> float:
        """The whole job's, without asking any other rank.

        The lead's count is a few steps old, so this rank's rate covers the rest. Counts that are
        kept on a GPU reach the agent later still, and then the rate covers the whole attempt.
        """
        own, loaded, update = self._counters, session.state.loaded, session.relay.lead_update
        steps, count = update.steps_done, getattr(update, f"{unit}_done")
        if unit in own.on_device or (loaded and loaded.at_step == own.steps):
            steps, count = _starting_point(session, unit)
        rate = getattr(own, unit) / max(1, own.steps) / self.counts_for
        ranks = session.world.size / session.settings.replicas
        return float(count + (self.steps - steps) * rate * ranks)

    def _origin(self, session: Session, tokens: float, samples: float) -> Origin:
        header, carryover, steps = session.header, session.carryover, self.steps
        job, snapshot = session.job, self._snapshots.fresh(self._counters.steps)
        if snapshot and snapshot.job and snapshot.job.time >= job.time:
            job = snapshot.job
        done = carryover.done_steps + self._counters.steps
        own = job.spending_by_run(header.run_id).get(header.run_id, Totals())
        attempt = Spending(
            id=header.identity,
            run_id=header.run_id,
            totals=beyond(own, carryover.earlier.recorded),
            start=carryover.start or header.time,
            steps=steps,
            tokens=tokens,
            done_steps=done,
            done_tokens=processed_count(done, _starting_point(session, "tokens"), (steps, tokens)),
            samples=samples,
            done_samples=processed_count(
                done, _starting_point(session, "samples"), (steps, samples)
            ),
            meters=meter_kinds(snapshot) if snapshot else _meters_by_method(job),
            folder=without_surrogates(str(session.run_dir)),
        )
        attempts = () if session.found_budget_spent else (attempt,)
        settings = kept_settings.passed_on(with_changes(header.settings, job.changes))
        lineage = Lineage(
            time=job.time,
            attempts=carryover.earlier.attempts + attempts,
            settings=(settings,),
            spent_under=settings if session.state.stop == "budget" else None,
            changes=job.changes,
        )
        cooldown = self.cooldown.up_to(steps)
        return Origin(header.run_id, lineage, _folders(session.run_dir), cooldown, samples)


class _Snapshots:
    """The lead's newest record, for a checkpoint. It is fetched only when its age matters."""

    def __init__(self, session: Session) -> None:
        self._session, self._pid = session, os.getpid()
        self._newest: Snapshot | None = None
        self._waited_seconds, self._last_step = 0.0, NEVER

    def fresh(self, step: int) -> Snapshot | None:
        session, job, began = self._session, self._session.job, time.monotonic()
        is_recent = self._newest and time.time() - job.time < _NEGLIGIBLE_SHARE * job.totals.seconds
        allowed = _SNAPSHOT_WAIT_SECONDS + _NEGLIGIBLE_SHARE * (job.time - session.header.time)
        is_every_step, self._last_step = step == self._last_step + 1, step
        is_worth_it = self._waited_seconds < allowed and not is_recent and not is_every_step
        if session.rendezvous.leads and is_worth_it and os.getpid() == self._pid:
            if session.link.done.is_set() or session.wait_for_record(_SNAPSHOT_WAIT_SECONDS):
                self._newest = read_side_file(session.ledger)
            self._waited_seconds += time.monotonic() - began
        is_ours = self._newest and self._newest.header.identity == session.header.identity
        return self._newest if is_ours else None


def _starting_point(session: Session, unit: Unit) -> tuple[int, float]:
    """The run's steps, and its tokens or samples, from which this attempt counts on."""
    if loaded := session.state.loaded:
        return loaded.steps, getattr(loaded, unit)
    return session.header.first_step, getattr(session.header, f"first_{unit}")


def _is_new_run(session: Session, saved: Saved) -> bool:
    """Whether the job takes only its step from the checkpoint. If so, the user is told."""
    earlier, run_id = session.carryover.earlier, session.header.run_id
    if saved.origin is None or checkpoint_run.includes(earlier, run_id, saved.origin):
        return False
    if is_new := has_own_budget(saved, session.settings):
        session.notice(
            "own-budget",
            "The checkpoint is from a finished run that spent more than this job's budget. So "
            "this is a new run, whose budget and totals count only its own work.",
        )
    return is_new


def _changes_run(session: Session, found: checkpoint_run.FoundRun) -> bool:
    """Whether knowing the checkpoint at the start would have changed the folder or settings."""
    settings = kept_settings.with_kept(session.settings, found.lineage.settings, warns=False)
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
    """The relative path comes first, so that a project that was moved finds its own copy."""
    folders = [run_dir]
    with suppress(OSError, ValueError):
        folders.insert(0, run_dir.relative_to(Path.cwd()))
    return tuple(without_surrogates(str(folder)) for folder in folders)
