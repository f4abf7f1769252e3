"""Energy by device, node and phase, and how sure each figure is."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from statistics import median

from msgspec.structs import asdict, replace

from greentrain.carbon.sources import site_of
from greentrain.control.types import Range
from greentrain.core.energy import Energy, Meter, MeterState, Method, Totals, add_known, own_joules
from greentrain.core.gaps import FILLED_UNCERTAINTY
from greentrain.report.analysis.attempts import AttemptSummary, RecordedAttempt
from greentrain.report.model import (
    EnergyUse,
    MeterUse,
    NodeState,
    NodeUse,
    Outlier,
    PhaseUse,
    add_fields,
)
from greentrain.settings import Settings

# Assumed errors. They are systematic, so they add up and do not average out over devices.
SENSOR_ERROR = 0.05
ESTIMATE_ERROR = FILLED_UNCERTAINTY  # an estimate is trusted as far as a filled gap
OUTLIER_RATIO = 0.10
TRAINING_PHASE = "training"
UNMEASURED = "unmeasured"
_BASES = {"counter": "measured", "integrated": "measured"}
_WEAKEST_FIRST: tuple[Method, ...] = ("simulated", "estimated", "integrated", "counter")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)


def join_bases(*bases: str) -> str:
    parts = {part for basis in bases for part in basis.split(" + ")}
    known = [name for name in ("simulated", "measured", "estimated") if name in parts]
    return " + ".join(known) or "unmeasured"


def derived_basis(basis: str) -> str:
    """Of a figure that is worked out from an energy with this basis."""
    if basis == UNMEASURED:
        return basis
    return lacking("simulated" if "simulated" in basis else "estimated", UNMEASURED in basis)


def lacking(basis: str, lacks_a_part: bool) -> str:
    return f"{basis} + {UNMEASURED}" if lacks_a_part and basis != UNMEASURED else basis


class EnergyBreakdown:
    """Adds up a run's energy by meter, by node and by phase, one attempt at a time."""

    def __init__(self) -> None:
        self._meters: dict[tuple[str, str], MeterUse] = {}  # by node and id
        self._node_of: dict[str, str] = {}  # where each GPU with a UUID was last seen
        self._nodes: dict[str, Totals] = defaultdict(Totals)  # energy and seconds, as are phases
        self._states: dict[str, NodeState] = defaultdict(lambda: "recorded")
        self._phases: dict[str, Totals] = defaultdict(Totals)

    def add(self, attempt: RecordedAttempt) -> None:
        self._add_meters(_attempt_meters(attempt))
        self._add_nodes(attempt)
        self._add_phases(attempt)

    def meters(self) -> list[MeterUse]:
        """One entry for each meter, however many attempts it took part in."""
        return [
            replace(meter, mean_watts=meter.joules / meter.seconds)
            if meter.joules is not None and meter.seconds
            else meter
            for meter in self._meters.values()
        ]

    def nodes(self) -> list[NodeUse]:
        return [
            NodeUse(name, **asdict(node.energy), seconds=node.seconds, state=self._states[name])
            for name, node in sorted(self._nodes.items())
        ]

    def phases(self, totals: Totals, corrections: Mapping[str, float]) -> list[PhaseUse]:
        """Training is what the named phases leave."""
        named = [
            PhaseUse(
                name=name,
                seconds=phase.seconds,
                it_joules=add_known((phase.energy.it_joules, corrections.get(name))),
                estimated=name in corrections,
            )
            for name, phase in self._phases.items()
            if name != TRAINING_PHASE
        ]
        it = totals.energy.it_joules
        training = PhaseUse(
            name=TRAINING_PHASE,
            seconds=max(0.0, totals.seconds - sum(phase.seconds for phase in named)),
            it_joules=it and max(0.0, it - sum(phase.it_joules or 0.0 for phase in named)),
            estimated=bool(corrections),
        )
        return [training, *sorted(named, key=lambda phase: -(phase.it_joules or 0.0))]

    def _add_meters(self, found: dict[tuple[str, str], MeterUse]) -> None:
        for key, meter in found.items():
            earlier = self._meters.get(key)
            # A container has a new host name in each attempt, while its GPU keeps its UUID.
            old_key = self._node_of.get(meter.uuid, meter.node), meter.uuid
            if earlier is None and old_key not in found:
                earlier = self._meters.pop(old_key, None)
            self._meters[key] = _merged(earlier, meter) if earlier else meter
            if _UUID.search(meter.uuid):
                self._node_of[meter.uuid] = meter.node

    def _add_nodes(self, attempt: RecordedAttempt) -> None:
        """Covered energy is shared equally by the nodes that it stands for."""
        parts = {node.header.node: node.energy for node in attempt.ledger.nodes}
        absent, summary = {*attempt.silent_nodes, *attempt.missing_nodes}, attempt.summary
        for name in absent:
            parts[name] = parts.get(name, Energy()) + summary.covered.times(1 / len(absent))
            is_missing = name in attempt.missing_nodes or self._states[name] == "missing"
            self._states[name] = "missing" if is_missing else "silent"
        for name, energy in parts.items():
            self._nodes[name] += Totals(energy, seconds=summary.end - summary.start)

    def _add_phases(self, attempt: RecordedAttempt) -> None:
        """A phase took as long as on its slowest node."""
        longest: dict[str, float] = defaultdict(float)
        for node in attempt.ledger.nodes:
            for name, phase in node.snapshot.phases.items() if node.snapshot else ():
                self._phases[name] += Totals(phase.energy)
                longest[name] = max(longest[name], phase.seconds)
        for name, seconds in longest.items():
            self._phases[name] += Totals(seconds=seconds)


