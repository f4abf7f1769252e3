"""From a run directory to its report."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from greentrain.core.energy import Totals
from greentrain.core.io.atomic import write_atomically
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.units import JOULES_PER_KWH
from greentrain.ledger.reader import RunLedger
from greentrain.report.analysis import footprint, meters, work
from greentrain.report.analysis import rates as tariffs
from greentrain.report.analysis.balance import balance_of
from greentrain.report.analysis.checkpoint_attempts import (
    CarriedAttempt,
    carried_attempts,
    first_progress,
)
from greentrain.report.analysis.corrections import recount
from greentrain.report.analysis.curves import AttemptTrack, read_tracks
from greentrain.report.analysis.pricing import (
    Slice,
    Tariff,
    intensity_uses,
    price_attempt,
    total_of,
)
from greentrain.report.model import AttemptUse, Carried, Device, Interval, Report, Share
from greentrain.report.text import caveats as verdict
from greentrain.report.text.advice import list_advice
from greentrain.settings import Settings

SERIES_ROWS = 360


@dataclass(frozen=True)
class _Priced:
    """The run under one set of settings."""

    settings: Settings
    slices: list[list[Slice]]  # by attempt
    carried: list[list[Slice]]  # the same, for those that have no ledger here

    @property
    def own_totals(self) -> Totals:
        return total_of(chain(*self.slices))

    @property
    def carried_totals(self) -> Totals:
        return total_of(chain(*self.carried))


def load_run(
    path: str | os.PathLike[str],
    *,
    rows: int = SERIES_ROWS,
    progress: Callable[[int, int], None] | None = None,
    **repricing: object,
) -> Report:
    """The report of the run in `path`, whether it has ended, is live or was killed.

    Settings such as `region`, `intensity` and `pue` price it again. `rows` is about the most rows
    that its series has. `progress` is told how many of how many ledger files have been read.
    """
    run, tracks = read_tracks(Path(path).expanduser(), progress)
    for track in tracks:
        recount(track)
    recorded = [tariffs.recorded_tariff(track) for track in tracks]
    settings = tariffs.recorded_settings(tracks[-1].attempt.header)
    slices = _price(tracks, recorded, rows)
    carried = carried_attempts(run.path, tracks, total_of(chain(*slices)), recorded)
    as_run = now = _Priced(settings, slices, [item.priced(item.tariff) for item in carried])
    asked = _asked(repricing)
    if asked:
        settings = tariffs.repriced_settings(settings, asked)
        every = [*(item.track for item in carried), *tracks]
        old = [*(item.tariff for item in carried), *recorded]
        new = tariffs.repriced_tariffs(every, old, settings, set(asked))
        repriced = [item.priced(tariff) for item, tariff in zip(carried, new, strict=False)]
        now = _Priced(settings, _price(tracks, new[len(carried) :], rows), repriced)
    return _assemble(run, tracks, carried, as_run, now, sorted(asked))


def write_html(run_dir: str | os.PathLike[str]) -> Path:
    """Write the run's page into its directory, and return the page's path."""
    from greentrain.report.render.html.page import render_html

    path = Path(run_dir) / "report.html"
    write_atomically(path, without_surrogates(render_html(load_run(run_dir))).encode())
    return path


def _asked(repricing: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in repricing.items()
        if value is not None
    }


def _price(
    tracks: Sequence[AttemptTrack], prices: Sequence[Tariff], rows: int
) -> list[list[Slice]]:
    seconds = sum(track.end - track.start for track in tracks) or 1.0
    slices = []
    for track, tariff in zip(tracks, prices, strict=True):
        share = round(rows * (track.end - track.start) / seconds)
        readings = len(track.steps.times) - 1  # more rows than these would only invent detail
        slices.append(price_attempt(track, tariff, max(1, min(share, readings))))
    return slices


def _assemble(
    run: RunLedger,
    tracks: list[AttemptTrack],
    carried: list[CarriedAttempt],
    as_run: _Priced,
    now: _Priced,
    repriced: list[str],
) -> Report:
    last, settings, totals = tracks[-1], now.settings, now.own_totals + now.carried_totals
    header, status = last.attempt.header, last.attempt.status
    steps, tokens = work.progress_of(last)
    all_meters = meters.list_meters(tracks)
    gpus = [meter for meter in all_meters if meter.covers == "gpu"]
    earlier = [item.track for item in carried]
    every, counted_meters = [*earlier, *tracks], [*_named(earlier, gpus), *all_meters]
    energy = meters.energy_use(every, counted_meters, totals, settings)
    sources = intensity_uses(chain(*now.slices, *now.carried))
    own, before = as_run.own_totals, as_run.carried_totals
    whole = own + before
    budgets = verdict.budget_uses(as_run.settings, own, before, energy, last)
    actions, curve = work.list_actions(tracks), work.operating_points(tracks)
    steered = any(action.kind not in ("stop", "pause") for action in actions)
    spent, spent_now = (part.usage(settings.scope, None) for part in (whole, totals))
    deadline = last.job.deadline if last.job else None
    report = Report(
        name=header.name,
        project=header.project,
        run_id=header.run_id,
        version=header.version,
        status=status,
        verdict="",
        attempts=len(every),
        steps=steps,
        steps_counted=bool(steps) or not header.wrapper,
        total_steps=settings.total_steps,
        tokens=tokens,
        total_tokens=settings.total_tokens,
        duration_seconds=totals.seconds,
        start_time=min(track.start for track in every),
        end_time=last.end,
        gpus=last.gpu_count,
        gpu_hours=totals.gpu_seconds / 3600,
        node_hours=totals.node_seconds / 3600,
        hardware=meters.describe_hardware(last),
        coverage=next((track.coverage for track in reversed(tracks) if track.coverage), None),
        site=settings.site,
        region=settings.region,
        scope=settings.scope,
        repriced=repriced,
        budgets=budgets,
        deadline_time=deadline,
        resume_time=last.job.resume_time if last.job else None,
        energy=energy,
        emissions=footprint.emissions_of(energy, totals, sources, counted_meters, settings),
        water=footprint.water_of(energy, settings),
        cost=footprint.cost_of(totals, settings),
        carried=_carried(carried, now.carried_totals, header.run_id) if carried else None,
        repeated=work.repeated_work(tracks),
        throughput=work.throughput_of(every, totals, gpus, settings),
        saving=work.saving_of(last, spent, spent_now, whole.seconds, curve) if steered else None,
        balance=balance_of(tracks, gpus),
        caveats=[],
        warnings=verdict.list_warnings(tracks),
        advice=[],
        devices=gpus,
        host_meters=[meter for meter in all_meters if meter.covers != "gpu"],
        outliers=meters.find_outliers(gpus),
        nodes=meters.list_nodes(tracks),
        phases=meters.list_phases(tracks, totals),
        attempt_list=[*_carried_use(carried, now), *map(_attempt_use, tracks, now.slices)],
        shares=list(_shares(tracks, carried, now)),
        actions=actions,
        curve=curve,
        series=[*_carried_row(carried, as_run, now), *_series(tracks, as_run, now, before)],
    )
    return replace(
        report,
        verdict=verdict.verdict_of(report),
        caveats=verdict.list_caveats(run, tracks, report, settings),
        advice=list_advice(report, as_run.settings),
    )


def _carried(attempts: list[CarriedAttempt], totals: Totals, run_id: str) -> Carried:
    return Carried(
        it_joules=totals.energy.it_joules,
        facility_joules=totals.facility_joules,
        grams=totals.facility_grams,
        seconds=totals.seconds,
        whole_node=not any(item.lacks_the_node(run_id) for item in attempts),
    )


def _named(earlier: list[AttemptTrack], gpus: list[Device]) -> list[Device]:
    """Their meters. A GPU whose model was not passed on is taken to be like this folder's."""
    name = gpus[0].name if gpus else "a GPU"
    found = meters.list_meters(earlier)
    return [replace(m, name=m.name or name) if m.covers == "gpu" else m for m in found]


