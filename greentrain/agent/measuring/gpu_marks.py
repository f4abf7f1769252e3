"""Each GPU's own totals at the end of a step, from which the lead tells who waits for whom."""

from __future__ import annotations

from collections.abc import Sequence

from greentrain.agent.ipc.marks import Mark
from greentrain.agent.measuring.ranks import Rank
from greentrain.agent.measuring.timeline import Timeline
from greentrain.control.types import GpuMark, Work
from greentrain.core.energy import Energy, Meter, MeterState
from greentrain.hardware.interface import DeviceRef


class GpuMarks:
    """A timeline for each GPU, in the order of the hardware's meters and so of its levers."""

    def __init__(self) -> None:
        self._timelines: dict[str, Timeline] = {}
        self._meters: list[Meter] = []
        self._are_all_measured = False

    def add(
        self,
        now: float,
        meters: Sequence[Meter],
        states: Sequence[MeterState],
        marks: list[Mark],
        until: float | None,
    ) -> None:
        gpus = [pair for pair in zip(meters, states, strict=False) if pair[0].covers == "gpu"]
        self._meters = [meter for meter, _ in gpus]
        self._are_all_measured = all(state.joules is not None for _, state in gpus)
        for meter, state in gpus:
            energy = Energy((state.joules or 0.0) / (meter.share or 1.0))
            if meter.id not in self._timelines:
                self._timelines[meter.id] = Timeline(now, now, energy, {})
            self._timelines[meter.id].add(now, energy, marks, until=until)

    def report(self, ranks: Sequence[Rank]) -> tuple[GpuMark, ...]:
        """Nothing, if any GPU is unmeasured."""
        if not self._are_all_measured:
            return ()
        marks = (self._timelines[meter.id].mark for meter in self._meters)
        told = (_stage_and_work(meter, ranks) for meter in self._meters)
        return tuple(
            GpuMark(round(mark.seconds, 3), round(mark.joules, 1), stage, work)
            for mark, (stage, work) in zip(marks, told, strict=True)
        )


def _stage_and_work(meter: Meter, ranks: Sequence[Rank]) -> tuple[int | None, Work | None]:
    """Where ranks do not name their GPUs, a node of one stage still tells that."""
    states = [rank.state for rank in ranks]
    if all(state.stage is None and state.work is None for state in states):
        return None, None
    users = [
        rank.state
        for rank in ranks
        if any(_is_same_gpu(ref, meter) for ref in rank.hello.view.devices + rank.state.devices)
    ]
    stages = {state.stage for state in users or states}
    return stages.pop() if len(stages) == 1 else None, users[0].work if len(users) == 1 else None


def _is_same_gpu(ref: DeviceRef, meter: Meter) -> bool:
    same_uuid = ref.uuid is not None and ref.uuid.removeprefix("GPU-") == meter.id.removeprefix(
        "GPU-"
    )
    return same_uuid or bool(ref.pci and meter.pci and meter.pci.startswith(ref.pci))
