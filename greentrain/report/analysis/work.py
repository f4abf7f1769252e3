"""What the energy bought: progress, repeated steps, throughput, and what steering saved."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

from greentrain.core.energy import Lever, Totals, Usage
from greentrain.core.formatting import format_lever
from greentrain.core.gpus import PRECISIONS, peak_flops
from greentrain.ledger.attempts import beyond
from greentrain.ledger.recorded_settings import recorded_settings
from greentrain.ledger.records import Action, JobState, Restored, Workload
from greentrain.report.analysis.curves import AttemptTrack
from greentrain.report.model import (
    ActionTaken,
    Device,
    OperatingPoint,
    Repeated,
    Saving,
    Throughput,
)
from greentrain.settings import Settings

NOISE_RATIO = 0.04


def progress_of(track: AttemptTrack) -> tuple[int, float]:
    """The job's steps and tokens at the end of an attempt."""
    node = track.attempt.lead or track.attempt.nodes[0]
    job, last = track.job, node.last
    if job is None:
        return last.step, node.header.first_tokens + _processed(track)[1]
    if job.time >= last.time - 1 or last.step <= job.steps:
        return job.steps, job.tokens
    # The side file is lost, and readings went on after the last JobState.
    return last.step, job.tokens * last.step / job.steps if job.steps else _processed(track)[1]


def _processed(track: AttemptTrack) -> tuple[int, float]:
    # Each turn of `greentrain run`, or of a Monitor inside it, counts from zero.
    turns = [(*node.turns, node.last) for node in track.attempt.nodes]
    done = [(sum(r.executed_steps for r in ends), sum(r.tokens for r in ends)) for ends in turns]
    steps = max(steps for steps, _ in done)
    if track.cover is None:
        return steps, sum(tokens for _, tokens in done)
    per_step = [tokens / steps for steps, tokens in done if steps]
    return steps, steps * track.node_count * sum(per_step) / max(1, len(per_step))


def restores(track: AttemptTrack) -> list[Restored]:
    return track.attempt.lead.of_type(Restored) if track.attempt.lead else []


def carried_totals(tracks: Sequence[AttemptTrack], own: Totals) -> Totals | None:
    """What the budget counts beyond `own`, which is all that this ledger holds."""
    job = tracks[-1].job
    is_whole = sum(track.attempt.lead is not None for track in tracks) == tracks[-1].attempt.number
    if job and not is_whole and job.totals.facility_joules > own.facility_joules:
        # Files are lost, but each attempt's lead took over the running sum from the one before.
        return beyond(job.totals, own)
    for track in reversed(tracks):
        recorded = [record.carried for record in restores(track) if record.carried]
        if carried := (track.job and track.job.carried) or (recorded[-1] if recorded else None):
            return carried
    return None


def repeated_work(tracks: Sequence[AttemptTrack]) -> Repeated | None:
    """From each step back to the moment when the job was as far as it had ever been."""
    steps, joules, seconds, furthest = 0, 0.0, 0.0, 0
    for track in tracks:
        records = restores(track)
        ends = [*(record.time for record in records[1:]), track.end]
        for record, end in zip(records, ends, strict=False):
            furthest = max(furthest, record.from_step)
            if record.step < furthest:
                time, step = _caught_up(track, record, furthest, end)
                gpu, host = track.sample((record.time, time))
                steps += step - record.step
                joules += gpu[1] - gpu[0] + host[1] - host[0]
                seconds += time - record.time
    return Repeated(steps=steps, it_joules=joules, seconds=seconds) if steps else None


def _caught_up(track: AttemptTrack, record: Restored, goal: int, end: float) -> tuple[float, int]:
    times, steps = track.steps.times, track.steps.values
    time, step = record.time, float(record.step)
    for index in range(bisect_right(times, record.time), bisect_right(times, end)):
        if steps[index] >= goal:
            return time + (times[index] - time) * (goal - step) / (steps[index] - step), goal
        time, step = times[index], max(step, steps[index])
    return time, int(step)


def list_actions(tracks: Sequence[AttemptTrack]) -> list[ActionTaken]:
    actions = []
    for track in tracks:
        if lead := track.attempt.lead:
            # The side file repeats the latest few, which matters if the ledger's end is lost.
            found = {*lead.of_type(Action), *(lead.snapshot.actions if lead.snapshot else ())}
            actions += [
                ActionTaken(
                    step=action.step,
                    kind=action.kind,
                    reason=action.reason,
                    value=action.value,
                    time=action.time,
                    attempt=track.attempt.number,
                )
                for action in sorted(found, key=lambda item: (item.time, item.step, item.kind))
            ]
    return actions


