"""A recorded run as the samples that scraping it would have given.

The ledger keeps energy, caps and progress, so those have a history. Clocks, temperatures and
throttling do not. The run's totals are the report's own rows, so they end at the report's figures.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from greentrain.core.energy import Energy, MeterState, Totals, add_known, add_meters
from greentrain.core.numeric import interpolate
from greentrain.ledger import layout
from greentrain.ledger.reader import Attempt, NodeLedger, ledger_files, read_attempt, read_node
from greentrain.ledger.recorded_settings import recorded_settings
from greentrain.ledger.records import Action, BudgetState, JobState, Reading, Snapshot, Status
from greentrain.report.build import SERIES_ROWS, load_run
from greentrain.report.model import AttemptUse, Interval, Report
from greentrain_exporters.metrics import catalog as m
from greentrain_exporters.metrics.catalog import Level
from greentrain_exporters.metrics.samples import MetricSample, samples_of

ROW_SECONDS = 60.0  # well inside the two minutes after which dashboards call a run silent
_HEALTH = {m.FAULTS, m.RESTARTS, m.FAILED_READS, m.FILLED_JOULES}
_NOT_RECORDED = {m.NODE_IN_PHASE, m.NODE_THROTTLED}
Timed = Iterator[tuple[float, MetricSample]]


class Replay:
    def __init__(self, run_dir: Path) -> None:
        report = load_run(run_dir)
        if (rows := round(report.duration_seconds / ROW_SECONDS)) > SERIES_ROWS:
            report = load_run(run_dir, rows=rows)
        self.report = report
        self.node_files: dict[str, list[Path]] = {}  # each node's, oldest attempt first
        for attempt in layout.attempt_numbers(run_dir):
            for path in ledger_files(run_dir, attempt):
                self.node_files.setdefault(path.name, []).append(path)
        self._run_dir = run_dir

    def run_samples(self) -> Timed:
        totals = Totals()
        for number, rows in groupby(self.report.series, key=lambda row: row.attempt):
            if number == 0:  # carried in: a sum over runs would count it twice
                continue
            use = next(use for use in self.report.attempt_list if use.number == number)
            lead = read_attempt(self._run_dir, number, max_readings=1).main_node
            settings = recorded_settings(lead.header)
            for snapshot in _run_snapshots(self.report, use, lead, list(rows), totals):
                assert snapshot.job is not None
                totals = snapshot.job.totals
                for sample in samples_of(snapshot, settings, ["run"]):
                    yield snapshot.time, sample

    def node_samples(self, paths: Sequence[Path], levels: Sequence[Level]) -> Timed:
        earlier: dict[str, float] = {}
        energy = Energy()
        for node in filter(None, map(read_node, paths)):
            settings = recorded_settings(node.header)
            for snapshot in _node_snapshots(node, dict(earlier), energy):
                is_last = snapshot.reading is node.readings[-1]
                unknown = _NOT_RECORDED if is_last and node.snapshot else _NOT_RECORDED | _HEALTH
                for sample in samples_of(snapshot, settings, levels):
                    if sample.metric not in unknown:
                        yield snapshot.time, sample
            parts = node.snapshot.parts if node.snapshot else {}
            energy += add_meters(node.meters, node.last.joules, parts)
            for meter, joules in zip(node.meters, node.last.joules, strict=False):
                if joules is not None:
                    earlier[meter.id] = earlier.get(meter.id, 0.0) + joules


def _run_snapshots(
    report: Report, use: AttemptUse, lead: NodeLedger, rows: list[Interval], totals: Totals
) -> Iterator[Snapshot]:
    states = lead.of_type(JobState) + ([lead.job] if lead.job else [])
    state_times = [state.time for state in states]
    actions = lead.of_type(Action)
    action_times = [action.time for action in actions]
    counts = Counter[str](action.kind for action in report.actions if action.attempt < use.number)
    latest: dict[str, Action] = {}
    passed = 0
    for row in rows:
        seconds = row.end_time - row.start_time
        energy = Energy(row.gpu_joules, row.host_joules)
        power = energy.times(1 / seconds) if seconds > 0 else Energy()
        totals += Totals(
            energy,
            row.facility_joules,
            facility_grams=row.grams,
            seconds=seconds,
            node_seconds=seconds * use.nodes,
            gpu_seconds=seconds * row.gpus,
        )
        is_last = row is rows[-1]
        reached = len(actions) if is_last else bisect_right(action_times, row.end_time)
        for action in actions[passed:reached]:
            counts[action.kind] += 1
            latest[action.kind] = action
        passed = reached
        job = replace(
            _state_at(states, state_times, row.end_time),
            steps=use.last_step if is_last else row.step,
            totals=totals,
            runs={},
            nodes=use.nodes,
            devices=row.gpus,
            budgets=tuple(map(BudgetState, [item.budget for item in report.budgets], row.spent)),
            grams_per_kwh=row.grams_per_kwh,
            it_watts=power.it_joules,
            gpu_watts=power.gpu_joules,
        )
        if row.loss is not None and not is_last:
            job = replace(job, loss=row.loss)
        if is_last and states:  # the last state may be a moment younger than the last row
            job = replace(job, allowance=states[-1].allowance)
        if row is report.series[-1]:
            job = replace(job, tokens=report.tokens, samples=report.samples)
        yield Snapshot(
            time=row.end_time,
            header=lead.header,
            status=use.status if is_last else "running",
            pid=0,
            meters=tuple(lead.meters),
            reading=lead.last,
            job=job,
            actions=tuple(latest.values()),
            action_counts=dict(counts),
        )


def _state_at(states: Sequence[JobState], times: Sequence[float], time: float) -> JobState:
    """The lead's last recorded view, which can be minutes old; counts are interpolated."""
    if not states:
        return JobState(time=time)
    after = bisect_right(times, time)
    around = states[max(0, after - 1) : after + 1]
    at = [state.time for state in around]
    tokens = interpolate(time, at, [state.tokens for state in around])
    samples = interpolate(time, at, [state.samples for state in around])
    return replace(around[0], tokens=tokens, samples=samples)


def _node_snapshots(
    node: NodeLedger, earlier: dict[str, float], energy: Energy
) -> Iterator[Snapshot]:
    ending: Status = Attempt(node.header.attempt, [node]).status
    base = node.snapshot or Snapshot(
        time=0.0, header=node.header, status=ending, pid=0, reading=node.last
    )
    last_states = node.states
    for before, reading in zip([None, *node.readings], node.readings, strict=False):
        steps = reading.executed_steps - before.executed_steps if before else 0
        yield replace(
            base,
            time=reading.time,
            status=ending if reading is node.readings[-1] else "running",
            pid=0,
            meters=tuple(node.meters),
            states=tuple(_states(last_states, before, reading)),
            reading=reading,
            earlier_joules=earlier,
            earlier_energy=energy,
            step_seconds=(reading.time - before.time) / steps if before and steps > 0 else None,
        )


def _states(
    last_states: Sequence[MeterState], before: Reading | None, reading: Reading
) -> Iterator[MeterState]:
    for index, (last, joules) in enumerate(zip(last_states, reading.joules, strict=False)):
        earlier = add_known(before.joules[index : index + 1]) if before else None
        watts = None
        if before and earlier is not None and joules is not None and reading.time > before.time:
            watts = (joules - earlier) / (reading.time - before.time)
        yield MeterState(
            last.method,
            joules,
            filled_joules=last.filled_joules,
            watts=watts,
            cap_watts=add_known(reading.caps[index : index + 1]),
            found_cap_watts=last.found_cap_watts,
            failed_reads=last.failed_reads,
        )
