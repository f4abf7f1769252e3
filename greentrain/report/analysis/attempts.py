"""Reading a run's attempts one at a time, so that only one's ledgers need be in memory."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from operator import sub
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.energy import Energy, Meter, Totals
from greentrain.core.gaps import NODE_SILENT_SECONDS
from greentrain.ledger import layout
from greentrain.ledger.overlap import Metering
from greentrain.ledger.reader import Attempt, NodeLedger, ledger_files, no_run_error, read_node
from greentrain.ledger.records import Header, Restored, Status
from greentrain.report.analysis.curves import (
    AttemptCurves,
    EnergyCurve,
    add_curves,
    latest_index,
    running_max,
)
from greentrain.report.analysis.losses import LossColumns
from greentrain.report.analysis.meter_overlap import (
    MeterOverlap,
    counted_curve,
    keep_counted,
    meter_curves,
)
from greentrain.report.analysis.node_series import NodeSeries
from greentrain.report.analysis.rates import Rates, recovered_intensities
from greentrain.report.coverage import Coverage, partial_coverage
from greentrain.report.model import add_fields

# Readings kept over all files. Only a very large run is thinned, and its energy stays exact.
MAX_READINGS = 400_000
MIN_READINGS_PER_FILE = 100
SKEW_SECONDS = 60.0
_COVER_POINTS = 500
_TIME_ROUNDING = 1e-3
Progress = tuple[int, float, float]  # steps, tokens and samples


class AttemptSummary(Struct, frozen=True, kw_only=True):
    """The few facts that are kept of every attempt, with or without a ledger."""

    number: int  # 0 if it has no ledger in this folder
    id: str
    run_id: str
    user: str | None = None
    account: str | None = None
    status: Status = "interrupted"
    start: float
    end: float
    nodes: int = 1
    energy: Energy
    covered: Energy = Energy()  # the part of `energy` that only the lead's record holds
    first: Progress
    last: Progress
    processed: Progress  # repeated steps included
    unread_gpus: int
    coverage: Coverage | None = None
    has_lead: bool = False
    damaged_lines: int = 0
    carried: Totals | None = None  # what it knew to have been spent in other folders
    meterings: dict[str, Metering] = {}  # by node, in the order in which shared meters count


class RecordedAttempt:
    """One attempt's ledgers, set on the lead's clock and with each shared meter counted once.

    Nodes whose files are missing or end early are filled in from the lead's record: see `cover`.
    """

    def __init__(
        self,
        ledger: Attempt,
        curves: list[EnergyCurve],
        series: NodeSeries,
        shared: MeterOverlap,
        attempts: int,
    ) -> None:
        """`curves` are in the order of the nodes. `series` is the lead's, or else the first's.

        `attempts` is how many the run has, which share the room for losses.
        """
        self.ledger, self.series, self.shared = ledger, series, shared
        header, lead, nodes = ledger.header, ledger.lead, ledger.nodes
        self.job = job = lead.job if lead else None
        self.missing_nodes = ledger.missing_nodes
        _align_clocks(ledger, curves)
        # The lead's span is what the budget was kept by.
        ends = [lead.last.time] if lead and _has_ended(lead) else [curve.end for curve in curves]
        start, end = header.time, max(header.time, *ends, job.time if job else 0.0)
        self.silent_nodes = [
            node.header.node
            for node, curve in zip(nodes, curves, strict=True)
            if job
            and node is not lead
            and not _has_ended(node)
            and job.time - curve.end > NODE_SILENT_SECONDS
        ]
        self.cover = self._cover(curves)
        self.node_count = len(nodes) + len(self.missing_nodes)
        self.machine_count, self.gpu_count = self._count_hardware()
        times = running_max(series.times, start)
        steps = array("d", [header.first_step]) + series.steps
        restores = lead.of_type(Restored) if lead else []
        self.restores = _correct_first_step(header, restores, times, steps, series.losses)
        meters = [meter for node in nodes for meter in node.meters]
        self.curves = AttemptCurves(
            energy=[*curves, self.cover] if self.cover else curves,
            nodes=self.machine_count,
            gpus=self.gpu_count,
            late_gpus=[(start + m.from_seconds, m.devices) for m in meters if m.from_seconds],
            times=times,
            steps=steps,
            caps=array("d", series.caps[:1] or [0.0]) + series.caps,
            losses=series.losses.stretches(attempts),
        )
        intensities = series.intensities or recovered_intensities(header, job, end)
        self.rates = Rates(header.pue, intensities, series.surcharges)
        self.summary = self._summary(start, end)

    def _cover(self, curves: list[EnergyCurve]) -> EnergyCurve | None:
        """What the lead counted for the job, less what the nodes' own ledgers hold."""
        if not (self.job and (self.silent_nodes or self.missing_nodes)):
            return None
        series, final = self.series, self.job.attempt_energy
        stride = 1 + len(series.job_times) // _COVER_POINTS
        times = [*series.job_times[::stride], self.job.time]
        gpu, host = add_curves(curves, times)
        return EnergyCurve(
            final.minus(Energy(gpu[-1], host[-1])),
            self.ledger.header.time,
            times,
            map(sub, [*series.job_gpu[::stride], final.gpu_joules or 0.0], gpu),
            map(sub, [*series.job_host[::stride], final.host_joules or 0.0], host),
        )

    def _count_hardware(self) -> tuple[int, int]:
        """Machines and GPUs. Containers that have a GPU in common are one machine."""
        job, elsewhere = self.job, self.shared.devices
        machines = self.node_count - len(elsewhere)
        gpus = sum(meter.devices for node in self.ledger.nodes for meter in node.meters)
        gpus -= round(sum(elsewhere.values()))
        if job and self.missing_nodes:
            return min(job.nodes, machines), max(gpus, job.devices)
        return machines, max(gpus, job.devices if job and not elsewhere else 0)

    def _summary(self, start: float, end: float) -> AttemptSummary:
        ledger, header, restores = self.ledger, self.ledger.header, self.restores
        processed = self._processed()
        first = header.first_step, header.first_tokens, header.first_samples
        if restores:
            first = restores[0].step, restores[0].tokens, restores[0].samples
        carried = [item.carried for item in (self.job, *reversed(restores)) if item]
        return AttemptSummary(
            number=ledger.number,
            id=header.identity,
            run_id=header.run_id,
            user=header.user,
            account=header.account,
            status=ledger.status,
            start=start,
            end=end,
            nodes=self.node_count,
            energy=sum((curve.total for curve in self.curves.energy), Energy()),
            covered=self.cover.total if self.cover else Energy(),
            first=first,
            last=self._last_progress(processed),
            processed=processed,
            # A record that ends before a GPU's first reading does not show that it has none.
            unread_gpus=sum(
                meter.covers == "gpu" and joules is None
                for node in ledger.nodes
                for meter, joules in zip(node.meters, node.last.joules, strict=False)
                if (node.header.node, meter.id) not in self.shared.owners
            ),
            coverage=partial_coverage(header, self.job),
            has_lead=ledger.lead is not None,
            damaged_lines=sum(node.damaged_lines for node in ledger.nodes),
            carried=next(filter(None, carried), None),
            meterings=self.shared.meterings,
        )

    def _processed(self) -> Progress:
        # Each turn of `greentrain run`, or of a Monitor inside it, counts from zero.
        turns = [(*node.turns, node.last) for node in self.ledger.nodes]
        done = [add_fields(ends, "executed_steps", "tokens", "samples") for ends in turns]
        steps = max(node.executed_steps for node in done)

        def total(unit: str) -> float:
            if self.cover is None:
                return float(sum(getattr(node, unit) for node in done))
            per_step = [getattr(n, unit) / n.executed_steps for n in done if n.executed_steps]
            return float(steps * self.node_count * sum(per_step) / max(1, len(per_step)))

        return steps, total("tokens"), total("samples")

    def _last_progress(self, processed: Progress) -> Progress:
        job, last = self.job, self.ledger.main_node.last
        header, (_, tokens, samples) = self.ledger.header, processed
        if job is None:
            return last.step, header.first_tokens + tokens, header.first_samples + samples
        if job.time >= last.time - 1 or last.step <= job.steps:
            return job.steps, job.tokens, job.samples
        # The side file is lost, and readings went on after the last JobState.
        if job.steps:
            tokens, samples = (count * last.step / job.steps for count in (job.tokens, job.samples))
        return last.step, tokens, samples


