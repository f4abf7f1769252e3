"""What each stall cost: the job's energy between its start and end, at the rates of that time."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from greentrain.core.energy import Energy, Totals
from greentrain.ledger.records import Stall
from greentrain.report.analysis.attempts import RecordedAttempt
from greentrain.report.analysis.footprint import cost_of
from greentrain.report.analysis.rates import Rates
from greentrain.report.model import StallUse
from greentrain.settings import Settings


def priced_stalls(attempt: RecordedAttempt, rates: Rates, settings: Settings) -> Iterator[StallUse]:
    lead, summary, since = attempt.ledger.lead, attempt.summary, attempt.summary.start
    # The side file repeats the one that lasts, which matters if the ledger's end is lost.
    lasting = [attempt.job.stall] if attempt.job and attempt.job.stall else []
    records = sorted([*lasting, *(lead.of_type(Stall) if lead else ())], key=lambda one: one.time)
    for _, stall in sorted({record.start: record for record in records}.items()):
        end = stall.end or _next_step_time(attempt, stall)
        start, until = max(since, stall.start), min(end or summary.end, summary.end)
        if stall.recurs or until <= start:
            continue
        totals, since = _spent(attempt, rates, start, until), until
        is_known, cost = totals.energy.it_joules is not None, cost_of(totals, settings)
        is_live = summary.status == "running"
        yield StallUse(
            attempt=summary.number,
            step=stall.step,
            start_time=start,
            seconds=until - start,
            outcome=(
                "aborted"
                if stall.aborted
                else "resumed"
                if end
                else "ongoing"
                if is_live
                else "ended"
            ),
            gpu_joules=totals.energy.gpu_joules,
            it_joules=totals.energy.it_joules,
            facility_joules=totals.facility_joules if is_known else None,
            grams=totals.facility_grams if is_known else None,
            cost=cost.amount if cost else None,
            ranks_behind=stall.ranks_behind,
            place=stall.place,
            stacks=stall.stacks,
        )


def _next_step_time(attempt: RecordedAttempt, stall: Stall) -> float | None:
    """For a stall whose end was not recorded, as when its agent was replaced."""
    readings = zip(attempt.curves.times, attempt.curves.steps, strict=False)
    return next((time for time, step in readings if time > stall.time and step > stall.step), None)


def _spent(attempt: RecordedAttempt, rates: Rates, start: float, end: float) -> Totals:
    curves, known = attempt.curves, attempt.summary.energy
    pue, intensities, surcharges = rates
    changes = (*intensities.times_within(start, end), *surcharges.times_within(start, end))
    times, whole = sorted({start, *changes, end}), Totals()
    gpu, host = curves.sample(times)
    for at, begin in enumerate(times[:-1]):
        energy = Energy(
            None if known.gpu_joules is None else gpu[at + 1] - gpu[at],
            None if known.host_joules is None else host[at + 1] - host[at],
        )
        whole += Totals.priced(energy, pue, intensities.at(begin), surcharges.at(begin))
    seconds, gpu_seconds = end - start, curves.gpu_seconds(start, end)
    return replace(
        whole, seconds=seconds, node_seconds=seconds * curves.nodes, gpu_seconds=gpu_seconds
    )
