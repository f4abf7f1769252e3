"""HPE Cray's node counters, which any user may read."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from greentrain.core.energy import Covers
from greentrain.hardware.sensor import Found, Sensor, SensorError, Unsupported, attempt, explain
from greentrain.hardware.sysfs import read_integer, sys_path

MAX_NODE_WATTS = 20_000.0
WHOLE_NODE, WITHOUT_GPUS = "node", "host"


class CrayCounter(Sensor):
    """One counter, less some others. Each file holds `<integer> <unit> <time> us`."""

    def __init__(self, id: str, name: str, covers: Covers, plus: str, minus: Sequence[str]) -> None:
        super().__init__(id, name, covers, "cray", max_watts=MAX_NODE_WATTS)
        self._folder: Path = sys_path("cray/pm_counters")
        self._plus, self.minus = plus, minus

    def read_joules(self) -> float:
        return self._read("energy")

    def read_watts(self) -> float:
        return self._read("power")

    def _read(self, quantity: str) -> float:
        if not self.minus:
            return read_integer(self._folder / f"{self._plus}{quantity}")
        for _ in range(3):
            before = self._freshness()
            whole, *parts = (
                read_integer(self._folder / f"{prefix}{quantity}")
                for prefix in (self._plus, *self.minus)
            )
            if self._freshness() == before:
                # Counters have origins of their own, so a difference of two could be negative.
                return whole - sum(parts) + (1e13 if quantity == "energy" else 0)
        raise SensorError("Cray's counters changed during each attempt to read them together")

    def _freshness(self) -> int | None:
        return attempt(lambda: read_integer(self._folder / "freshness"))


def discover() -> Found:
    folder = sys_path("cray/pm_counters")
    if not folder.is_dir():
        raise Unsupported("not an HPE Cray node")
    accelerators = sorted(path.name.removesuffix("energy") for path in folder.glob("accel*_energy"))
    found = Found([CrayCounter(WHOLE_NODE, "Whole node", "node", "", ())])
    try:
        found.sensors[0].read_joules()
    except SensorError as error:
        raise SensorError(f"Cray's counters cannot be read: {explain(error)}") from None
    if accelerators:
        found.sensors.append(
            CrayCounter(WITHOUT_GPUS, "Node without GPUs", "node", "", accelerators)
        )
    parts: tuple[tuple[Covers, str], ...] = (("cpu", "CPU"), ("memory", "Memory"))
    for covers, name in parts:
        if (folder / f"{covers}_energy").exists():
            found.sensors.append(CrayCounter(covers, name, covers, f"{covers}_", ()))
    return found