class AttemptReader:
    """Yields a run's attempts, oldest first. It reads `last` ahead, for the run's settings."""

    def __init__(self, run_dir: Path, progress: Callable[[int, int], None] | None) -> None:
        self._run_dir, self._progress = run_dir, progress
        self._numbers = layout.attempt_numbers(run_dir)
        self._files = sum(len(ledger_files(run_dir, number)) for number in self._numbers)
        self._attempts, self._files_read = len(self._numbers), 0
        self._max_readings = max(MIN_READINGS_PER_FILE, MAX_READINGS // max(1, self._files))
        self.unreadable_files: list[Path] = []
        while self._numbers:
            if last := self._read(self._numbers.pop()):
                self.last = last
                return
        raise no_run_error(run_dir)

    def __iter__(self) -> Iterator[RecordedAttempt]:
        yield from filter(None, map(self._read, self._numbers))
        yield self.last

    def _read(self, number: int) -> RecordedAttempt | None:
        ledger, main_series = Attempt(number, []), NodeSeries()
        curves: dict[int, EnergyCurve] = {}
        paths: dict[int, Path] = {}
        for path in ledger_files(self._run_dir, number):
            series = NodeSeries()
            if node := read_node(path, self._max_readings, series.add):
                ledger.nodes.append(node)
                curves[id(node)], paths[id(node)] = _energy_curve(node, series), path
                series.drop_joules()
                if (node.header.lead or len(ledger.nodes) == 1) and ledger.main_node is node:
                    main_series = series
            else:
                self.unreadable_files.append(path)
            self._files_read += 1
            if self._progress:
                self._progress(self._files_read, self._files)
        if not ledger.nodes:
            return None
        shared = MeterOverlap(ledger)
        for node, spans in shared.spans:
            # Only now is it known that this node's meters are needed one by one.
            raw = meter_curves(node, paths[id(node)], self._max_readings)
            curves[id(node)], joules = counted_curve(node, raw, spans)
            keep_counted(node, joules)
        return RecordedAttempt(ledger, list(curves.values()), main_series, shared, self._attempts)


def _has_ended(node: NodeLedger) -> bool:
    return node.snapshot is not None and node.snapshot.status != "running"


def _align_clocks(ledger: Attempt, curves: list[EnergyCurve]) -> None:
    """A node whose record lies outside the lead's has another clock, not another start."""
    start, end = ledger.header.time, ledger.main_node.last.time
    for node, curve in zip(ledger.nodes, curves, strict=True):
        offset = node.header.time - start
        if offset < -SKEW_SECONDS or min(offset, curve.end - end) > SKEW_SECONDS:
            curve.times = array("d", (time - offset for time in curve.times))


def _energy_curve(node: NodeLedger, series: NodeSeries) -> EnergyCurve:
    gpu, host = (series.weighted_joules(_weights(node.meters, gpu)) for gpu in (True, False))
    return EnergyCurve(node.energy, node.header.time, series.times, gpu, host)


def _weights(meters: Sequence[Meter], gpu: bool) -> list[float]:
    """`add_meters` as a weighted sum, which is ten times faster over a month of readings."""
    counted = [meter for meter in meters if (meter.covers == "gpu") == gpu]
    inside = [inner for meter in counted for inner in meter.contains]
    return [float((meter in counted) - inside.count(meter.id)) for meter in meters]


def _correct_first_step(
    header: Header,
    restores: list[Restored],
    times: Sequence[float],
    steps: MutableSequence[float],
    losses: LossColumns,
) -> list[Restored]:
    """Correct `steps`, the losses and the restores, if the attempt learned late where it set out.

    A loop that loads no state is taken to go on from the last step. Once it runs past the total,
    it is known to have started again, and a restore records that.
    """
    first = header.first_step
    early: list[Restored] = []  # those that hold from before the first step
    for record in restores:
        if record.from_step != (early[-1].step if early else first):
            break
        early.append(record)
    if not early:
        return restores
    if len(early) == 1 and steps[latest_index(times, early[0].time - _TIME_ROUNDING)] == first:
        return restores  # a checkpoint that was loaded in time
    for record in early:
        for written, column in ((times, steps), (losses.written, losses.steps)):
            for index in range(bisect_left(written, record.time - _TIME_ROUNDING)):
                column[index] = max(0, column[index] + record.step - record.from_step)
    return [replace(early[-1], time=header.time, from_step=first), *restores[len(early) :]]
