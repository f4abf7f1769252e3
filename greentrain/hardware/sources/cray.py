"""HPE Cray's node counters, which any user may read."""

from __future__ import annotations

from collections.abc import Sequence

from greentrain.core.energy import Covers
from greentrain.hardware.sensor import Found, Sensor, SensorError, Unsupported, explain
from greentrain.hardware.sysfs import optional_integer, read_integer, sys_path

MAX_NODE_WATTS = 20_000.0
WITHOUT_GPUS = "host"
_PARTS: dict[Covers, str] = {"cpu": "CPU", "memory": "Memory"}


class CrayCounter(Sensor):
    """One counter, less some others. Each file holds `<integer> <unit> <time> us`."""

    def __init__(self, id: str, name: str, covers: Covers, plus: str, minus: Sequence[str]) -> None:
        super().__init__(id, name, covers, "cray", max_watts=MAX_NODE_WATTS)
        self._folder = sys_path("cray/pm_counters")
        self._plus, self._minus = plus, minus

    def read_joules(self) -> float:
        return self._read("energy")

    def read_watts(self) -> float:
        return self._read("power")

    def _read(self, quantity: str) -> float:
        if not self._minus:
            return read_integer(self._folder / f"{self._plus}{quantity}")
        for _ in range(3):
            before = optional_integer(self._folder / "freshness")
            whole, *parts = (
                read_integer(self._folder / f"{prefix}{quantity}")
                for prefix in (self._plus, *self._minus)
            )
            if optional_integer(self._folder / "freshness") == before:
                # Counters have origins of their own, so a difference of two could be negative.
                return whole - sum(parts) + (1e13 if quantity == "energy" else 0)
        raise SensorError("Cray's counters changed during each attempt to read them together")


def discover() -> Found:
    folder = sys_path("cray/pm_counters")
    if not folder.is_dir():
        raise Unsupported("not an HPE Cray node")
    accelerators = sorted(path.name.removesuffix("energy") for path in folder.glob("accel*_energy"))
    node = CrayCounter("node", "Whole node", "node", "", ())
    try:
        node.read_joules()
    except SensorError as error:
        raise SensorError(f"Cray's counters cannot be read: {explain(error)}") from None
    sensors: list[Sensor] = [node]
    if accelerators:
        sensors.append(CrayCounter(WITHOUT_GPUS, "Node without GPUs", "node", "", accelerators))
    for covers, name in _PARTS.items():
        if (folder / f"{covers}_energy").exists():
            sensors.append(CrayCounter(covers, name, covers, f"{covers}_", ()))
    return Found(sensors)