def _carried_use(carried: list[CarriedAttempt], now: _Priced) -> Iterator[AttemptUse]:
    if carried:
        totals, start = now.carried_totals, carried[0].track.start
        yield AttemptUse(
            number=0,
            status="interrupted",
            start_time=start,
            end_time=start + totals.seconds,
            first_step=0,
            last_step=carried[-1].spending.steps,
            nodes=round(totals.node_seconds / totals.seconds) if totals.seconds else 1,
            it_joules=totals.energy.it_joules,
            grams=totals.facility_grams,
        )


def _carried_row(
    carried: list[CarriedAttempt], as_run: _Priced, now: _Priced
) -> Iterator[Interval]:
    for use in _carried_use(carried, now):
        totals = now.carried_totals
        gpus = round(totals.gpu_seconds / totals.seconds) if totals.seconds else 0
        row = [Slice(use.start_time, use.end_time, 0, totals, now.carried[0][0].intensity)]
        spent = _spent(as_run.settings, as_run.carried_totals)
        yield _interval(0, row, use.last_step, gpus, None, spent)


def _shares(
    tracks: list[AttemptTrack], carried: list[CarriedAttempt], now: _Priced
) -> Iterator[Share]:
    """In the order of time: another copy of the folder may have made one between two of ours."""
    names = [(item.spending.id, item.spending.run_id) for item in carried]
    names += [(track.attempt.header.identity, track.attempt.header.run_id) for track in tracks]
    firsts = [*(item.first_progress for item in carried), *map(first_progress, tracks)]
    priced = [*now.carried, *now.slices]
    *earlier, newest = range(len(priced))
    order = [*sorted(earlier, key=lambda index: priced[index][0].start), newest]
    edges = [*(firsts[index] for index in order), work.progress_of(tracks[-1])]
    # The first may have set out from a checkpoint whose work is no part of this run.
    edges[0] = edges[0] if edges[0][0] > 0 else (0, 0.0)
    for index, (first, last) in zip(order, pairwise(edges), strict=True):
        totals = total_of(slices := priced[index])
        is_known = totals.energy.it_joules is not None
        yield Share(
            id=names[index][0],
            run_id=names[index][1],
            carried=index < len(carried),
            start_time=slices[0].start,
            duration_seconds=totals.seconds,
            gpu_hours=totals.gpu_seconds / 3600,
            steps=last[0] - first[0],
            tokens=last[1] - first[1],
            gpu_joules=totals.energy.gpu_joules,
            host_joules=totals.energy.host_joules,
            facility_joules=totals.facility_joules if is_known else None,
            operational_grams=totals.facility_grams if is_known else None,
        )


