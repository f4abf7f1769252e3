"""What a new attempt needs to know about the earlier ones. It reads side files where it can."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.energy import Energy, Totals, add_meters
from greentrain.ledger import layout
from greentrain.ledger.overlap import by_meter, devices_elsewhere
from greentrain.ledger.reader import Attempt, NodeLedger, ledger_files, read_node, read_side_file
from greentrain.ledger.records import Header, JobState, Snapshot, Status


class History(Struct, frozen=True):
    """Where a run stands after an attempt: its status, progress and spending."""

    header: Header  # of its last attempt
    status: Status
    snapshots: list[Snapshot]
    steps: int
    tokens: float
    samples: float
    runs: dict[str, Totals]  # spending by run id
    lead: Snapshot | None


def read_history(run_dir: Path) -> History | None:
    """None if no attempt has left a record."""
    found = (attempt_history(run_dir, n) for n in reversed(layout.attempt_numbers(run_dir)))
    return next(filter(None, found), None)


def attempt_history(run_dir: Path, number: int) -> History | None:
    """The run as attempt `number` left it. None if its lead left no record."""
    attempt = _read_ends(run_dir, number)
    nodes = attempt.nodes
    if attempt.lead is None or (job := attempt.lead.job) is None:
        return None
    header, runs = attempt.header, dict(job.spending_by_run(attempt.header.run_id))
    # Other nodes may have gone on after the lead last heard from them.
    unreported = sum(map(_counted, nodes), Energy()).minus(job.attempt_energy)
    runs[header.run_id] += _priced(unreported, header, job)
    if not header.attempt_id:  # the first release's running sum has a shared meter twice
        earlier = (_counted_twice_in(run_dir, header.run_id, n) for n in range(1, number))
        runs[header.run_id] = beyond(runs[header.run_id], sum(earlier, _counted_twice(attempt)))
    snapshots = [node.snapshot for node in nodes if node.snapshot]
    lead = attempt.lead.snapshot
    return History(
        header, attempt.status, snapshots, job.steps, job.tokens, job.samples, runs, lead
    )


def earlier_use(run_dir: Path, attempt: int, node: str) -> tuple[dict[str, float], Energy]:
    """What `node` counted in the attempts before `attempt`: by meter, and added up."""
    for number in range(attempt - 1, 0, -1):
        if last := read_side_file(layout.node_file(run_dir, number, node, layout.LEDGER_SUFFIX)):
            joules = dict(last.earlier_joules)
            for meter, state in zip(last.meters, last.states, strict=False):
                joules[meter.id] = joules.get(meter.id, 0.0) + (state.joules or 0.0)
            energy = add_meters(last.meters, [state.joules for state in last.states], last.parts)
            return joules, last.earlier_energy + energy
    return {}, Energy()


def beyond(totals: Totals, part: Totals) -> Totals:
    """What is left of `totals` without `part`. Only a surcharge can be negative."""
    left = {}
    for name in Totals.__struct_fields__[1:]:
        rest = getattr(totals, name) - getattr(part, name)
        left[name] = rest if name.endswith("surcharge") else max(0.0, rest)
    return Totals(totals.energy.minus(part.energy), **left)


def _priced(energy: Energy, header: Header, job: JobState) -> Totals:
    return Totals.priced(energy, header.pue, job.grams_per_kwh or 0.0, job.surcharge_per_joule)


def _counted_twice(attempt: Attempt) -> Totals:
    """What the attempt's nodes have recorded twice by reading the same meters, at mean power."""
    if attempt.lead is None or (job := attempt.lead.job) is None:
        return Totals()
    energy, gpu_seconds, node_seconds = Energy(), 0.0, 0.0
    for node, metering, spans in attempt.overlaps():
        for start, end, parts in (span for span in spans if span.end > span.start):
            seconds, devices = end - start, devices_elsewhere(metering, parts)
            kept = add_meters(node.meters, node.last.joules, by_meter(node.meters, parts))
            energy += node.energy.minus(kept).times(seconds / (node.last.time - metering.start))
            gpu_seconds += devices * seconds
            node_seconds += bool(devices) * seconds
    totals = _priced(energy, attempt.header, job)
    return replace(totals, gpu_seconds=gpu_seconds, node_seconds=node_seconds)


@cache
def _counted_twice_in(run_dir: Path, run_id: str, number: int) -> Totals:
    """Cached, since an attempt that another has followed no longer changes."""
    return _counted_twice(_read_ends(run_dir, number))


def _read_ends(run_dir: Path, number: int) -> Attempt:
    return Attempt(number, list(filter(None, map(_read_end, ledger_files(run_dir, number)))))


def _counted(node: NodeLedger) -> Energy:
    parts = node.snapshot.parts if node.snapshot else {}
    return add_meters(node.meters, node.last.joules, parts)


def _read_end(path: Path) -> NodeLedger | None:
    snapshot = read_side_file(path)
    if snapshot is None or (snapshot.header.lead and snapshot.status == "running"):
        # A killed lead's ledger may be ahead of its side file.
        return read_node(path, max_readings=1)
    return NodeLedger(snapshot.header, list(snapshot.meters), [snapshot.reading], [], snapshot)
