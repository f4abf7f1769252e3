"""Pricing energy, each stretch of time at the intensity and the price in force during it."""

from __future__ import annotations

import dataclasses
import math
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Mapping
from heapq import heappop, heappush, merge
from itertools import groupby
from operator import add, attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.core.energy import Energy, Totals
from greentrain.core.numeric import interpolate
from greentrain.core.units import JOULES_PER_KWH
from greentrain.report.analysis.attempts import AttemptSummary, RecordedAttempt
from greentrain.report.analysis.curves import AttemptCurves, latest_index
from greentrain.report.analysis.losses import Stretch, mean_of
from greentrain.report.analysis.rates import Rates
from greentrain.report.model import IntensityUse, Interval, add_fields
from greentrain.settings import Settings

_SOURCE_FIELDS = ("source", "place", "signal", "basis", "resolution", "filled")


class PricedAttempt(Struct):
    summary: AttemptSummary
    totals: Totals
    as_run: Totals  # at the rates of the time, by which the budget is judged
    rows: list[Interval]  # each one's `spent` is its own, not yet a running sum
    sources: list[IntensityUse]
    losses: list[Stretch] = []  # with what this attempt had spent by each
    unlisted_joules: float = 0.0  # of the facility's, used while a price series had no price


class Pricer:
    """Prices a run's attempts as they are read, and shares out the series' rows by duration.

    An attempt's curves are kept only while it may still get more than one row. That holds for
    fewer attempts than there are rows, however many the run has.
    """

    def __init__(self, rows: int, settings: Settings, new_rates: Mapping[str, Any]) -> None:
        """`settings` are those that the run had. `new_rates` replace fields of its `Rates`."""
        self._rows, self._settings, self._new_rates = rows, settings, new_rates
        self._seconds = 0.0
        self._waiting: list[tuple[float, int, AttemptSummary, AttemptCurves, Rates]] = []  # a heap
        self._priced: list[PricedAttempt] = []

    def add(self, attempt: RecordedAttempt) -> None:
        summary = attempt.summary
        seconds = summary.end - summary.start
        self._seconds += seconds
        heappush(self._waiting, (seconds, summary.number, summary, attempt.curves, attempt.rates))
        while self._waiting and self._rows_for(self._waiting[0][0]) <= 1:
            self._price_shortest()

    def finish(self) -> list[PricedAttempt]:
        """Oldest first."""
        while self._waiting:
            self._price_shortest()
        return sorted(self._priced, key=lambda priced: priced.summary.number)

    def _rows_for(self, seconds: float) -> int:
        return round(self._rows * seconds / (self._seconds or 1.0))

    def _price_shortest(self) -> None:
        seconds, _, summary, curves, rates = heappop(self._waiting)
        # More rows than readings would only invent detail.
        rows = max(1, min(self._rows_for(seconds), len(curves.times) - 1))
        priced = price(summary, curves, rates._replace(**self._new_rates), rows, self._settings)
        if self._new_rates:  # the budget is still judged by the old ones, which takes no losses
            then = price(
                summary, dataclasses.replace(curves, losses=()), rates, rows, self._settings
            )
            pairs = zip(priced.rows, then.rows, strict=True)
            series = [replace(a, spent=b.spent) for a, b in pairs]
            priced = replace(priced, as_run=then.totals, rows=series)
        self._priced.append(priced)


