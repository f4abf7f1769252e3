"""The figures of one node, its GPUs and its agent."""

from __future__ import annotations

import os
import re
import time
from collections import Counter

from greentrain.core.energy import Meter, MeterState, add_known, add_meters
from greentrain.core.processes import machine_id
from greentrain.ledger.records import Snapshot
from greentrain_exporters.metrics import catalog as m
from greentrain_exporters.metrics.catalog import Values

THROTTLE_REASONS = ("power", "thermal", "other")
MAX_FAULT_LABELS = 20
_CAP_ROUNDING_WATTS = 1.0


def gpus_of(snapshot: Snapshot) -> list[tuple[Meter, MeterState]]:
    """Without those that another node of the job counts."""
    pairs = zip(snapshot.meters, snapshot.states, strict=False)
    return [(m, state) for m, state in pairs if m.covers == "gpu" and snapshot.parts.get(m.id) != 0]


def throttle_reasons(state: MeterState) -> list[str]:
    """The vendors' many reasons, as the three that call for different remedies."""
    found = {
        next((kind for kind in ("thermal", "power") if kind in reason), "other")
        for reason in state.throttle_reasons
        if "idle" not in reason
    }
    return [reason for reason in THROTTLE_REASONS if reason in found]


def is_lowered(state: MeterState) -> bool:
    if state.cap_watts is None or state.found_cap_watts is None:
        return False
    return state.cap_watts < state.found_cap_watts - _CAP_ROUNDING_WATTS


def node_values(snapshot: Snapshot) -> Values:
    yield m.NODE_UPDATED, (), snapshot.time
    yield m.NODE_RUNNING, (), snapshot.status == "running"
    joules = [state.joules for state in snapshot.states]
    energy = snapshot.earlier_energy + add_meters(snapshot.meters, joules, snapshot.parts)
    yield m.NODE_GPU_JOULES, (), energy.gpu_joules
    yield m.NODE_HOST_JOULES, (), energy.host_joules
    power = add_meters(snapshot.meters, [s.watts for s in snapshot.states], snapshot.parts)
    yield m.NODE_GPU_WATTS, (), power.gpu_joules
    yield m.NODE_HOST_WATTS, (), power.host_joules
    yield m.NODE_STEP_SECONDS, (), snapshot.step_seconds
    yield m.NODE_IN_PHASE, (), snapshot.phase is not None
    if states := [state for _, state in gpus_of(snapshot)]:
        yield from _over_gpus(states)


def _over_gpus(states: list[MeterState]) -> Values:
    yield m.NODE_CAP_WATTS, (), add_known(state.cap_watts for state in states)
    yield m.NODE_FOUND_WATTS, (), add_known(state.found_cap_watts for state in states)
    yield m.NODE_LOWERED, (), sum(map(is_lowered, states))
    throttled = Counter(reason for state in states for reason in throttle_reasons(state))
    for reason in THROTTLE_REASONS:
        yield m.NODE_THROTTLED, (reason,), throttled[reason]
    for field, metric in m.NODE_SPREAD.items():
        if known := [value for state in states if (value := getattr(state, field)) is not None]:
            yield metric, ("min",), min(known)
            yield metric, ("mean",), sum(known) / len(known)
            yield metric, ("max",), max(known)


def gpu_values(snapshot: Snapshot) -> Values:
    for index, (meter, state) in enumerate(gpus_of(snapshot)):
        gpu = (str(index), meter.id)
        yield m.GPU_INFO, (*gpu, meter.name, meter.source, state.method, meter.pci or ""), 1
        yield m.GPU_JOULES, gpu, add_known((snapshot.earlier_joules.get(meter.id), state.joules))
        yield m.GPU_WATTS, gpu, state.watts
        yield m.GPU_CAP, gpu, state.cap_watts
        yield m.GPU_FOUND_CAP, gpu, state.found_cap_watts
        yield m.GPU_CLOCK, gpu, state.clock_hertz
        yield m.GPU_MEMORY_CLOCK, gpu, state.memory_clock_hertz
        yield m.GPU_TEMPERATURE, gpu, state.temperature_celsius
        yield m.GPU_UTILIZATION, gpu, state.utilization_ratio
        for reason in throttle_reasons(state):
            yield m.GPU_THROTTLED, (*gpu, reason), 1


def agent_values(snapshot: Snapshot) -> Values:
    for fault, count in _by_kind(snapshot.faults).items():
        yield m.FAULTS, (fault,), count
    yield m.RESTARTS, (), snapshot.agent_restarts
    yield m.FAILED_READS, (), sum(state.failed_reads for state in snapshot.states)
    filled = [state.filled_joules for state in snapshot.states]
    yield m.FILLED_JOULES, (), add_meters(snapshot.meters, filled, snapshot.parts).it_joules
    if (snapshot.pid, snapshot.machine) == (os.getpid(), machine_id()):
        import psutil

        yield m.AGENT_CPU, (), time.process_time()
        yield m.AGENT_MEMORY, (), psutil.Process().memory_info().rss


def _by_kind(faults: dict[str, int]) -> Counter[str]:
    """A key may name a device after its kind; the label keeps only the kind."""
    counts: Counter[str] = Counter()
    for key, count in faults.items():
        kind = re.split(r"[:/\d]", key, maxsplit=1)[0].strip(" -_.")[:60]
        has_room = kind in counts or len(counts) < MAX_FAULT_LABELS
        counts[kind if kind and has_room else "other"] += count
    return counts
