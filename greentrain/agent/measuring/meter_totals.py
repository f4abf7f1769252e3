"""The node's meters and their totals for the whole attempt, across restarts of the agent."""

from __future__ import annotations

from msgspec.structs import replace

from greentrain.core.energy import Energy, Meter, MeterState, Method, add_known, add_meters
from greentrain.core.gaps import RestartGap, counted_across, shortfall
from greentrain.ledger.reader import NodeLedger

Readings = list[tuple[Meter, MeterState]]


class _MeterTotal:
    """One meter: what earlier agents counted, the gap after them, and this agent's readings."""

    def __init__(
        self, meter: Meter, earlier: MeterState | None = None, gap: RestartGap | None = None
    ) -> None:
        self.meter = meter
        self.state = MeterState("unmeasured")
        self.shortfall_joules = 0.0
        self._earlier, self._gap = earlier, gap
        self._cap_watts: float | None = None  # the last that was read

    def update(self, meter: Meter, state: MeterState) -> None:
        if self._earlier:
            state = _with_more(state, self._earlier)
        if self._gap:
            state = _with_more(state, self._gap.fill(state.watts))
        if state.cap_watts:
            self._cap_watts = state.cap_watts * meter.share
        if (filled := state.filled_joules - self.state.filled_joules) > 0:
            self.shortfall_joules += shortfall(filled, state.watts, self._cap_watts)
        elif filled < 0:  # the counter is back, and has replaced what was filled in
            self.shortfall_joules *= state.filled_joules / self.state.filled_joules
        self.meter, self.state = replace(meter, from_seconds=self.meter.from_seconds), state


class MeterTotals:
    """Owns the node's energy, from which the ledger's readings and the node's reports are made."""

    def __init__(self) -> None:
        self.energy = Energy()
        self._totals: dict[str, _MeterTotal] = {}  # in the ledger's order
        self._from_seconds = 0.0  # how far into the attempt this agent's readings begin

    def inherit(self, predecessor: NodeLedger, now: float, first: Readings) -> None:
        """Go on from the agent before, across the gap up to this agent's `first` readings."""
        meters, last = predecessor.meters, predecessor.snapshot
        self._from_seconds = round(now - predecessor.header.time, 3)
        seconds = max(0.0, now - predecessor.last.time)
        detailed = dict(zip((m.id for m in last.meters), last.states, strict=False)) if last else {}
        after = {meter.id: state for meter, state in first}
        # Where the host's whole draw is known, one part gains what another loses. Charging each
        # at its own peak would then charge more than the host can have drawn.
        knows_host = any(m.covers == "node" and m.source in ("estimate", "acpi") for m in meters)
        for meter, newest in zip(meters, predecessor.states, strict=False):
            earlier, gap = replace(detailed.get(meter.id, newest), joules=newest.joules), None
            if (counted := counted_across(earlier, after.get(meter.id), seconds)) is not None:
                earlier = replace(earlier, joules=counted)
            elif earlier.joules is not None:
                is_steady = knows_host and meter.covers != "gpu" and not meter.contains
                gap = RestartGap(seconds, earlier.watts, is_steady)
            self._totals[meter.id] = _MeterTotal(meter, earlier, gap)
            self._totals[meter.id].update(meter, MeterState(earlier.method))
        self.energy = add_meters(self.meters, [state.joules for state in self.states])

    def update(self, readings: Readings) -> None:
        for meter, state in readings:
            if meter.id not in self._totals:
                since = meter.from_seconds + (self._from_seconds if meter.covers == "gpu" else 0.0)
                self._totals[meter.id] = _MeterTotal(replace(meter, from_seconds=since))
            self._totals[meter.id].update(meter, state)
        # A part can tick before the meter that contains it, but a total must never fall.
        energy = add_meters(self.meters, [state.joules for state in self.states])
        self.energy += energy.minus(self.energy)

    def update_caps(self, readings: Readings) -> None:
        """Take only the caps from these readings."""
        for meter, state in readings:
            if total := self._totals.get(meter.id):
                total.state = replace(total.state, cap_watts=state.cap_watts)

    @property
    def meters(self) -> tuple[Meter, ...]:
        return tuple(total.meter for total in self._totals.values())

    @property
    def states(self) -> tuple[MeterState, ...]:
        return tuple(total.state for total in self._totals.values())

    @property
    def filled_gpu_joules(self) -> float:
        return sum(total.state.filled_joules for total in self._part(gpu=True))

    @property
    def shortfall_joules(self) -> float:
        """What the GPUs may have drawn beyond their filled joules."""
        return sum(total.shortfall_joules for total in self._part(gpu=True))

    @property
    def most_gpu_watts(self) -> float | None:
        """With their caps as found, since a node that is cut off puts them back."""
        caps = [(t.state.found_cap_watts or 0.0) * t.meter.share for t in self._part(gpu=True)]
        return sum(caps) if caps and all(caps) else None

    def methods(self, gpu: bool) -> tuple[Method, ...]:
        return tuple(sorted({total.state.method for total in self._part(gpu)}))

    def _part(self, gpu: bool) -> list[_MeterTotal]:
        return [total for total in self._totals.values() if (total.meter.covers == "gpu") == gpu]


def _with_more(state: MeterState, more: MeterState) -> MeterState:
    zero = state.counter_zero_joules
    return replace(
        state,
        counter_zero_joules=None if zero is None else zero - (more.joules or 0.0),
        joules=add_known((state.joules, more.joules)),
        filled_joules=state.filled_joules + more.filled_joules,
        uncertainty_joules=state.uncertainty_joules + more.uncertainty_joules,
    )