def throughput_of(
    tracks: Sequence[AttemptTrack], totals: Totals, gpus: Sequence[Device], settings: Settings
) -> Throughput:
    processed = [_processed(track) for track in tracks]
    steps, tokens = sum(item[0] for item in processed), sum(item[1] for item in processed)
    if any((part := t.coverage) and part.monitored_ranks < part.covered_ranks for t in tracks):
        tokens = 0.0  # they are of fewer ranks than the energy, so no ratio would hold
    workloads = (track.job.workload for track in reversed(tracks) if track.job)
    workload = next((item for item in workloads if item != Workload()), Workload())
    flops = tokens * (settings.flops_per_token or workload.flops_per_token or 0) or None
    joules = totals.energy.it_joules
    per_gpu = _ratio(flops, totals.gpu_seconds)
    peak, precision = _mean_peak(tracks, gpus)
    return Throughput(
        processed_steps=steps,
        processed_tokens=tokens,
        tokens_per_second=_ratio(tokens or None, totals.seconds),
        joules_per_token=_ratio(joules, tokens),
        joules_per_step=_ratio(joules, steps),
        parameters=workload.parameters,
        flops=flops,
        tflops_per_gpu=_ratio(per_gpu, 1e12),
        gflops_per_joule=_ratio(_ratio(flops, joules), 1e9),
        mfu=_ratio(per_gpu, peak),
        mfu_precision=precision,
    )


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _mean_peak(tracks: Sequence[AttemptTrack], gpus: Sequence[Device]) -> tuple[float | None, str]:
    """A device's peak FLOP/s, averaged over time. An unknown precision counts as bf16."""
    seconds: dict[str, float] = {}
    for track in tracks:
        if track.attempt.lead and track.job:
            since = track.start
            for state in (*track.attempt.lead.of_type(JobState), track.job):
                name = state.precision if state.precision in PRECISIONS else "bf16"
                seconds[name] = seconds.get(name, 0.0) + max(0.0, state.time - since)
                since = state.time
    seconds = {name: value for name, value in seconds.items() if value} or {"bf16": 1.0}
    weights: dict[str, float] = {}
    for gpu in gpus:
        weights[gpu.name] = weights.get(gpu.name, 0.0) + gpu.torch_devices * gpu.seconds
    terms = [
        (peak_flops(model, precision), weight * time)
        for model, weight in weights.items()
        for precision, time in seconds.items()
    ]
    if not all(peak for peak, _ in terms):
        return None, ""
    weighted = sum((peak or 0.0) * weight for peak, weight in terms)
    return _ratio(weighted, sum(weight for _, weight in terms)), " and ".join(seconds)


def operating_points(tracks: Sequence[AttemptTrack]) -> list[OperatingPoint]:
    """The latest curve that the controller measured, with nothing changed first."""
    for track in reversed(tracks):
        lead = track.attempt.lead
        if lead and lead.snapshot and lead.snapshot.curve:
            states = [*lead.of_type(JobState), *filter(None, [track.job])]
            lever = next((state.lever for state in states if state.lever), None)
            points = [
                OperatingPoint(
                    level=point.level,
                    setting=_setting(lever, point.level),
                    cap_watts=point.level * lever.found
                    if lever and lever.kind == "power_cap"
                    else None,
                    precision=point.precision,
                    step_seconds=point.seconds,
                    step_joules=point.joules,
                    steps=point.steps,
                )
                for point in lead.snapshot.curve
                if point.seconds > 0 and point.joules > 0
            ]
            tried = [point.precision for point in points]  # the run's own comes first
            return sorted(points, key=lambda item: (tried.index(item.precision), -item.level))
    return []


def _setting(lever: Lever | None, level: float) -> str:
    if lever is None:
        return "as found" if level >= 1 else f"{level:.0%} of the limit"
    return format_lever(lever.kind, level * lever.found)


def is_noisy(curve: Sequence[OperatingPoint]) -> bool:
    """A lower cap cannot speed a step up. If it seems to, something else moved the step time."""
    highest = {point.precision: point for point in reversed(curve)}
    return any(
        p.step_seconds < (1 - NOISE_RATIO) * highest[p.precision].step_seconds for p in curve
    )


def _did_all_its_work(track: AttemptTrack) -> bool:
    """The forecast is for the whole total, which a loop that leaves early has not done."""
    settings = recorded_settings(track.attempt.header)
    if track.job is None or track.attempt.status != "completed":
        return False
    pairs = ((track.job.steps, settings.total_steps), (track.job.tokens, settings.total_tokens))
    return any(total and done >= total for done, total in pairs)


def saving_of(
    track: AttemptTrack, spent: Usage, now: Usage, seconds: float, curve: Sequence[OperatingPoint]
) -> Saving | None:
    """`track` is the last attempt. `spent` is the whole run's as it ran, `now` as it is priced."""
    forecast = track.job.forecast if track.job else None
    extra: float | None
    if forecast and forecast.uncontrolled_joules and _did_all_its_work(track):
        saved = forecast.uncontrolled_joules - spent.joules
        extra = forecast.uncontrolled_seconds and seconds - forecast.uncontrolled_seconds
    elif len(curve) > 1 and curve[0].level >= 1:
        saved = sum(item.steps * (curve[0].step_joules - item.step_joules) for item in curve)
        extra = sum(item.steps * (item.step_seconds - curve[0].step_seconds) for item in curve)
    else:
        return None
    if spent.joules <= 0 or spent.joules + saved <= 0 or is_noisy(curve):
        return None
    if extra and len({point.precision for point in curve}) <= 1:
        extra = max(0.0, extra)  # a cap gains no time: the rest is noise
    share = saved / spent.joules
    return Saving(
        uncontrolled_joules=(1 + share) * now.joules,
        joules=share * now.joules,
        ratio=share / (1 + share),
        grams=share * now.grams,
        extra_seconds=extra,
    )