def _attempt_use(track: AttemptTrack, slices: list[Slice]) -> AttemptUse:
    return AttemptUse(
        number=track.attempt.number,
        id=track.attempt.header.identity,
        status=track.attempt.status,
        start_time=track.start,
        end_time=track.end,
        first_step=first_progress(track)[0],
        last_step=work.progress_of(track)[0],
        nodes=track.node_count,
        it_joules=track.energy.it_joules,
        grams=sum(item.totals.facility_grams for item in slices),
    )


def _series(
    tracks: Sequence[AttemptTrack], as_run: _Priced, now: _Priced, spent: Totals
) -> Iterator[Interval]:
    for track, then, current in zip(tracks, as_run.slices, now.slices, strict=True):
        number, gpus = track.attempt.number, track.gpu_count
        for budgeted, row in zip(_by_row(then), _by_row(current), strict=True):
            spent += total_of(budgeted)
            step = round(track.steps.at(row[-1].end))
            cap = track.caps.held_at((row[0].start + row[-1].end) / 2) or None
            yield _interval(number, row, step, gpus, cap, _spent(as_run.settings, spent))


def _spent(settings: Settings, totals: Totals) -> list[float]:
    usage = totals.usage(settings.scope, settings.price)
    return [getattr(usage, budget.dimension) for budget in settings.budget]


def _interval(
    attempt: int, row: list[Slice], step: int, gpus: int, cap: float | None, spent: list[float]
) -> Interval:
    totals = total_of(row)
    kwh = totals.facility_joules / JOULES_PER_KWH
    mean = totals.facility_grams / kwh if kwh else row[0].intensity.grams_per_kwh
    return Interval(
        attempt=attempt,
        start_time=row[0].start,
        end_time=row[-1].end,
        step=step,
        gpu_joules=totals.energy.gpu_joules,
        host_joules=totals.energy.host_joules,
        facility_joules=totals.facility_joules,
        grams=totals.facility_grams,
        grams_per_kwh=round(mean, 6),
        intensity_filled=any(item.intensity.filled for item in row),
        gpus=gpus,
        cap_watts=cap,
        spent=spent,
    )


def _by_row(slices: list[Slice]) -> Iterator[list[Slice]]:
    return (list(group) for _, group in groupby(slices, key=lambda item: item.row))
