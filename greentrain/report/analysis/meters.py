"""Energy by device, node and phase, and how sure each figure is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from msgspec.structs import replace

from greentrain.carbon.sources import site_of
from greentrain.control.types import Range
from greentrain.core.energy import Energy, MeterState, Method, Totals, add_known, own_joules
from greentrain.ledger.reader import NodeLedger
from greentrain.report.analysis.curves import AttemptTrack
from greentrain.report.model import Device, EnergyUse, NodeUse, Outlier, PhaseUse
from greentrain.settings import Settings

# Assumed errors. They are systematic, so they add up and do not average out over devices.
SENSOR_ERROR = 0.05
ESTIMATE_ERROR = 0.5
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


def unread_gpus(track: AttemptTrack) -> int:
    """A record that ends before a GPU's first reading does not show that it has none."""
    return sum(
        meter.covers == "gpu" and joules is None
        for node in track.attempt.nodes
        for meter, joules in zip(node.meters, node.last.joules, strict=False)
        if (node.header.node, meter.id) not in track.shared.owners
    )


def list_meters(tracks: Sequence[AttemptTrack]) -> list[Device]:
    """One entry for each meter, however many attempts it took part in."""
    meters: dict[tuple[str, str], Device] = {}
    for track in tracks:
        found = _attempt_meters(track)
        here = {(meter.node, meter.uuid) for meter in found}
        # A container has a new host name in each attempt, while its GPU keeps its UUID.
        moved = {key[1]: key for key in meters if key not in here and _UUID.search(key[1])}
        for meter in found:
            key = (meter.node, meter.uuid)
            earlier = meters.get(key) or meters.pop(moved.pop(meter.uuid, key), None)
            meters[key] = _merged(earlier, meter) if earlier else meter
    return [
        replace(meter, mean_watts=meter.joules / meter.seconds)
        if meter.joules is not None and meter.seconds
        else meter
        for meter in meters.values()
    ]


def _attempt_meters(track: AttemptTrack) -> list[Device]:
    """A meter that several nodes read is listed under the first."""
    meters: dict[tuple[str, str], Device] = {}
    for node in track.attempt.nodes:
        for meter in _node_meters(node):
            meters[meter.node, meter.uuid] = meter
    for (name, uuid), owner in track.shared.owners.items():
        first, double = meters[owner, uuid], meters.pop((name, uuid))
        seconds = max(first.seconds, double.seconds)
        meters[owner, uuid] = replace(_merged(double, first), seconds=seconds)
    return list(meters.values())


def _node_meters(node: NodeLedger) -> Iterator[Device]:
    own, states = own_joules(node.meters, node.last.joules), node.states
    for index, meter in enumerate(node.meters):
        joules = own[index] if index < len(own) else None
        state = states[index] if index < len(states) else MeterState("unmeasured")
        method = "estimated" if state.method == "unmeasured" else state.method
        filled = min(state.filled_joules, joules or 0.0)
        error = {"simulated": 0.0, "estimated": ESTIMATE_ERROR}.get(method, SENSOR_ERROR)
        assumed = error * ((joules or 0.0) - filled) + ESTIMATE_ERROR * filled
        yield Device(
            node=node.header.node,
            uuid=meter.id,
            name=meter.name,
            joules=joules,
            method="unmeasured" if joules is None else method,
            covers=meter.covers,
            source=meter.source,
            note=meter.note,
            share=meter.share,
            torch_devices=meter.devices,
            seconds=node.last.time - node.header.time - meter.from_seconds,
            mean_watts=None,
            filled_joules=filled,
            uncertainty_joules=max(assumed, state.uncertainty_joules),
            found_cap_watts=state.found_cap_watts,
            temperature_celsius=state.temperature_celsius,
        )


def _merged(earlier: Device, later: Device) -> Device:
    methods = (earlier.method, later.method)
    return replace(
        later,
        joules=add_known((earlier.joules, later.joules)),
        method=next((method for method in _WEAKEST_FIRST if method in methods), "unmeasured"),
        seconds=earlier.seconds + later.seconds,
        filled_joules=earlier.filled_joules + later.filled_joules,
        uncertainty_joules=earlier.uncertainty_joules + later.uncertainty_joules,
    )


