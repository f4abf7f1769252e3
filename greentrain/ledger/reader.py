"""Reading a run directory, whether its run is live, ended, killed or damaged."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import chain, groupby
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.energy import Energy, Meter, MeterState, add_meters
from greentrain.core.errors import LedgerError
from greentrain.core.processes import still_runs
from greentrain.ledger import layout
from greentrain.ledger.lines import MAX_LINE_BYTES, READING_PREFIX, DamagedLine, decode_line
from greentrain.ledger.overlap import Metering, Span, metering_of, share_out
from greentrain.ledger.records import (
    FORMAT,
    Header,
    IntensityChanged,
    JobState,
    Loss,
    MeterAdded,
    Methods,
    PriceChanged,
    Reading,
    Record,
    Snapshot,
    Status,
)

R = TypeVar("R")
Periodic = Reading | JobState | Loss | IntensityChanged | PriceChanged  # a long run has thousands
# A live agent rewrites its side file every second; the rest allows for clocks and caches.
STALE_SECONDS = 90.0
_TYPICAL_READING_BYTES = 300
_BLOCK_BYTES = 1 << 16


class NodeLedger(Struct):
    """One node in one attempt."""

    header: Header
    meters: list[Meter] = []
    readings: list[Reading] = []  # the newest is always kept
    events: list[Record] = []
    snapshot: Snapshot | None = None
    damaged_lines: int = 0
    turns: list[Reading] = []  # the last reading of each agent that handed the attempt over
    opening: Header | None = None  # as the first of those agents wrote it

    def of_type(self, kind: type[R]) -> list[R]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def last(self) -> Reading:
        if self.readings:
            return self.readings[-1]
        return Reading(time=self.header.time, step=self.header.first_step)

    @property
    def energy(self) -> Energy:
        return add_meters(self.meters, self.last.joules)

    @property
    def metering(self) -> Metering:
        machine = (self.snapshot and self.snapshot.machine) or self.header.node
        return metering_of(machine, self.header.time, self.last.time, self.meters)

    @property
    def states(self) -> list[MeterState]:
        """Each meter's last state. Without a snapshot, only method and joules are known."""
        if self.snapshot and self.snapshot.reading.time >= self.last.time:
            return list(self.snapshot.states)
        changes = self.of_type(Methods)
        methods = dict(enumerate(changes[-1].methods if changes else ()))
        return [
            MeterState(methods.get(index, "unmeasured" if joules is None else "estimated"), joules)
            for index, joules in enumerate(self.last.joules)
        ]

    @property
    def job(self) -> JobState | None:
        states = self.of_type(JobState)[-1:]
        if self.snapshot and self.snapshot.job:
            states.append(self.snapshot.job)
        return max(reversed(states), key=lambda state: state.time, default=None)


class Attempt(Struct):
    """The ledgers of one start of the job."""

    number: int
    nodes: list[NodeLedger]

    @property
    def lead(self) -> NodeLedger | None:
        return next((node for node in self.nodes if node.header.lead), None)

    @property
    def main_node(self) -> NodeLedger:
        """The lead, or the first node if the lead's files are lost."""
        return self.lead or self.nodes[0]

    @property
    def header(self) -> Header:
        return self.main_node.header

    @property
    def missing_nodes(self) -> list[str]:
        """Nodes whose files are not here. The lead's JobState still holds their energy."""
        return sorted(set(self.header.nodes) - {node.header.node for node in self.nodes})

    @property
    def status(self) -> Status:
        snapshot = self.main_node.snapshot
        if snapshot is None or (snapshot.status == "running" and not is_live(snapshot)):
            return "interrupted"
        return snapshot.status

    def overlaps(self) -> Iterator[tuple[NodeLedger, Metering, list[Span]]]:
        """Each node, what it read, and the spans in which a node before it counts some of that."""
        nodes = sorted(self.nodes, key=lambda node: (not node.header.lead, node.header.ranks))
        meterings = [node.metering for node in nodes]
        return zip(nodes, meterings, share_out(meterings), strict=True)


def read_run(run_dir: Path, max_readings: int | None = None) -> list[Attempt]:
    """Every attempt that has a readable ledger, oldest first. There is at least one."""
    found = (read_attempt(run_dir, n, max_readings) for n in layout.attempt_numbers(run_dir))
    if attempts := [attempt for attempt in found if attempt.nodes]:
        return attempts
    raise no_run_error(run_dir)


def read_attempt(run_dir: Path, number: int, max_readings: int | None = None) -> Attempt:
    nodes = (read_node(path, max_readings) for path in ledger_files(run_dir, number))
    return Attempt(number, [node for node in nodes if node])


def no_run_error(run_dir: Path) -> LedgerError:
    hint = "Give the run's run_dir"
    if not run_dir.is_dir():
        return LedgerError(f"{run_dir} is not a folder. {hint}")
    if inner := sorted(path.parent for path in run_dir.glob("*/attempt-0001")):
        hint = f"It holds runs, such as {inner[-1]}"
    return LedgerError(f"{run_dir} has no readable greentrain ledger. {hint}")


