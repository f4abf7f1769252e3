"""One pass over a run's attempts, from their ledgers to the figures of the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from operator import add
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.places import world
from greentrain.core.energy import Totals
from greentrain.core.units import HOUR
from greentrain.ledger.recorded_settings import recorded_settings
from greentrain.ledger.records import Note
from greentrain.report.analysis import checkpoint_attempts, footprint, meters, pricing
from greentrain.report.analysis.attempts import AttemptReader, AttemptSummary
from greentrain.report.analysis.balance import BalanceTotals
from greentrain.report.analysis.budgets import budget_uses
from greentrain.report.analysis.pricing import PricedAttempt
from greentrain.report.analysis.rates import Rates, repriced_settings, repricing
from greentrain.report.analysis.work import WorkTotals, saving_of
from greentrain.report.model import AttemptUse, Interval, Report, Share
from greentrain.settings import Settings

_INTENSITIES_KEPT = 1000  # the run's first, among which a carried attempt's source is looked for
_Attempts = list[tuple[AttemptSummary, PricedAttempt]]


@dataclass(frozen=True)
class RunAnalysis:
    """A report that has no sentences yet, and the facts that those need besides."""

    report: Report
    as_run: Settings
    settings: Settings  # as it is priced now
    attempts: list[AttemptSummary]  # those with a ledger here
    warnings: dict[str, tuple[int, str]]  # by key: the last attempt that raised it, and its text
    unreadable_files: list[Path]


def analyse_run(
    run_dir: Path, rows: int, asked: Mapping[str, Any], progress: Callable[[int, int], None] | None
) -> RunAnalysis:
    """`asked` holds the settings that price the run again, if any."""
    reader = AttemptReader(run_dir, progress)
    last, recorded = reader.last, iter(reader)
    header, job = last.ledger.header, last.job
    as_run = recorded_settings(header)
    settings = repriced_settings(as_run, asked) if asked else as_run

    def reprice_from(start: float) -> Callable[[Rates], Rates] | None:
        return repricing(settings, asked, start, last.summary.end) if asked else None

    first = next(recorded)
    pricer = pricing.Pricer(rows, as_run, reprice_from(first.summary.start))
    breakdown, work, balance = meters.EnergyBreakdown(), WorkTotals(), BalanceTotals()
    summaries: list[AttemptSummary] = []
    intensities: list[Intensity] = []
    warnings: dict[str, tuple[int, str]] = {}
    for attempt in chain([first], recorded):
        summaries.append(attempt.summary)
        pricer.add(attempt.curves, attempt.rates)
        for totals in (breakdown, work, balance):
            totals.add(attempt)
        intensities += islice(attempt.rates.intensities, _INTENSITIES_KEPT - len(intensities))
        notes = (note for node in attempt.ledger.nodes for note in node.of_type(Note))
        warnings |= {n.key: (attempt.ledger.number, n.text) for n in notes if n.warning}
    own = list(zip(summaries, pricer.finish(), strict=True))
    own_now, own_then = _totals(own)

    spendings = checkpoint_attempts.find_carried(run_dir, summaries, job, own_then)
    reprice = reprice_from(spendings[0].start) if spendings else None
    intensities.append(world().intensity)
    carried = [
        (
            checkpoint_attempts.carried_summary(item),
            checkpoint_attempts.price_carried(item, intensities, as_run, reprice),
        )
        for item in spendings
    ]
    carried_now, carried_then = _totals(carried)

    now, then = own_now + carried_now, own_then + carried_then
    every = [summary for summary, _ in (*carried, *own)]
    own_meters = breakdown.meters()
    gpus = [meter for meter in own_meters if meter.covers == "gpu"]
    all_meters = [*checkpoint_attempts.carried_meters(spendings, job, gpus), *own_meters]
    energy = meters.energy_use(every, all_meters, now, settings)
    sources = pricing.merge_sources(priced for _, priced in (*own, *carried))
    is_steered = any(action.kind not in ("stop", "pause") for action in work.actions)
    listed = [_as_one(carried, as_run), *own] if carried else own
    steps, tokens = last.summary.last
    report = Report(
        name=header.name,
        project=header.project,
        run_id=header.run_id,
        version=header.version,
        status=last.summary.status,
        attempts=len(every),
        steps=steps,
        steps_counted=bool(steps) or not header.wrapper,
        total_steps=settings.total_steps,
        tokens=tokens,
        total_tokens=settings.total_tokens,
        duration_seconds=now.seconds,
        start_time=min(summary.start for summary in every),
        end_time=last.summary.end,
        gpus=last.gpu_count,
        gpu_hours=now.gpu_seconds / HOUR,
        node_hours=now.node_seconds / HOUR,
        hardware=meters.describe_hardware(last),
        coverage=next((item.coverage for item in reversed(summaries) if item.coverage), None),
        site=settings.site,
        region=settings.region,
        scope=settings.scope,
        repriced=sorted(asked),
        budgets=budget_uses(as_run, own_then, carried_then, energy, job),
        deadline_time=job.deadline if job else None,
        resume_time=job.resume_time if job else None,
        energy=energy,
        emissions=footprint.emissions_of(energy, now, sources, all_meters, settings),
        water=footprint.water_of(energy, settings),
        cost=footprint.cost_of(now, settings),
        carried=checkpoint_attempts.carried_part(spendings, carried_now, header.run_id)
        if carried
        else None,
        repeated=work.repeated,
        throughput=work.throughput(every, now, gpus, settings),
        saving=saving_of(last, then, now, settings.scope, work.curve) if is_steered else None,
        balance=balance.use(gpus),
        devices=gpus,
        host_meters=[meter for meter in own_meters if meter.covers != "gpu"],
        outliers=meters.find_outliers(gpus),
        nodes=breakdown.nodes(),
        phases=breakdown.phases(now),
        attempt_list=[_attempt_use(*pair) for pair in listed],
        shares=list(_shares([*carried, *own])),
        actions=work.actions,
        curve=work.curve,
        series=list(_running_sums(row for _, priced in listed for row in priced.rows)),
    )
    return RunAnalysis(
        report, as_run, settings, summaries, warnings, sorted(reader.unreadable_files)
    )


def _totals(attempts: _Attempts) -> tuple[Totals, Totals]:
    """As they are priced now, and as they were when they ran."""
    return (
        sum((priced.totals for _, priced in attempts), Totals()),
        sum((priced.as_run for _, priced in attempts), Totals()),
    )


def _as_one(carried: _Attempts, as_run: Settings) -> tuple[AttemptSummary, PricedAttempt]:
    """All carried attempts as attempt 0, which the list of attempts and the series begin with."""
    (now, then), (first, priced), last = _totals(carried), carried[0], carried[-1][0].last
    end, source = first.start + now.seconds, priced.sources[0]
    nodes = round(now.node_seconds / now.seconds) if now.seconds else 1
    row = pricing.series_row(
        now,
        source.lowest_grams_per_kwh,
        attempt=0,
        start_time=first.start,
        end_time=end,
        step=last[0],
        intensity_filled=bool(source.filled),
        gpus=round(now.gpu_seconds / now.seconds) if now.seconds else 0,
        cap_watts=None,
        spent=pricing.spent_by_budget(then, as_run),
    )
    whole = replace(
        first, id="", end=end, nodes=nodes, energy=now.energy, first=(0, 0.0), last=last
    )
    return whole, PricedAttempt(now, then, [row], [])


def _attempt_use(summary: AttemptSummary, priced: PricedAttempt) -> AttemptUse:
    return AttemptUse(
        number=summary.number,
        id=summary.id,
        status=summary.status,
        start_time=summary.start,
        end_time=summary.end,
        first_step=summary.first[0],
        last_step=summary.last[0],
        nodes=summary.nodes,
        it_joules=summary.energy.it_joules,
        grams=priced.totals.facility_grams,
    )


def _shares(attempts: _Attempts) -> Iterator[Share]:
    """In the order of time: another copy of the folder may have made one between two of ours."""
    ordered = [*sorted(attempts[:-1], key=lambda pair: pair[0].start), attempts[-1]]
    edges = [*(summary.first for summary, _ in ordered), attempts[-1][0].last]
    # The first may have set out from a checkpoint whose work is no part of this run.
    edges[0] = edges[0] if edges[0][0] > 0 else (0, 0.0)
    for (summary, priced), (first, last) in zip(ordered, pairwise(edges), strict=True):
        totals = priced.totals
        is_known = totals.energy.it_joules is not None
        yield Share(
            id=summary.id,
            run_id=summary.run_id,
            carried=summary.number == 0,
            start_time=summary.start,
            duration_seconds=totals.seconds,
            gpu_hours=totals.gpu_seconds / HOUR,
            steps=last[0] - first[0],
            tokens=last[1] - first[1],
            gpu_joules=totals.energy.gpu_joules,
            host_joules=totals.energy.host_joules,
            facility_joules=totals.facility_joules if is_known else None,
            operational_grams=totals.facility_grams if is_known else None,
        )


def _running_sums(rows: Iterable[Interval]) -> Iterator[Interval]:
    spent: list[float] = []
    for row in rows:
        spent = list(map(add, spent, row.spent)) if spent else row.spent
        yield replace(row, spent=spent)