def _attempt_meters(attempt: RecordedAttempt) -> dict[tuple[str, str], MeterUse]:
    """A meter that several nodes read is listed under the first."""
    meters: dict[tuple[str, str], MeterUse] = {}
    for node in attempt.ledger.nodes:
        name, seconds = node.header.node, node.last.time - node.header.time
        # A meter that was found after the last reading has neither joules nor a state.
        own = chain(own_joules(node.meters, node.last.joules), repeat(None))
        states = chain(node.states, repeat(MeterState("unmeasured")))
        for meter, state, joules in zip(node.meters, states, own, strict=False):
            meters[name, meter.id] = meter_use(name, meter, state, joules, seconds)
    for (name, uuid), owner in attempt.shared.owners.items():
        first, double = meters[owner, uuid], meters.pop((name, uuid))
        seconds = max(first.seconds, double.seconds)
        meters[owner, uuid] = replace(_merged(double, first), seconds=seconds)
    return meters


def meter_use(
    node: str, meter: Meter, state: MeterState, joules: float | None, seconds: float
) -> MeterUse:
    """`joules` are the meter's own, without those of the meters inside it."""
    method = "estimated" if state.method == "unmeasured" else state.method
    filled = min(state.filled_joules, joules or 0.0)
    error = {"simulated": 0.0, "estimated": ESTIMATE_ERROR}.get(method, SENSOR_ERROR)
    assumed = error * ((joules or 0.0) - filled) + ESTIMATE_ERROR * filled
    return MeterUse(
        node=node,
        uuid=meter.id,
        name=meter.name,
        joules=joules,
        method="unmeasured" if joules is None else method,
        covers=meter.covers,
        source=meter.source,
        note=meter.note,
        share=meter.share,
        torch_devices=meter.devices,
        seconds=seconds - meter.from_seconds,
        mean_watts=None,
        filled_joules=filled,
        uncertainty_joules=max(assumed, state.uncertainty_joules),
        found_cap_watts=state.found_cap_watts,
        temperature_celsius=state.temperature_celsius,
    )


def _merged(earlier: MeterUse, later: MeterUse) -> MeterUse:
    method = next((m for m in _WEAKEST_FIRST if m in (earlier.method, later.method)), UNMEASURED)
    both = add_fields((earlier, later), "joules", "seconds", "filled_joules", "uncertainty_joules")
    return replace(both, method=method)


