"""The loss against what the run had spent by then, and what it took to reach a given loss."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.core.energy import Totals
from greentrain.core.errors import SettingError
from greentrain.ledger.loss_smoothing import median_at
from greentrain.ledger.records import Loss
from greentrain.report.model import Carried, LossCurve, LossPoint

MAX_POINTS = 1000  # of a curve
# Kept while the attempts are read: over all of them, and at least for each.
MAX_STRETCHES, MIN_STRETCHES_PER_ATTEMPT = 20_000, 16


class Stretch(NamedTuple):
    """One or more `Loss` records of one kind, and what had been spent at their end."""

    first: int
    step: int
    time: float
    total: float  # of the finite values
    values: int
    not_finite: int
    held_out: bool
    seconds: float = 0.0
    it_joules: float = 0.0
    facility_joules: float = 0.0
    grams: float = 0.0

    @property
    def mean(self) -> float | None:
        return self.total / self.values if self.values else None

    def after(self, spent: Totals) -> Stretch:
        return self._replace(
            seconds=self.seconds + spent.seconds,
            it_joules=self.it_joules + _it_joules(spent),
            facility_joules=self.facility_joules + spent.facility_joules,
            grams=self.grams + spent.facility_grams,
        )

    def partway(self, before: Totals, stretch: Totals, seconds: float, share: float) -> Stretch:
        """After `before`, and these seconds and this share of the energy of a `stretch`."""
        return Stretch(
            *self[:7],
            before.seconds + seconds,
            _it_joules(before) + share * _it_joules(stretch),
            before.facility_joules + share * stretch.facility_joules,
            before.facility_grams + share * stretch.facility_grams,
        )

    def within(self, spent: Totals) -> Stretch:
        return self._replace(
            seconds=min(self.seconds, spent.seconds),
            it_joules=min(self.it_joules, _it_joules(spent)),
            facility_joules=min(self.facility_joules, spent.facility_joules),
            grams=min(self.grams, spent.facility_grams),
        )


def _it_joules(totals: Totals) -> float:
    return (totals.energy.gpu_joules or 0.0) + (totals.energy.host_joules or 0.0)


class LossColumns:
    """An attempt's `Loss` records, as columns of numbers."""

    def __init__(self) -> None:
        self.written, self.steps, self._rest = array("d"), array("d"), array("d")

    def add(self, loss: Loss) -> None:
        self.written.append(loss.time)
        self.steps.append(loss.step)
        total = (loss.mean or 0.0) * (count := 0 if loss.mean is None else max(1, loss.count))
        self._rest.extend(
            (loss.steps, loss.step_time, total, count, loss.not_finite, loss.held_out)
        )

    def stretches(self, attempts: int) -> list[Stretch]:
        """This attempt's share of what a run of so many may keep, in the order of time."""
        most = max(MIN_STRETCHES_PER_ATTEMPT, min(MAX_POINTS, MAX_STRETCHES // attempts))
        training, held_out = _lasting(self._each())
        kept = (*_merged(training, most), *_spread(held_out, most))
        return sorted(kept, key=lambda item: item.time)

    def _each(self) -> Iterator[Stretch]:
        latest = [0.0, 0.0]  # of each kind: the lead's estimate of another node's clock can move
        columns = (self._rest[index::6] for index in range(6))
        for step, steps, time, total, count, not_finite, kind in zip(
            self.steps, *columns, strict=True
        ):
            last, held_out = int(step), bool(kind)
            time = latest[held_out] = max(time, latest[held_out])
            yield Stretch(
                last - int(steps) + 1, last, time, total, int(count), int(not_finite), held_out
            )


def loss_curves(
    attempts: Iterable[tuple[Totals, Sequence[Stretch]]], has_energy: bool
) -> tuple[LossCurve | None, LossCurve | None]:
    """Of training and of evaluation, from each attempt's totals and stretches, oldest first."""

    def in_the_run() -> Iterator[Stretch]:
        spent = Totals()
        for is_later, (totals, stretches) in enumerate(attempts):
            yield from (item.after(spent) for item in stretches) if is_later else stretches
            spent += totals

    training, held_out = _lasting(in_the_run())
    training, held_out = _merged(training, MAX_POINTS), _spread(held_out, MAX_POINTS)
    means = [item.mean for item in training]
    medians = [median_at(means, index, len(means)) for index in range(len(means))]
    return (
        _curve(training, medians, has_energy),
        _curve(held_out, [item.mean for item in held_out], has_energy),
    )


def check_target(target: float | None) -> None:
    if not (target is None or (isinstance(target, int | float) and math.isfinite(target))):
        raise SettingError(f"the target loss should be a finite number such as 2.5, not {target!r}")


def with_target(curve: LossCurve | None, target: float | None) -> LossCurve | None:
    if curve is None or target is None:
        return curve
    there = (p for p in curve.points if p.smoothed is not None and p.smoothed <= target)
    return replace(curve, reached=next(there, None))


def may_be_sooner(curve: LossCurve, carried: Carried | None) -> bool:
    """Whether the target was reached at once, after attempts whose losses could not be read."""
    first = next((point for point in curve.points if point.smoothed is not None), None)
    return bool(carried and first and curve.reached is first and first.seconds > carried.seconds)


def mean_of(stretches: Sequence[Stretch], held_out: bool) -> float | None:
    """Over all of training, or else that of the last evaluation."""
    found = [item for item in stretches if item.held_out == held_out]
    return _sum(found[-1:] if held_out else found).mean if found else None


def _lasting(stretches: Iterable[Stretch]) -> tuple[list[Stretch], list[Stretch]]:
    """Those of training and of evaluation, without the steps that a resume went back on.

    The weights of those steps were lost, so what they had reached does not count.
    """
    kinds: tuple[list[Stretch], list[Stretch]] = ([], [])
    for item in stretches:
        own, kept = kinds[item.held_out], item.step if item.held_out else item.first - 1
        if own and own[-1].step > kept:
            for kind in kinds:
                while kind and kind[-1].step > kept:
                    kind.pop()
        if own and item.held_out and own[-1].step == item.step:  # it came in parts
            item = _sum([own.pop(), item])
        own.append(item)
    return kinds


def _sum(items: Sequence[Stretch]) -> Stretch:
    return items[-1]._replace(
        first=items[0].first,
        total=sum(item.total for item in items),
        values=sum(item.values for item in items),
        not_finite=sum(item.not_finite for item in items),
    )


def _merged(items: Sequence[Stretch], most: int) -> list[Stretch]:
    if (size := math.ceil(len(items) / most)) <= 1:
        return list(items)
    return [_sum(items[at : at + size]) for at in range(0, len(items), size)]


def _spread(items: Sequence[Stretch], most: int) -> list[Stretch]:
    """Evaluations are not averaged: the best of each group is kept, and the last of all."""
    size = math.ceil(len(items) / most) or 1
    groups = (items[at : min(at + size, len(items) - 1)] for at in range(0, len(items) - 1, size))
    best = (min(g, key=lambda item: math.inf if item.mean is None else item.mean) for g in groups)
    return [*best, *items[-1:]]


def _curve(
    stretches: Sequence[Stretch], smoothed: Sequence[float | None], has_energy: bool
) -> LossCurve | None:
    if not stretches:
        return None
    points = [
        LossPoint(
            step=item.step,
            loss=item.mean,
            smoothed=value,
            seconds=item.seconds,
            it_joules=item.it_joules if has_energy else None,
            facility_joules=item.facility_joules if has_energy else None,
            grams=item.grams if has_energy else None,
        )
        for item, value in zip(stretches, smoothed, strict=True)
    ]
    finite = (point for point in points if point.smoothed is not None)
    return LossCurve(
        last=points[-1].smoothed,
        best=min(finite, key=lambda point: point.smoothed or 0.0, default=None),
        not_finite=sum(item.not_finite for item in stretches),
        points=points,
    )
