"""The agent's side of a simulated GPU, which `greentrain.hardware.simulated` drives."""

from __future__ import annotations

import math
import os
from pathlib import Path

from greentrain.core.energy import LeverKind
from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.sensor import Device, Knob, KnobState, Sensor, SensorError, Telemetry
from greentrain.hardware.simulated import Model, SharedState, shared_clock

TOP_CLOCK_HERTZ = 1.41e9


class SimulatedCap(Knob):
    outlives_process = False

    def __init__(self, state: SharedState, model: Model) -> None:
        self._state, self._model = state, model

    def read(self) -> KnobState:
        watts = self._state.cap_watts()
        if watts is None:
            raise SensorError("its cap is being written")
        return KnobState(watts, watts, self._model.lowest_cap_watts)

    def write(self, value: float) -> None:
        self._state.set_cap(value)


class SimulatedSensor(Sensor):
    def __init__(self, ref: DeviceRef, model: Model) -> None:
        uuid, path = ref.uuid or "SIM", ref.path or ""
        super().__init__(uuid, f"Simulated {model.name}", "gpu", "simulated", kind="simulated")
        self.devices = (Device(0, (uuid,)),)
        self.method = "simulated"
        self.uncertainty_ratio, self.tick_seconds, self.max_watts = 0.0, 0.0, math.inf
        file = os.open(path, os.O_RDWR)
        try:
            self._state = SharedState(file)
        finally:
            os.close(file)
        if Path(path).name.startswith("greentrain-simulated-"):
            Path(path).unlink(missing_ok=True)
        self._state.set_cap(model.default_cap_watts)  # an agent that was killed may have left one
        self._model = model
        self._joules = 0.0
        self._seen = (shared_clock(), self.read_joules())

    def read_joules(self) -> float:
        if stretch := self._state.stretch():
            # A lower cap takes back a little of what was foreseen.
            joules = stretch.joules_at(shared_clock(), self._model.idle_watts)
            self._joules = max(self._joules, joules)
        return self._joules

    def read_telemetry(self) -> Telemetry:
        model = self._model
        cap_watts = self._state.cap_watts() or model.default_cap_watts
        slowdown, busy_watts = model.step(1.0, cap_watts, None)
        (then, joules_then), self._seen = self._seen, (shared_clock(), self._joules)
        watts = (self._seen[1] - joules_then) / max(self._seen[0] - then, 1e-3)
        busy = min(1.0, max(0.0, (watts - model.idle_watts) / (busy_watts - model.idle_watts)))
        return Telemetry(
            cap_watts,
            TOP_CLOCK_HERTZ / slowdown,
            temperature_celsius=30 + 45 * min(1.0, watts / model.default_cap_watts),
            utilization_ratio=busy,
            throttle_reasons=("power_cap",) if slowdown > 1 else (),
        )

    def knob(self, kind: LeverKind) -> Knob | None:
        return SimulatedCap(self._state, self._model) if kind == "power_cap" else None