def price(
    summary: AttemptSummary, curves: AttemptCurves, rates: Rates, rows: int, settings: Settings
) -> PricedAttempt:
    """Its rows add up to the attempt exactly. There is always at least one."""
    start, end, total = summary.start, summary.end, summary.energy
    pue, intensities, surcharges = rates
    edges = [start + (end - start) * row / rows for row in range(rows)]
    waiting, losses = deque(curves.losses), list[Stretch]()
    by_loss = map(add, *curves.sample([item.time for item in waiting]))
    changes = merge(edges, *(one.times_within(start, end) for one in (intensities, surcharges)))
    knots = array("d", [start])
    knots.extend(time for time, _ in groupby(changes) if start < time < end)
    knots.append(end)
    gpu, host = curves.sample(knots)
    # What other nodes used just before the lead's start, or after its end, counts at that edge.
    gpu[0], gpu[-1] = 0.0, total.gpu_joules or 0.0
    host[0], host[-1] = 0.0, total.host_joules or 0.0
    whole, series, unlisted = Totals(), [], 0.0
    sources: dict[object, IntensityUse] = {}
    for _, stretches in groupby(range(len(knots) - 1), lambda at: bisect_right(edges, knots[at])):
        row, row_start, is_filled = Totals(), end, False
        earlier_losses = len(losses)
        for at in stretches:
            begin, finish = knots[at], knots[at + 1]
            energy = Energy(
                None if total.gpu_joules is None else gpu[at + 1] - gpu[at],
                None if total.host_joules is None else host[at + 1] - host[at],
            )
            intensity = intensities.intensity_at(begin)
            totals = replace(
                Totals.priced(energy, pue, intensity.grams_per_kwh, surcharges.at(begin)),
                seconds=finish - begin,
                node_seconds=(finish - begin) * curves.nodes,
                gpu_seconds=curves.gpu_seconds(begin, finish),
            )
            _add_source(sources, source_use(intensity, totals))
            before, row = (whole + row if waiting else whole), row + totals
            unlisted += totals.facility_joules * surcharges.gaps.at(begin)
            row_start, is_filled = min(row_start, begin), is_filled or bool(intensity.filled)
            it_joules = energy.it_joules or math.inf
            while waiting and (waiting[0].time <= finish or finish == end):
                # One rate holds throughout a stretch, so its totals are shared out by energy.
                loss, joules = waiting.popleft(), next(by_loss) - gpu[at] - host[at]
                seconds = min(max(loss.time, begin), finish) - begin
                share = 1.0 if loss.time >= end else joules / it_joules
                losses.append(loss.partway(before, totals, seconds, min(max(0.0, share), 1.0)))
        whole += row
        series.append(
            series_row(
                row,
                intensities.at(row_start),
                attempt=summary.number,
                start_time=row_start,
                end_time=finish,
                step=round(interpolate(finish, curves.times, curves.steps)),
                intensity_filled=is_filled,
                gpus=round(curves.gpus),
                cap_watts=curves.caps[latest_index(curves.times, (row_start + finish) / 2)] or None,
                spent=spent_by_budget(row, settings),
                loss=mean_of(losses[earlier_losses:], held_out=False),
                eval_loss=mean_of(losses[earlier_losses:], held_out=True),
            )
        )
    return PricedAttempt(summary, whole, whole, series, list(sources.values()), losses, unlisted)


def series_row(totals: Totals, idle_grams_per_kwh: float, **fields: Any) -> Interval:
    """`idle_grams_per_kwh` stands in for the mean intensity of a row without energy."""
    kwh = totals.facility_joules / JOULES_PER_KWH
    return Interval(
        gpu_joules=totals.energy.gpu_joules,
        host_joules=totals.energy.host_joules,
        facility_joules=totals.facility_joules,
        grams=totals.facility_grams,
        grams_per_kwh=round(totals.facility_grams / kwh if kwh else idle_grams_per_kwh, 6),
        **fields,
    )


def spent_by_budget(totals: Totals, settings: Settings) -> list[float]:
    usage = totals.usage(settings.scope, settings.price)
    return [getattr(usage, budget.dimension) for budget in settings.budget]


def source_use(intensity: Intensity, totals: Totals) -> IntensityUse:
    return IntensityUse(
        **{name: getattr(intensity, name) for name in _SOURCE_FIELDS},
        seconds=totals.seconds,
        facility_joules=totals.facility_joules,
        grams=totals.facility_grams,
        lowest_grams_per_kwh=intensity.grams_per_kwh,
        highest_grams_per_kwh=intensity.grams_per_kwh,
    )


def merge_sources(attempts: Iterable[PricedAttempt]) -> list[IntensityUse]:
    """One entry for each source and rule, the largest first."""
    sources: dict[object, IntensityUse] = {}
    for use in (use for attempt in attempts for use in attempt.sources):
        _add_source(sources, use)
    return sorted(sources.values(), key=lambda use: -use.facility_joules)


def _add_source(sources: dict[object, IntensityUse], use: IntensityUse) -> None:
    key = attrgetter(*_SOURCE_FIELDS)(use)
    if old := sources.get(key):
        use = replace(
            add_fields((old, use), "seconds", "facility_joules", "grams"),
            lowest_grams_per_kwh=min(old.lowest_grams_per_kwh, use.lowest_grams_per_kwh),
            highest_grams_per_kwh=max(old.highest_grams_per_kwh, use.highest_grams_per_kwh),
        )
    sources[key] = use
