"""Attempts that have no ledger in this folder, but that a checkpoint or a later attempt knows.

The report calls what they spent "carried in".
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.core.energy import Meter, MeterState, Method, Totals
from greentrain.core.errors import LedgerError
from greentrain.core.units import JOULES_PER_KWH
from greentrain.ledger.attempts import beyond
from greentrain.ledger.lineage import merged, other_runs, read_earlier, sums_of
from greentrain.ledger.records import JobState, Lineage, MeterKind, Spending
from greentrain.report.analysis.attempts import AttemptReader, AttemptSummary
from greentrain.report.analysis.curves import AttemptCurves, EnergyCurve
from greentrain.report.analysis.losses import Stretch
from greentrain.report.analysis.meters import meter_use
from greentrain.report.analysis.pricing import PricedAttempt, price, source_use
from greentrain.report.analysis.rates import IntensityHistory, PriceHistory, Rates
from greentrain.report.model import Carried, MeterUse
from greentrain.settings import Settings

SOURCE = "the checkpoint's record"
_NOISE_RATIO = 1e-3


def find_carried(
    run_dir: Path, attempts: Sequence[AttemptSummary], job: JobState | None, own: Totals
) -> list[Spending]:
    """`job` is the last attempt's, and `own` is all that `attempts` spent, as it was priced."""
    run_id, first = attempts[-1].run_id, attempts[0]
    stored = (read_earlier(run_dir, attempt.number) for attempt in reversed(attempts))
    earlier = next(filter(None, stored), Lineage(time=0.0))
    sums = sums_of(other_runs(job.runs, run_id)) if job else []
    here = {attempt.id for attempt in attempts}
    found = [item for item in merged(earlier.attempts, sums) if item.id not in here]
    if expected := _expected(attempts, job, own):
        rest = beyond(expected, sum((item.totals for item in found), Totals()))
        if rest.facility_joules > _NOISE_RATIO * expected.facility_joules:
            found.insert(0, Spending(id=run_id, run_id=run_id, totals=rest))
    if found and not any(item.steps for item in found):  # sums say nothing of the work they bought
        done = dict(zip(("steps", "tokens", "samples"), first.first, strict=True))
        found.append(replace(found.pop(), **done, **{f"done_{k}": n for k, n in done.items()}))
    return [
        replace(item, start=item.start or max(0.0, first.start - item.totals.seconds))
        for item in found
    ]


def _expected(
    attempts: Sequence[AttemptSummary], job: JobState | None, own: Totals
) -> Totals | None:
    """What the budget counts beyond `own`."""
    is_whole = sum(attempt.has_lead for attempt in attempts) == attempts[-1].number
    if job and not is_whole and job.totals.facility_joules > own.facility_joules:
        # Files are lost, but each attempt's lead took over the running sum from the one before.
        return beyond(job.totals, own)
    return next((attempt.carried for attempt in reversed(attempts) if attempt.carried), None)


def price_carried(
    item: Spending, known: Sequence[Intensity], settings: Settings, new_rates: Mapping[str, Any]
) -> PricedAttempt:
    """To be priced again, its energy is taken to be spread evenly over its time.

    If one of the `known` intensities has the attempt's mean value, it names the source.
    """
    totals, energy, joules = item.totals, item.totals.energy, item.totals.facility_joules
    start, end = item.start, item.start + totals.seconds
    summary = AttemptSummary(
        number=0,
        id=item.id,
        run_id=item.run_id,
        start=start,
        end=end,
        energy=energy,
        first=(
            item.steps - item.done_steps,
            item.tokens - item.done_tokens,
            item.samples - item.done_samples,
        ),
        last=(item.steps, item.tokens, item.samples),
        processed=(item.done_steps, item.done_tokens, item.done_samples),
        unread_gpus=len(_unread(item)),
    )
    grams = totals.facility_grams / joules * JOULES_PER_KWH if joules else 0.0
    same = (one for one in known if abs(one.grams_per_kwh - grams) <= 1e-6 * grams)
    intensity = next(same, Intensity(grams, SOURCE, resolution="yearly") if joules else known[0])
    if not new_rates:
        return PricedAttempt(summary, totals, totals, [], [source_use(intensity, totals)])
    rates = Rates(
        joules / it if (it := energy.it_joules) else 1.0,
        IntensityHistory([(start, intensity)]),
        PriceHistory([(start, totals.facility_surcharge / joules if joules else 0.0, False)]),
    )
    seconds = totals.seconds or math.inf
    curve = EnergyCurve(energy, start, [end], [energy.gpu_joules or 0], [energy.host_joules or 0])
    curves = AttemptCurves([curve], totals.node_seconds / seconds, totals.gpu_seconds / seconds)
    return replace(price(summary, curves, rates._replace(**new_rates), 1, settings), as_run=totals)