def energy_use(
    attempts: Sequence[AttemptSummary],
    meters: Sequence[MeterUse],
    totals: Totals,
    settings: Settings,
) -> EnergyUse:
    energy = sum((attempt.energy for attempt in attempts), Energy())
    cover = sum((attempt.covered for attempt in attempts), Energy())
    gpus = [meter for meter in meters if meter.covers == "gpu"]
    hosts = [meter for meter in meters if meter.covers != "gpu"]
    gpu_basis, gpu_error = _certainty(gpus, cover.gpu_joules)
    host_basis, host_error = _certainty(hosts, cover.host_joules)
    it = energy.it_joules
    mean_pue = round(totals.facility_joules / it, 9) if it else settings.pue
    it_basis = join_bases(gpu_basis, host_basis)
    facility_basis = join_bases(it_basis, "estimated" if it and mean_pue != 1 else "")
    facility = None if it is None else it * mean_pue
    lacks = any(attempt.unread_gpus for attempt in attempts)
    return EnergyUse(
        gpu_joules=energy.gpu_joules,
        host_joules=energy.host_joules,
        it_joules=it,
        facility_joules=facility,
        pue=mean_pue,
        pue_source=_pue_source(mean_pue, settings),
        gpu_basis=lacking(gpu_basis, lacks),
        host_basis=host_basis,
        it_basis=lacking(it_basis, lacks),
        facility_basis=lacking(facility_basis, lacks),
        gpu_range=None if lacks else _around(energy.gpu_joules, gpu_error),
        host_range=_around(energy.host_joules, host_error),
        it_range=None if lacks else _around(it, gpu_error + host_error),
        facility_range=None if lacks else _around(facility, (gpu_error + host_error) * mean_pue),
        mean_it_watts=it / totals.seconds if it is not None and totals.seconds else None,
        filled_joules=sum(meter.filled_joules for meter in meters),
        covered_joules=cover.it_joules or 0.0,
    )


def _pue_source(pue: float, settings: Settings) -> str:
    site = site_of(settings)
    if site and site.pue == pue and "pue" in site.sources:
        return str(site.sources["pue"])
    if pue != settings.pue:
        return "the mean over attempts"
    return "as given" if "pue" in settings.given or pue != 1 else ""


def _certainty(meters: Sequence[MeterUse], covered_joules: float | None) -> tuple[str, float]:
    bases = {_BASES.get(meter.method, meter.method) for meter in meters}
    if covered_joules or any(meter.filled_joules for meter in meters):
        bases.add("estimated")
    error = sum(meter.uncertainty_joules for meter in meters)
    return join_bases(*bases), error + ESTIMATE_ERROR * (covered_joules or 0.0)


def _around(value: float | None, error: float) -> Range | None:
    return None if value is None else Range(max(0.0, value - error), value, value + error)


def find_outliers(gpus: Iterable[MeterUse]) -> list[Outlier]:
    """GPUs far from the median power of their model: by 10%, and by 4 robust deviations."""
    by_model: dict[str, list[tuple[MeterUse, float]]] = {}
    for gpu in gpus:
        if gpu.mean_watts is not None and gpu.method != "estimated":
            by_model.setdefault(gpu.name, []).append((gpu, gpu.mean_watts))
    outliers = []
    for group in (group for group in by_model.values() if len(group) >= 3):
        middle = median(watts for _, watts in group)
        deviation = 1.4826 * median(abs(watts - middle) for _, watts in group)
        outliers += [
            Outlier(node=gpu.node, uuid=gpu.uuid, mean_watts=watts, median_watts=middle)
            for gpu, watts in group
            if middle and abs(watts - middle) > max(OUTLIER_RATIO * middle, 4 * deviation)
        ]
    return sorted(outliers, key=lambda item: -abs(item.mean_watts / item.median_watts - 1))


def describe_hardware(attempt: RecordedAttempt) -> str:
    """Such as "16 x NVIDIA H100 on 2 nodes"."""
    meters = _attempt_meters(attempt).values()
    models = Counter(meter.name for meter in meters if meter.covers == "gpu")
    if len(models) == 1 and attempt.missing_nodes:
        seen = sum(meter.torch_devices for meter in meters) or 1
        models = Counter({name: round(n * attempt.gpu_count / seen) for name, n in models.items()})
    parts = [f"{count} x {name}" for name, count in models.most_common()]
    host = next((meter.name for meter in meters if meter.covers == "cpu"), "no GPU")
    nodes = "1 node" if attempt.machine_count == 1 else f"{attempt.machine_count} nodes"
    return f"{' and '.join(parts) or host} on {nodes}"