def energy_use(
    tracks: Sequence[AttemptTrack], meters: Sequence[Device], totals: Totals, settings: Settings
) -> EnergyUse:
    energy = sum((track.energy for track in tracks), Energy())
    cover = sum((track.cover.total for track in tracks if track.cover), Energy())
    gpus = [meter for meter in meters if meter.covers == "gpu"]
    hosts = [meter for meter in meters if meter.covers != "gpu"]
    gpu_basis, gpu_error = _certainty(gpus, cover.gpu_joules)
    host_basis, host_error = _certainty(hosts, cover.host_joules)
    it = energy.it_joules
    mean_pue = round(totals.facility_joules / it, 9) if it else settings.pue
    it_basis = join_bases(gpu_basis, host_basis)
    facility_basis = join_bases(it_basis, "estimated" if it and mean_pue != 1 else "")
    facility = None if it is None else it * mean_pue
    lacks = any(map(unread_gpus, tracks))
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


def _certainty(meters: Sequence[Device], covered_joules: float | None) -> tuple[str, float]:
    bases = {_BASES.get(meter.method, meter.method) for meter in meters}
    if covered_joules or any(meter.filled_joules for meter in meters):
        bases.add("estimated")
    error = sum(meter.uncertainty_joules for meter in meters)
    return join_bases(*bases), error + ESTIMATE_ERROR * (covered_joules or 0.0)


def _around(value: float | None, error: float) -> Range | None:
    return None if value is None else Range(max(0.0, value - error), value, value + error)


def list_nodes(tracks: Iterable[AttemptTrack]) -> list[NodeUse]:
    """Covered energy is shared equally by the nodes that it stands for."""
    energy: dict[str, Energy] = {}
    seconds: dict[str, float] = {}
    silent, missing = set(), set()
    for track in tracks:
        absent = [*track.silent_nodes, *track.attempt.missing_nodes]
        parts = {node.header.node: node.energy for node in track.attempt.nodes}
        for name in absent:
            share = track.cover.total.times(1 / len(absent)) if track.cover else Energy()
            parts[name] = parts.get(name, Energy()) + share
        for name, part in parts.items():
            energy[name] = energy.get(name, Energy()) + part
            seconds[name] = seconds.get(name, 0.0) + track.end - track.start
        silent.update(track.silent_nodes)
        missing.update(track.attempt.missing_nodes)
    return [
        NodeUse(
            name=name,
            gpu_joules=total.gpu_joules,
            host_joules=total.host_joules,
            seconds=seconds[name],
            state="missing" if name in missing else "silent" if name in silent else "recorded",
        )
        for name, total in sorted(energy.items())
    ]


def list_phases(tracks: Iterable[AttemptTrack], totals: Totals) -> list[PhaseUse]:
    """Training is what the named phases leave."""
    seconds: dict[str, float] = {}
    joules: dict[str, float | None] = {}
    for track in tracks:
        longest: dict[str, float] = {}
        for node in track.attempt.nodes:
            for name, phase in node.snapshot.phases.items() if node.snapshot else ():
                longest[name] = max(longest.get(name, 0.0), phase.seconds)
                joules[name] = add_known((joules.get(name), phase.energy.it_joules))
        for name, value in longest.items():
            seconds[name] = seconds.get(name, 0.0) + value
    seconds.pop(TRAINING_PHASE, None)
    named = [PhaseUse(name=name, seconds=seconds[name], it_joules=joules[name]) for name in seconds]
    it = totals.energy.it_joules
    training = PhaseUse(
        name=TRAINING_PHASE,
        seconds=max(0.0, totals.seconds - sum(seconds.values())),
        it_joules=it and max(0.0, it - sum(phase.it_joules or 0.0 for phase in named)),
    )
    return [training, *sorted(named, key=lambda phase: -(phase.it_joules or 0.0))]


def find_outliers(gpus: Iterable[Device]) -> list[Outlier]:
    """GPUs far from the median power of their model: by 10%, and by 4 robust deviations."""
    by_model: dict[str, list[tuple[Device, float]]] = {}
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


def describe_hardware(track: AttemptTrack) -> str:
    """Such as "16 x NVIDIA H100 on 2 nodes"."""
    meters = _attempt_meters(track)
    models = Counter(meter.name for meter in meters if meter.covers == "gpu")
    if len(models) == 1 and track.attempt.missing_nodes:
        seen = sum(meter.torch_devices for meter in meters) or 1
        models = Counter({name: round(n * track.gpu_count / seen) for name, n in models.items()})
    parts = [f"{count} x {name}" for name, count in models.most_common()]
    host = next((meter.name for meter in meters if meter.covers == "cpu"), "no GPU")
    nodes = "1 node" if track.machine_count == 1 else f"{track.machine_count} nodes"
    return f"{' and '.join(parts) or host} on {nodes}"
