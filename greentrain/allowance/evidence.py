"""Finding out what became of a run that has stopped renewing.

Silence proves nothing: a run that cannot reach the folder trains on to the end of its slice.
Once it is known to be over, it is charged what is on record and the most it could have drawn since.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from greentrain.allowance import files
from greentrain.allowance.books import plus
from greentrain.allowance.records import Claim, Process, Vector, place, vector
from greentrain.allowance.slices import is_silent
from greentrain.allowance.types import Terms
from greentrain.core.energy import Scope, Totals
from greentrain.core.processes import machine_id, still_runs
from greentrain.ledger import layout
from greentrain.ledger.lines import MAX_LINE_BYTES, decode_line
from greentrain.ledger.records import Lineage, Record, Snapshot

UNRECORDED_SECONDS = 1.0  # a live agent rewrites its side file this often
REPLACEMENT_SECONDS = 15.0  # by then, ranks that outlive their agent have started another
_DRAW_MARGIN = 1.5
_KILL_SECONDS = 60.0  # past its time limit; Slurm waits 30 s between its two signals
_SKEW_SECONDS = 600.0


def is_suspect(claim: Claim, now: float) -> bool:
    is_here = claim.agent is not None and claim.agent.machine == machine_id()
    return claim.is_open and (is_here or is_silent(claim, now))


def investigate(claims: Sequence[Claim], terms: Terms, now: float, seconds: float) -> list[Claim]:
    """Their corrections. A run directory that is not read in time may be on a hung mount."""
    found: list[Claim | None] = []
    is_over = threading.Event()

    def examine(claim: Claim, reads_ledger: bool) -> Claim | None:
        with suppress(Exception):  # the claim and the files are another user's, and may be anything
            if not (_runs(claim.agent) is False or is_silent(claim, now)):
                return None
            if _is_at_work(claim, claim.agent, now):
                return None
            with suppress(Exception):
                if reads_ledger:
                    return _correction(claim, terms, now, *_last_snapshot(claim))
            return _correction(claim, terms, now)
        return None

    def work() -> None:
        for claim in claims:
            if is_over.is_set():
                return
            found.append(examine(claim, reads_ledger=True))

    thread = threading.Thread(target=work, name="allowance evidence", daemon=True)
    thread.start()
    thread.join(seconds)
    is_over.set()
    done = list(found)
    # Only the one at which it stuck: the rest may be readable when their turn comes.
    done += [examine(claim, reads_ledger=False) for claim in claims[len(done) :][:1]]
    return [claim for claim in done if claim]


def _correction(
    claim: Claim, terms: Terms, now: float, snapshot: Snapshot | None = None, resumed: bool = False
) -> Claim | None:
    """The claim as it should stand, if anything is known that the books lack."""
    if snapshot and snapshot.status != "running":
        spent = _recorded(claim, snapshot, terms.scope)
        return _ended(claim, snapshot, spent, spent, snapshot.time)
    if snapshot and _is_at_work(claim, Process(snapshot.machine, snapshot.pid, snapshot.born), now):
        return None  # a replacement, which has yet to reach the folder
    end = now if resumed else _known_end(claim, snapshot, now)
    if end is None:
        is_news = claim.evidence is None and _runs(claim.agent) is False
        return replace(claim, earmark=None, evidence="agent_gone") if is_news else None
    if snapshot:
        spent, seconds = _recorded(claim, snapshot, terms.scope), UNRECORDED_SECONDS
    elif claim.status == "running":
        unrecorded = max(0.0, end - claim.time) + UNRECORDED_SECONDS
        spent, seconds = claim.spent, _DRAW_MARGIN * unrecorded
    else:
        return None
    most = list(plus(spent, claim.peak_per_second, seconds))
    for index in map(place, terms.budget):
        if not (snapshot or claim.peak_per_second[index]):  # then only the slice is a bound
            most[index] = claim.limit[index]
    limit = tuple(map(max, spent, map(min, most, claim.limit)))
    return _ended(claim, snapshot, spent, limit, snapshot.time if snapshot else end)


def _known_end(claim: Claim, snapshot: Snapshot | None, now: float) -> float | None:
    """A time after which it has spent nothing. None if it may be spending still."""
    heard = max(claim.time, snapshot.time if snapshot else 0.0)
    end = claim.good_until
    if claim.status != "running" and heard <= end:
        return end  # it was found earlier, and the ledger bears it out
    time_limit = snapshot.header.time_limit if snapshot else claim.time_limit
    if time_limit and heard <= time_limit + _KILL_SECONDS:  # or else it was extended
        end = min(end, time_limit + _KILL_SECONDS)
    # Only the ledger can show that a rank which lives on has started no other agent.
    is_left = snapshot is not None and now - heard > REPLACEMENT_SECONDS
    if _runs(claim.agent) is False and (is_left or _runs(claim.rank) is False):
        return min(end, now)
    return end if now > max(end, heard) + _SKEW_SECONDS else None


def _is_at_work(claim: Claim, agent: Process | None, now: float) -> bool:
    return now <= claim.good_until and bool(_runs(agent))


def _runs(process: Process | None) -> bool | None:
    return still_runs(process.machine, process.pid, process.born) if process else None


def _ended(
    claim: Claim, snapshot: Snapshot | None, spent: Vector, limit: Vector, end: float
) -> Claim:
    """`spent` is on record, and the rest of `limit` is what it could have drawn up to `end`."""
    return Claim(
        holder=claim.holder,
        version=claim.version,
        time=max(claim.time, end) if snapshot else claim.time,
        spent=spent,
        limit=limit,
        good_until=max(claim.time, end),
        peak_per_second=claim.peak_per_second,
        status=snapshot.status if snapshot and snapshot.status != "running" else "interrupted",
        evidence="ledger" if snapshot else "bound",
    )


def _last_snapshot(claim: Claim) -> tuple[Snapshot | None, bool]:
    """Of the attempt's lead, and whether a later attempt has begun in its run directory."""
    run_dir, was_resumed = Path(claim.holder.run_dir), False
    with suppress(OSError):
        for number in reversed(layout.attempt_numbers(run_dir) if claim.holder.run_dir else []):
            for snapshot in _snapshots(run_dir, number):
                if snapshot.header.identity != claim.holder.id:
                    was_resumed = True
                    break
                if snapshot.job:
                    return snapshot, was_resumed
    return None, False


def _snapshots(run_dir: Path, number: int) -> Iterator[Snapshot]:
    for path in layout.attempt_dir(run_dir, number).glob(f"*{layout.LATEST_SUFFIX}"):
        if isinstance(record := _read(path), Snapshot):
            yield record


def _read(path: Path) -> Record | None:
    with suppress(OSError, ValueError):
        return decode_line(files.read(path, MAX_LINE_BYTES))
    return None


def _recorded(claim: Claim, snapshot: Snapshot, scope: Scope) -> Vector:
    """What the attempt has spent by its ledger, or by its claim if that is newer."""
    from greentrain.ledger.attempts import beyond
    from greentrain.ledger.recorded_settings import recorded_settings

    header, job = snapshot.header, snapshot.job
    totals = job.spending_by_run(header.run_id).get(header.run_id, Totals()) if job else Totals()
    earlier = _read(layout.earlier_file(Path(claim.holder.run_dir), header.attempt))
    if isinstance(earlier, Lineage):
        totals = beyond(totals, earlier.recorded)
    usage = totals.usage(scope, recorded_settings(header).price)
    return tuple(map(max, claim.spent, vector(usage)))