def with_their_losses(
    carried: Sequence[PricedAttempt],
    items: Sequence[Spending],
    run_dir: Path,
    settings: Settings,
    new_rates: Mapping[str, Any],
) -> list[PricedAttempt]:
    """From their own folders, where those still are or now lie beside `run_dir`."""
    found: dict[str, list[Stretch]] = {}
    run_dir = run_dir.absolute()
    for folder in dict.fromkeys(item.folder for item in items if item.folder):
        wanted = {item.id for item in items if item.folder == folder}
        for place in (Path(folder), run_dir.parent / Path(folder).name):
            if place == run_dir or wanted <= found.keys():
                continue
            with suppress(OSError, ValueError, LedgerError):
                for attempt in AttemptReader(place, None):
                    if (summary := attempt.summary).id in wanted:
                        rates = attempt.rates._replace(**new_rates)
                        priced = price(summary, attempt.curves, rates, 1, settings)
                        found[summary.id] = priced.losses

    def counted(priced: PricedAttempt) -> list[Stretch]:
        """It may have gone on after the checkpoint, whose totals can be a few seconds old."""
        losses, step = found.get(priced.summary.id, []), priced.summary.last[0]
        return [loss.within(priced.totals) for loss in losses if loss.step <= step]

    return [replace(priced, losses=counted(priced)) for priced in carried]


def carried_part(items: Sequence[Spending], totals: Totals, run_id: str) -> Carried:
    return Carried(
        it_joules=totals.energy.it_joules,
        facility_joules=totals.facility_joules,
        grams=totals.facility_grams,
        seconds=totals.seconds,
        whole_node=all(_covers_the_node(item, run_id) for item in items),
    )


def _covers_the_node(item: Spending, run_id: str) -> bool:
    """Only checkpoints of the first release give another run as a sum, without its meters."""
    if item.is_sum:
        return item.run_id == run_id
    covered = {kind.covers for kind in item.meters if kind.method != "unmeasured"}
    return not covered or "node" in covered


def _unread(item: Spending) -> list[MeterKind]:
    gpus = (kind for kind in item.meters if kind.covers == "gpu")
    return [kind for kind in gpus if kind.method == "unmeasured" and not kind.joules]


def carried_meters(
    item: Spending, job: JobState | None, gpus_here: Sequence[MeterUse]
) -> Iterator[MeterUse]:
    """One for each kind that its lead node had, scaled up to the whole job.

    What a checkpoint did not pass on about a meter is taken to be like this folder's.
    """
    unknown: Method = "simulated" if job and "simulated" in job.methods else "estimated"
    totals, model = item.totals, gpus_here[0].name if gpus_here else "a GPU"
    gpus = totals.gpu_seconds / totals.seconds if totals.seconds else 0.0
    for kind in _unread(item):
        meter = Meter("", kind.name or model, "gpu", kind.source)
        yield meter_use(item.id, meter, MeterState(kind.method), None, totals.seconds)
    for is_gpu, joules in ((True, totals.energy.gpu_joules), (False, totals.energy.host_joules)):
        if joules is None:
            continue
        kinds = [kind for kind in item.meters if (kind.covers == "gpu") == is_gpu and kind.joules]
        kinds = kinds or [MeterKind("gpu" if is_gpu else "cpu", unknown, joules=1.0)]
        scale = joules / sum(kind.joules for kind in kinds)
        seen = sum(kind.devices for kind in kinds)
        for kind in kinds:
            meter = Meter("", kind.name, kind.covers, kind.source, share=min(1, kind.share))
            if is_gpu:
                devices = gpus * (kind.devices / seen if seen else 1 / len(kinds))
                share = kind.share * devices / (kind.devices or 1)
                meter = replace(meter, name=kind.name or model, devices=round(devices), share=share)
            filled, doubt = scale * kind.filled_joules, scale * kind.uncertainty_joules
            state = MeterState(kind.method, scale * kind.joules, filled, doubt)
            yield meter_use(item.id, meter, state, state.joules, totals.seconds)
