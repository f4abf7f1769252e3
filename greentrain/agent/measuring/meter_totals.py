"""The node's meters and their totals for the whole attempt, across restarts of the agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from greentrain.core.energy import Energy, Meter, MeterState, Method, add_known, add_meters
from greentrain.hardware.metering.sampler import GUESS_UNCERTAINTY
from greentrain.ledger.reader import NodeLedger

_READINGS_AFTER_A_GAP = 3
_OVER_CAP = 1.05  # how far a GPU's mean draw can lie above its cap


def doubt_ratio(watts: float | None, most_watts: float | None) -> float:
    """By what share a GPU that is charged at `watts`, unseen, may really draw more."""
    if not watts or not most_watts:
        return GUESS_UNCERTAINTY
    return min(GUESS_UNCERTAINTY, max(1.0, most_watts / watts) * _OVER_CAP - 1)


class MeterTotals:
    def __init__(
        self, predecessor: NodeLedger | None, now: float, first: Mapping[str, MeterState]
    ) -> None:
        """`first` is this agent's own first reading, by meter."""
        self.meters: list[Meter] = []
        self.states: list[MeterState] = []
        self.energy = Energy()
        self._index: dict[str, int] = {}
        self._inherited: dict[str, MeterState] = {}
        self._gap_seconds = 0.0  # in which no agent read
        self._gap_watts: dict[str, list[float]] = {}  # by meter, the powers known around it
        self._steady: set[str] = set()  # parts of a host whose whole draw is known
        self._caps: dict[str, float] = {}  # by meter, the last that was read
        self._doubts: dict[str, tuple[float, float]] = {}  # filled joules, and what they may lack
        self._from_seconds = 0.0  # into the attempt, where this agent's readings begin
        if predecessor:
            self._inherit(predecessor, now, first)
            self._from_seconds = round(now - predecessor.header.time, 3)

    def update(self, meters: Sequence[Meter], states: Sequence[MeterState]) -> None:
        for meter, state in zip(meters, states, strict=False):
            self._charge_gap(meter.id, state.watts)
            if inherited := self._inherited.get(meter.id):
                state = _with_more(state, inherited)
            index = self._index.setdefault(meter.id, len(self.meters))
            if index < len(self.meters):
                meter = replace(meter, from_seconds=self.meters[index].from_seconds)
            elif meter.covers == "gpu":
                meter = replace(meter, from_seconds=self._from_seconds + meter.from_seconds)
            self.meters[index : index + 1] = [meter]
            self.states[index : index + 1] = [state]
            if meter.covers == "gpu":
                self._weigh_doubt(meter, state)
        # A part can tick before the meter that contains it, but a total must never fall.
        energy = add_meters(self.meters, [state.joules for state in self.states])
        self.energy += energy.minus(self.energy)

    @property
    def filled_gpu_joules(self) -> float:
        pairs = zip(self.meters, self.states, strict=True)
        return sum(state.filled_joules for meter, state in pairs if meter.covers == "gpu")

    @property
    def doubt_joules(self) -> float:
        """What the GPUs may have drawn beyond their filled joules."""
        return sum(doubt for _, doubt in self._doubts.values())

    @property
    def most_gpu_watts(self) -> float | None:
        """With their caps as found, since a node that is cut off puts them back."""
        pairs = zip(self.meters, self.states, strict=True)
        caps = [(s.found_cap_watts or 0.0) * m.share for m, s in pairs if m.covers == "gpu"]
        return sum(caps) if caps and all(caps) else None

    def methods(self, gpu: bool) -> tuple[Method, ...]:
        pairs = zip(self.meters, self.states, strict=True)
        methods = {state.method for meter, state in pairs if (meter.covers == "gpu") == gpu}
        return tuple(sorted(methods))

    def _weigh_doubt(self, meter: Meter, state: MeterState) -> None:
        if state.cap_watts:
            self._caps[meter.id] = state.cap_watts * meter.share
        filled, doubt = self._doubts.get(meter.id, (0.0, 0.0))
        if (more := state.filled_joules - filled) > 0:
            doubt += more * doubt_ratio(state.watts, self._caps.get(meter.id))
        elif more < 0:  # the counter is back, and has replaced the guess
            doubt *= state.filled_joules / filled
        self._doubts[meter.id] = (state.filled_joules, doubt)

    def _inherit(
        self, predecessor: NodeLedger, now: float, first: Mapping[str, MeterState]
    ) -> None:
        last = predecessor.snapshot
        self._gap_seconds = max(0.0, now - predecessor.last.time)
        detailed = dict(zip((m.id for m in last.meters), last.states, strict=False)) if last else {}
        if any(m.covers == "node" and m.source in ("estimate", "acpi") for m in predecessor.meters):
            # What one of them gains another loses, so their peaks must not be added up.
            self._steady = {
                m.id for m in predecessor.meters if m.covers != "gpu" and not m.contains
            }
        for meter, newest in zip(predecessor.meters, predecessor.states, strict=False):
            known = replace(detailed.get(meter.id, newest), joules=newest.joules)
            counted = _counted_total(known, first.get(meter.id), self._gap_seconds)
            self._inherited[meter.id] = known if counted is None else replace(known, joules=counted)
            if counted is None and newest.joules is not None:
                self._gap_watts[meter.id] = []
                self._charge_gap(meter.id, known.watts)
        blank = [MeterState(state.method) for state in self._inherited.values()]
        self.update(predecessor.meters, blank)

    def _charge_gap(self, meter_id: str, watts: float | None) -> None:
        """At the highest power known around it, since the last before it may be from a lull."""
        known = self._gap_watts.get(meter_id)
        later = 0 if meter_id in self._steady else _READINGS_AFTER_A_GAP
        if watts is not None and known is not None and len(known) <= later:
            joules = max(0.0, watts - max(known, default=0.0)) * self._gap_seconds
            known.append(watts)
            gap = MeterState("estimated", joules, joules, joules / 2)
            self._inherited[meter_id] = _with_more(self._inherited[meter_id], gap)


def _counted_total(before: MeterState, after: MeterState | None, seconds: float) -> float | None:
    """The total at the end of a gap, if the GPU's counter has run on plausibly through it."""
    if after is None or after.counter_zero_joules is None or before.counter_zero_joules is None:
        return None
    total = after.counter_zero_joules - before.counter_zero_joules
    most_watts = _OVER_CAP * max(before.found_cap_watts or 0.0, before.watts or 0.0)
    return total if 0 < total - (before.joules or 0.0) <= most_watts * (seconds + 1) else None


def _with_more(state: MeterState, more: MeterState) -> MeterState:
    zero = state.counter_zero_joules
    return replace(
        state,
        counter_zero_joules=None if zero is None else zero - (more.joules or 0.0),
        joules=add_known((state.joules, more.joules)),
        filled_joules=state.filled_joules + more.filled_joules,
        uncertainty_joules=state.uncertainty_joules + more.uncertainty_joules,
    )
