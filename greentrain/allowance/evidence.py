"""Finding out what became of a run that has stopped renewing.

Silence proves nothing: a run that cannot reach the folder trains on to the end of its slice.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from greentrain.allowance import files
from greentrain.allowance.books import GOOD_FOR_SECONDS, plus
from greentrain.allowance.records import Claim, Process, Vector, vector
from greentrain.allowance.slices import is_silent
from greentrain.core.energy import Scope, Totals
from greentrain.core.processes import machine_id, still_runs
from greentrain.ledger import layout
from greentrain.ledger.lines import MAX_LINE_BYTES, decode_line
from greentrain.ledger.records import Lineage, Record, Snapshot

UNRECORDED_SECONDS = 1.0  # a live agent rewrites its side file this often
REPLACEMENT_SECONDS = 15.0  # by then, ranks that outlive their agent have started another
_DRAW_MARGIN = 1.5
_SKEW_SECONDS = 600.0


def is_suspect(claim: Claim, now: float) -> bool:
    is_here = claim.agent is not None and claim.agent.machine == machine_id()
    return is_here or is_silent(claim, now)


def investigate(claims: Iterable[Claim], scope: Scope, now: float, seconds: float) -> list[Claim]:
    """The corrections that are found in time. Another's run directory may be on a hung mount."""
    found: list[Claim] = []
    is_over = threading.Event()

    def work() -> None:
        for claim in claims:
            if is_over.is_set():
                return
            with suppress(Exception):  # the files are another user's, and may hold anything
                if (corrected := correction(claim, scope, now)) and corrected != claim:
                    found.append(corrected)

    thread = threading.Thread(target=work, name="allowance evidence", daemon=True)
    thread.start()
    thread.join(seconds)
    is_over.set()
    return list(found)


def correction(claim: Claim, scope: Scope, now: float) -> Claim | None:
    """The claim as it should stand, if anything is known that the books lack."""
    agent_runs = _runs(claim.agent)
    if agent_runs or not (agent_runs is False or is_silent(claim, now)):
        return None
    snapshot, was_resumed = _last_snapshot(claim)
    if snapshot and snapshot.status != "running":
        spent = _recorded(claim, snapshot, scope)
        return _ended(replace(claim, status=snapshot.status), spent, snapshot.time)
    if snapshot and still_runs(snapshot.machine, snapshot.pid, snapshot.born):
        return None  # a replacement, which has yet to reach the folder
    last_heard = max(claim.time, snapshot.time if snapshot else 0.0)
    is_dead = agent_runs is False and (
        _runs(claim.rank) is False or now - last_heard > REPLACEMENT_SECONDS
    )
    if snapshot:
        # Wherever it is, it spends nothing past its time limit, or from a slice that has lapsed.
        end = min(snapshot.header.time_limit or math.inf, last_heard + GOOD_FOR_SECONDS)
        # A limit can be extended, so a ledger that goes on past it wins.
        if is_dead or was_resumed or now > max(end, last_heard) + _SKEW_SECONDS:
            # Its last moments are in no record.
            recorded = _recorded(claim, snapshot, scope)
            spent = plus(recorded, claim.peak_per_second, UNRECORDED_SECONDS)
            spent = tuple(map(min, spent, map(max, claim.limit, recorded)))
            return _ended(replace(claim, status="interrupted"), spent, last_heard)
    elif is_dead and claim.evidence != "bound":
        # It cannot have drawn for longer than until now. One who can read its ledger knows more.
        seconds = max(0.0, now - claim.time) + UNRECORDED_SECONDS
        bound = plus(claim.spent, claim.peak_per_second, _DRAW_MARGIN * seconds)
        limit = tuple(map(min, claim.limit, bound))
        return replace(claim, limit=limit, earmark=None, evidence="bound")
    if agent_runs is False and claim.evidence is None:
        return replace(claim, earmark=None, evidence="agent_gone")
    return None


def _runs(process: Process | None) -> bool | None:
    return still_runs(process.machine, process.pid, process.born) if process else None


def _ended(claim: Claim, spent: Vector, time: float) -> Claim:
    return Claim(
        holder=claim.holder,
        version=claim.version,
        time=max(claim.time, time),
        spent=spent,
        limit=spent,
        status=claim.status,
        evidence="ledger",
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
