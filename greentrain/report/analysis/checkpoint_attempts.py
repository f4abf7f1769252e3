"""The attempts of a run's lineage that have no ledger in its folder.

Each is given the shape of a ledger with one reading, so every figure counts it like the others.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.places import world
from greentrain.core.energy import Meter, MeterState, Method, Totals
from greentrain.core.units import JOULES_PER_KWH
from greentrain.ledger.attempts import beyond
from greentrain.ledger.lineage import merged, other_runs, read_earlier, sums_of
from greentrain.ledger.reader import Attempt, NodeLedger
from greentrain.ledger.records import Header, MeterKind, Reading, Snapshot, Spending
from greentrain.report.analysis import work
from greentrain.report.analysis.curves import AttemptTrack, Curve, EnergyCurve
from greentrain.report.analysis.pricing import Slice, Tariff, price_attempt

SOURCE = "the checkpoint's record"
_NOISE_RATIO = 1e-3


@dataclass(frozen=True)
class CarriedAttempt:
    spending: Spending
    track: AttemptTrack
    tariff: Tariff  # its means

    @property
    def first_progress(self) -> tuple[int, float]:
        item = self.spending
        return item.steps - item.done_steps, item.tokens - item.done_tokens

    def lacks_the_node(self, run_id: str) -> bool:
        """Only checkpoints of the first release give another run as a sum, without its meters."""
        item = self.spending
        if item.is_sum:
            return item.run_id != run_id
        covered = {kind.covers for kind in item.meters if kind.method != "unmeasured"}
        return bool(covered) and "node" not in covered

    def priced(self, tariff: Tariff) -> list[Slice]:
        """Its energy is taken to be spread evenly over its time."""
        track, totals = self.track, self.spending.totals
        if tariff is self.tariff:
            return [Slice(track.start, track.end, 0, totals, tariff.changes[0][1])]
        slices = price_attempt(track, tariff, 1)
        seconds = sum(item.totals.seconds for item in slices) or 1.0

        def timed(part: Totals) -> Totals:
            names = ("seconds", "node_seconds", "gpu_seconds")
            return replace(part, **{n: getattr(totals, n) * part.seconds / seconds for n in names})

        return [Slice(s.start, s.end, s.row, timed(s.totals), s.intensity) for s in slices]


def carried_attempts(
    run_dir: Path, tracks: Sequence[AttemptTrack], own: Totals, tariffs: Sequence[Tariff]
) -> list[CarriedAttempt]:
    """`own` is all that `tracks` hold, as `tariffs` priced it."""
    found = _spendings(run_dir, tracks, own)
    if found and not any(item.steps for item in found):  # sums say nothing of the work they bought
        step, tokens = first_progress(tracks[0])
        found[-1] = replace(
            found[-1], steps=step, tokens=tokens, done_steps=step, done_tokens=tokens
        )
    intensities = [*(value for tariff in tariffs for _, value in tariff.changes), world().intensity]
    job = tracks[-1].job
    unknown: Method = "simulated" if job and "simulated" in job.methods else "estimated"
    attempts = []
    for item in found:
        start = item.start or max(0.0, tracks[0].start - item.totals.seconds)
        track = _track(replace(item, start=start), tracks[0].attempt.header, unknown)
        attempts.append(CarriedAttempt(item, track, _tariff(item.totals, start, intensities)))
    return attempts


def first_progress(track: AttemptTrack) -> tuple[int, float]:
    """The step and the tokens from which an attempt set out."""
    header, restores = track.attempt.header, work.restores(track)
    if restores:
        return restores[0].step, restores[0].tokens
    return header.first_step, header.first_tokens


def _spendings(run_dir: Path, tracks: Sequence[AttemptTrack], own: Totals) -> list[Spending]:
    run_id, job = tracks[-1].attempt.header.run_id, tracks[-1].job
    stored = (read_earlier(run_dir, track.attempt.number) for track in reversed(tracks))
    earlier = next(filter(None, stored), None)
    sums = sums_of(other_runs(job.runs, run_id)) if job else []
    here = {track.attempt.header.identity for track in tracks}
    found = [
        item for item in merged(earlier.attempts if earlier else (), sums) if item.id not in here
    ]
    # Where files are lost, each lead has still handed the running sum on to the next.
    if expected := work.carried_totals(tracks, own):
        rest = beyond(expected, sum((item.totals for item in found), Totals()))
        if rest.facility_joules > _NOISE_RATIO * expected.facility_joules:
            found.insert(0, Spending(id=run_id, run_id=run_id, totals=rest))
    return found


def _tariff(totals: Totals, start: float, intensities: Sequence[Intensity]) -> Tariff:
    joules = totals.facility_joules
    grams = totals.facility_grams / joules * JOULES_PER_KWH if joules else 0.0
    same = (item for item in intensities if abs(item.grams_per_kwh - grams) <= 1e-6 * grams)
    other = Intensity(grams, SOURCE, resolution="yearly") if joules else intensities[0]
    pue = joules / it if (it := totals.energy.it_joules) else 1.0
    surcharge = totals.facility_surcharge / joules if joules else 0.0
    return Tariff(pue, [(start, next(same, other))], [(start, surcharge)])


def _track(item: Spending, like: Header, unknown: Method) -> AttemptTrack:
    times = (item.start, item.start + item.totals.seconds)
    header = replace(like, time=item.start, attempt=0, node=item.id, lead=False, nodes=())
    pairs = list(_meters(item, unknown))
    meters, states = [meter for meter, _ in pairs], tuple(state for _, state in pairs)
    reading = Reading(
        time=times[1],
        step=item.steps,
        executed_steps=item.done_steps,
        tokens=item.done_tokens,
        joules=[state.joules for state in states],
    )
    snapshot = Snapshot(
        time=times[1],
        header=header,
        status="completed",
        pid=0,
        meters=tuple(meters),
        states=states,
        reading=reading,
    )
    node = NodeLedger(header, meters, [reading], [], snapshot)
    energy = item.totals.energy
    curve = EnergyCurve.rising_to(
        energy, times, (0.0, energy.gpu_joules or 0.0), (0.0, energy.host_joules or 0.0)
    )
    steps = Curve(times, (max(0, item.steps - item.done_steps), item.steps))
    return AttemptTrack(Attempt(0, [node]), [curve], steps, Curve(times, (0.0, 0.0)))


def _meters(item: Spending, unknown: Method) -> Iterator[tuple[Meter, MeterState]]:
    """One for each kind that its lead node had, scaled up to the whole job."""
    totals = item.totals
    gpus = totals.gpu_seconds / totals.seconds if totals.seconds else 0.0
    for kind in item.meters:
        if kind.covers == "gpu" and kind.method == "unmeasured" and not kind.joules:
            yield Meter(f"{item.id}/unread", kind.name, "gpu", kind.source), MeterState(kind.method)
    for is_gpu, joules in ((True, totals.energy.gpu_joules), (False, totals.energy.host_joules)):
        if joules is None:
            continue
        kinds = [kind for kind in item.meters if (kind.covers == "gpu") == is_gpu and kind.joules]
        kinds = kinds or [MeterKind("gpu" if is_gpu else "cpu", unknown, joules=1.0)]
        scale = joules / sum(kind.joules for kind in kinds)
        seen = sum(kind.devices for kind in kinds)
        for number, kind in enumerate(kinds):
            devices = gpus * (kind.devices / seen if seen else 1 / len(kinds)) * is_gpu
            meter = Meter(
                f"{item.id}/{kind.covers}{number}",
                kind.name,
                kind.covers,
                kind.source,
                devices=round(devices),
                share=kind.share * devices / (kind.devices or 1) if is_gpu else min(1, kind.share),
            )
            filled, doubt = scale * kind.filled_joules, scale * kind.uncertainty_joules
            yield meter, MeterState(kind.method, scale * kind.joules, filled, doubt)
