"""From a run directory to its report."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from greentrain.energy import Totals
from greentrain.ledger.reader import RunLedger
from greentrain.report import footprint, meters, tariffs, verdict, work
from greentrain.report.advice import list_advice
from greentrain.report.balance import balance_of
from greentrain.report.model import AttemptUse, Carried, Interval, Report
from greentrain.report.pricing import Slice, Tariff, intensity_uses, price_attempt, total_of
from greentrain.report.tracks import AttemptTrack, read_tracks
from greentrain.settings import Settings
from greentrain.units import JOULES_PER_KWH

SERIES_ROWS = 360


@dataclass(frozen=True)
class _Priced:
    """The run under one set of settings."""

    settings: Settings
    slices: list[list[Slice]]  # by attempt
    totals: Totals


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
    recorded = [tariffs.recorded_tariff(track) for track in tracks]
    settings = tariffs.recorded_settings(tracks[-1].attempt.header)
    as_run = now = _price(tracks, recorded, settings, rows)
    asked = _asked(repricing)
    if asked:
        settings = tariffs.repriced_settings(settings, asked)
        new = tariffs.repriced_tariffs(tracks, recorded, settings, set(asked))
        now = _price(tracks, new, settings, rows)
    return _assemble(run, tracks, as_run, now, sorted(asked))


def _asked(repricing: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in repricing.items()
        if value is not None
    }


def _price(
    tracks: Sequence[AttemptTrack], prices: Sequence[Tariff], settings: Settings, rows: int
) -> _Priced:
    seconds = sum(track.end - track.start for track in tracks) or 1.0
    slices = []
    for track, tariff in zip(tracks, prices, strict=True):
        share = round(rows * (track.end - track.start) / seconds)
        readings = len(track.steps.times) - 1  # more rows than these would only invent detail
        slices.append(price_attempt(track, tariff, max(1, min(share, readings))))
    return _Priced(settings, slices, total_of(item for part in slices for item in part))


def _assemble(
    run: RunLedger, tracks: list[AttemptTrack], as_run: _Priced, now: _Priced, repriced: list[str]
) -> Report:
    last, settings, totals = tracks[-1], now.settings, now.totals
    header, status = last.attempt.header, last.attempt.status
    steps, tokens = work.progress_of(last)
    all_meters = meters.list_meters(tracks)
    gpus = [meter for meter in all_meters if meter.covers == "gpu"]
    energy = meters.energy_use(tracks, all_meters, totals, settings)
    sources = intensity_uses(item for part in now.slices for item in part)
    carried = work.carried_totals(tracks, as_run.totals)
    whole, whole_now = (part + (carried or Totals()) for part in (as_run.totals, totals))
    budgets = verdict.budget_uses(as_run.settings, as_run.totals, carried or Totals(), energy, last)
    actions, curve = work.list_actions(tracks), work.operating_points(tracks)
    steered = any(action.kind not in ("stop", "pause") for action in actions)
    spent, spent_now = (part.usage(settings.scope, None) for part in (whole, whole_now))
    deadline = last.job.deadline if last.job else None
    report = Report(
        name=header.name,
        project=header.project,
        run_id=header.run_id,
        version=header.version,
        status=status,
        verdict="",
        attempts=len(tracks),
        steps=steps,
        steps_counted=bool(steps) or not header.wrapper,
        total_steps=settings.total_steps,
        tokens=tokens,
        total_tokens=settings.total_tokens,
        duration_seconds=totals.seconds,
        start_time=tracks[0].start,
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
        emissions=footprint.emissions_of(energy, totals, sources, all_meters, settings),
        water=footprint.water_of(energy, settings),
        cost=footprint.cost_of(totals, settings),
        carried=_carried(carried) if carried else None,
        repeated=work.repeated_work(tracks),
        throughput=work.throughput_of(tracks, totals, gpus, settings),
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
        attempt_list=list(map(_attempt_use, tracks, now.slices)),
        actions=actions,
        curve=curve,
        series=list(_series(tracks, as_run, now, carried or Totals())),
    )
    return replace(
        report,
        verdict=verdict.verdict_of(report),
        caveats=verdict.list_caveats(run, tracks, report, settings),
        advice=list_advice(report, as_run.settings),
    )


def _carried(totals: Totals) -> Carried:
    return Carried(
        it_joules=totals.energy.it_joules,
        facility_joules=totals.facility_joules,
        grams=totals.facility_grams,
        seconds=totals.seconds,
    )


def _attempt_use(track: AttemptTrack, slices: list[Slice]) -> AttemptUse:
    restores = work.restores(track)
    return AttemptUse(
        number=track.attempt.number,
        status=track.attempt.status,
        start_time=track.start,
        end_time=track.end,
        first_step=restores[0].step if restores else track.attempt.header.first_step,
        last_step=work.progress_of(track)[0],
        nodes=track.node_count,
        it_joules=track.energy.it_joules,
        grams=sum(item.totals.facility_grams for item in slices),
    )


def _series(
    tracks: Sequence[AttemptTrack], as_run: _Priced, now: _Priced, spent: Totals
) -> Iterator[Interval]:
    settings = as_run.settings
    for track, then, current in zip(tracks, as_run.slices, now.slices, strict=True):
        gpus = track.gpu_count
        for budgeted, row in zip(_by_row(then), _by_row(current), strict=True):
            totals, end = total_of(row), row[-1].end
            spent += total_of(budgeted)
            usage = spent.usage(settings.scope, settings.price)
            kwh = totals.facility_joules / JOULES_PER_KWH
            mean = totals.facility_grams / kwh if kwh else row[0].intensity.grams_per_kwh
            yield Interval(
                attempt=track.attempt.number,
                start_time=row[0].start,
                end_time=end,
                step=round(track.steps.at(end)),
                gpu_joules=totals.energy.gpu_joules,
                host_joules=totals.energy.host_joules,
                facility_joules=totals.facility_joules,
                grams=totals.facility_grams,
                grams_per_kwh=round(mean, 6),
                intensity_filled=any(item.intensity.filled for item in row),
                gpus=gpus,
                cap_watts=track.caps.held_at((row[0].start + end) / 2) or None,
                spent=[getattr(usage, budget.dimension) for budget in settings.budget],
            )


def _by_row(slices: list[Slice]) -> Iterator[list[Slice]]:
    return (list(group) for _, group in groupby(slices, key=lambda item: item.row))
