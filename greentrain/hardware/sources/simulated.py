"""The agent's side of a simulated GPU, which `simulated_gpu.py` drives."""

from __future__ import annotations

import math
from pathlib import Path

from greentrain.core.energy import LeverKind
from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.sensor import Device, Knob, KnobState, Sensor, SensorError, Telemetry
from greentrain.hardware.simulated_gpu import MODELS, SharedState, shared_clock

TOP_CLOCK_HERTZ = 1.41e9


class SimulatedCap(Knob):
    outlives_process = False

    def __init__(self, state: SharedState, lowest_watts: float) -> None:
        self._state, self._lowest_watts = state, lowest_watts

    def read(self) -> KnobState:
        watts = self._state.cap_watts()
        if watts is None:
            raise SensorError("its cap is being written")
        return KnobState(watts, watts, self._lowest_watts)

    def write(self, value: float) -> None:
        self._state.set_cap(value)


class SimulatedSensor(Sensor):
    def __init__(self, ref: DeviceRef, key: str) -> None:
        uuid, path, model = ref.uuid or "SIM", Path(ref.path or ""), MODELS[key]
        super().__init__(uuid, f"Simulated {model.name}", "gpu", "simulated", kind="simulated")
        self.devices = (Device(0, (uuid,)),)
        self.method = "simulated"
        self.uncertainty_ratio, self.tick_seconds, self.max_watts = 0.0, 0.0, math.inf
        with path.open("r+b") as file:
            self._state = SharedState(file.fileno())
        if path.name.startswith("greentrain-simulated-"):
            path.unlink(missing_ok=True)
        self._state.set_cap(model.gpu.limit_watts)  # an agent that was killed may have left one
        self._gpu, self._sweep = model.gpu, model.sweep
        self._joules = 0.0
        self._seen = (shared_clock(), self.read_joules())

    def read_joules(self) -> float:
        if span := self._state.span():
            # A lower cap takes back a little of what was foreseen.
            joules = span.joules_at(shared_clock(), self._gpu.idle_watts)
            self._joules = max(self._joules, joules)
        return self._joules

    def read_telemetry(self) -> Telemetry:
        gpu = self._gpu
        cap_watts = self._state.cap_watts() or gpu.limit_watts
        slowdown, busy_watts = self._sweep.slowdown(cap_watts), self._sweep.at(cap_watts).watts
        (then, joules_then), self._seen = self._seen, (shared_clock(), self._joules)
        watts = (self._seen[1] - joules_then) / max(self._seen[0] - then, 1e-3)
        busy = min(1.0, max(0.0, (watts - gpu.idle_watts) / (busy_watts - gpu.idle_watts)))
        return Telemetry(
            cap_watts,
            TOP_CLOCK_HERTZ / slowdown,
            temperature_celsius=30 + 45 * min(1.0, watts / gpu.limit_watts),
            utilization_ratio=busy,
            throttle_reasons=("power_cap",) if slowdown > 1 else (),
        )

    def knob(self, kind: LeverKind) -> Knob | None:
        return None if kind == "clock" else SimulatedCap(self._state, self._gpu.lowest_cap_watts)