def ledger_files(run_dir: Path, attempt: int) -> list[Path]:
    """One path per node, even where only its side file is left."""
    folder = layout.attempt_dir(run_dir, attempt)
    stems = {
        path.name.removesuffix(suffix)
        for suffix in (layout.LEDGER_SUFFIX, layout.LATEST_SUFFIX)
        for path in folder.glob(f"*{suffix}")
    }
    return [folder / (stem + layout.LEDGER_SUFFIX) for stem in sorted(stems)]


def read_node(
    path: Path, max_readings: int | None = None, stream: Callable[[Periodic], None] | None = None
) -> NodeLedger | None:
    """Keeps about `max_readings`, evenly spread. They are cumulative, so no energy is lost.

    With `stream`, periodic records go there as they are read, and only each type's last is kept.
    """
    records, damaged = _read_records(path, max_readings, stream)
    if side := read_side_file(path):
        records.append(side)
    snapshots = [record for record in records if isinstance(record, Snapshot)]
    snapshot = max(snapshots, key=lambda item: (item.time, item.status != "running"), default=None)
    # A monitor inside `greentrain run` takes the attempt over, and writes a newer header.
    headers = [record for record in records if isinstance(record, Header)]
    headers += [snapshot.header] if snapshot else []
    if not headers:
        return None
    first = headers[0]
    kept = ("time", "first_step", "first_tokens", "first_samples")
    header = replace(headers[-1], **{name: getattr(first, name) for name in kept})
    _check_format(header, path)
    node = NodeLedger(header, snapshot=snapshot, damaged_lines=damaged, opening=first)
    last_start = max((n for n, item in enumerate(records) if isinstance(item, Header)), default=0)
    node.turns = [item.reading for item in records[:last_start] if isinstance(item, Snapshot)]
    for record in records:
        if isinstance(record, Reading):
            node.readings.append(record)
        elif isinstance(record, MeterAdded):
            node.meters.append(record.meter)
        elif not isinstance(record, Header | Snapshot):
            node.events.append(record)
    if snapshot:
        if len(snapshot.meters) >= len(node.meters):
            node.meters = list(snapshot.meters)
        if snapshot.reading.time >= node.last.time and snapshot.reading != node.last:
            node.readings.append(snapshot.reading)
            if stream:
                stream(snapshot.reading)
    return node


def read_side_file(ledger_path: Path) -> Snapshot | None:
    """The node's latest snapshot, without reading its ledger."""
    try:
        with ledger_path.with_suffix(layout.LATEST_SUFFIX).open("rb") as file:
            record = decode_line(file.read(MAX_LINE_BYTES))
    except (OSError, DamagedLine):
        return None
    if not isinstance(record, Snapshot):
        return None
    _check_format(record.header, ledger_path)
    return record


def is_live(snapshot: Snapshot) -> bool:
    """Whether the agent that wrote `snapshot` is still at work, as far as can be told from here."""
    if snapshot.status != "running" or time.time() - snapshot.time > STALE_SECONDS:
        return False
    return still_runs(snapshot.machine, snapshot.pid, snapshot.born) is not False


def _check_format(header: Header, path: Path) -> None:
    if header.format > FORMAT:
        raise LedgerError(
            f"{path} has format {header.format}, from greentrain {header.version}. "
            "Upgrade greentrain to read it"
        )


def _read_records(
    path: Path, max_readings: int | None, stream: Callable[[Periodic], None] | None
) -> tuple[list[Record], int]:
    records: list[Record] = []
    latest: dict[type, Record] = {}
    damaged = 0
    try:
        for line in _thinned_lines(path, max_readings):
            try:
                record = decode_line(line)
            except DamagedLine:
                damaged += bool(line.strip())
                continue
            if stream and isinstance(record, Periodic):
                stream(record)
                latest[type(record)] = record
            elif record is not None:
                records.append(record)
    except OSError:
        damaged += 1
    return [*records, *latest.values()], damaged


def _thinned_lines(path: Path, max_readings: int | None) -> Iterator[bytes]:
    """Every event, every n-th reading, and the last two readings, in case the last is torn."""
    size = path.stat().st_size
    stride = 1 + size // (_TYPICAL_READING_BYTES * max_readings) if max_readings else 1
    skipped: list[bytes] = []
    seen = 0
    if stride == 1:
        yield from chain.from_iterable(_blocks_of_lines(path))
        return
    for is_reading, lines in _runs_of_lines(path):
        if not is_reading:
            yield from lines
            continue
        first = -seen % stride
        yield from lines[first::stride]
        seen += len(lines)
        since_kept = (seen - 1) % stride
        skipped = (skipped + lines[-2:])[-min(2, since_kept) :] if since_kept else []
    yield from skipped


def _runs_of_lines(path: Path) -> Iterator[tuple[bool, list[bytes]]]:
    """Neighbouring lines that are all readings, or none. Most are never looked at one by one."""

    def is_reading(line: bytes) -> bool:
        return line.startswith(READING_PREFIX)

    for lines in _blocks_of_lines(path):
        # If the first and the last in sorted order share a prefix, so do all between.
        if is_reading(min(lines)) and is_reading(max(lines)):
            yield True, lines
        else:
            yield from ((kind, list(run)) for kind, run in groupby(lines, is_reading))


def _blocks_of_lines(path: Path) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            yield BytesIO(block + file.readline(MAX_LINE_BYTES)).readlines()
