"""The records of a node's ledger that come in their thousands, as columns of numbers."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import mul
from sys import intern

from msgspec import Struct

from greentrain.core.energy import Lever
from greentrain.ledger.reader import Periodic
from greentrain.ledger.records import IntensityChanged, JobState, Loss, Reading
from greentrain.report.analysis.losses import LossColumns
from greentrain.report.analysis.rates import IntensityHistory, PriceHistory


class _Table(Struct):
    """The joules of neighbouring readings that have equally many meters, row after row."""

    meters: int
    joules: array[float]
    readings: int = 0

    def sums(self, weights: Sequence[float]) -> Iterator[float]:
        columns = [
            map(mul, self.joules[index :: self.meters], repeat(weight))
            for index, weight in enumerate(weights[: self.meters])
            if weight
        ]
        return map(sum, zip(*columns, strict=True)) if columns else repeat(0.0, self.readings)


class NodeSeries:
    """Takes records from `read_node` as they are read, and keeps what a report needs of them.

    A number costs 8 bytes here, while a decoded record costs a kilobyte or more.
    """

    def __init__(self) -> None:
        # Of each reading. The cap is the mean over the GPUs, or 0 if none is known.
        self.times, self.steps, self.caps = array("d"), array("d"), array("d")
        self._tables: list[_Table] = []  # another begins when a meter is found
        # Of each of the lead's views of the job:
        self.job_times, self.job_gpu, self.job_host = array("d"), array("d"), array("d")
        self.precisions: list[str] = []
        self.first_lever: Lever | None = None
        self.intensities, self.surcharges = IntensityHistory(), PriceHistory()
        self.losses = LossColumns()

    def add(self, record: Periodic) -> None:
        if isinstance(record, Reading):
            caps = list(filter(None, record.caps))
            self.times.append(record.time)
            self.steps.append(record.step)
            self.caps.append(sum(caps) / len(caps) if caps else 0.0)
            joules = record.joules
            if not self._tables or self._tables[-1].meters != len(joules):
                self._tables.append(_Table(len(joules), array("d")))
            table = self._tables[-1]
            table.joules.fromlist([value or 0.0 for value in joules])
            table.readings += 1
        elif isinstance(record, JobState):
            self.job_times.append(record.time)
            self.job_gpu.append(record.attempt_energy.gpu_joules or 0.0)
            self.job_host.append(record.attempt_energy.host_joules or 0.0)
            self.precisions.append(intern(record.precision or ""))
            self.first_lever = self.first_lever or record.lever
        elif isinstance(record, Loss):
            self.losses.add(record)
        elif isinstance(record, IntensityChanged):
            self.intensities.add_intensity(record.time, record.intensity)
        else:
            self.surcharges.add_price(record.time, record.surcharge_per_joule, record.is_gap)

    def joules(self) -> Iterator[Sequence[float]]:
        """Each reading's joules by meter. Meters that were found later are missing from it."""
        for table in self._tables:
            for row in range(table.readings):
                yield table.joules[row * table.meters : (row + 1) * table.meters]

    def weighted_joules(self, weights: Sequence[float]) -> Iterator[float]:
        """Each reading's sum, with a weight for each meter. It goes by columns, for speed."""
        return chain.from_iterable(table.sums(weights) for table in self._tables)

    def drop_joules(self) -> None:
        self._tables.clear()
