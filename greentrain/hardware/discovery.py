"""Asks each source what it sees, side by side and within a time limit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

from msgspec import Struct

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.hardware.interface import NoticeQueue
from greentrain.hardware.sensor import Device, Found, NotPermitted, Sensor, Unsupported, explain
from greentrain.hardware.threads import run_all

ENTRY_POINT_GROUP = "greentrain.sensors"
# NVML without persistence mode takes about a second a GPU, and AMD SMI may wait 5 s for a lock.
DISCOVERY_SECONDS = 20.0
# Each source's name and its module in sources/. A GPU that two of them see is read by the first.
SOURCES = {
    "nvml": "nvml",
    "amdsmi": "amd.smi",
    "amd-sysfs": "amd.sysfs",
    "level-zero": "intel.level_zero",
    "intel-hwmon": "intel.hwmon",
    "cray": "cray",
    "acpi": "acpi",
    "rapl": "rapl",
}
ESTIMATE = "estimate"


class SourceResult(Struct, frozen=True):
    """One source's answer."""

    source: str
    found: Found
    error: Exception | None = None

    @property
    def absent(self) -> bool:
        """This machine lacks the source. RAPL is usually for root only, which counts as lacking."""
        return isinstance(self.error, Unsupported) or (
            self.source == "rapl" and isinstance(self.error, NotPermitted)
        )


def _built_in(module: str) -> Found:
    found: Found = import_module(f"greentrain.hardware.sources.{module}").discover()
    return found


def _plug_in(name: str) -> Callable[[], Found]:
    from importlib.metadata import entry_points  # slow, so only when a plug-in is named

    points = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in points:
        known = ["auto", *SOURCES, ESTIMATE, "simulated:a100", *points]
        raise SettingError(
            f"sensors: {name!r} is not one of {', '.join(known)}.{did_you_mean(name, known)}"
        )

    def discover() -> Found:
        found = points[name].load()()
        if not isinstance(found, Found) or not all(isinstance(s, Sensor) for s in found.sensors):
            raise TypeError("a sensor plug-in must return Found, with a list of Sensor")
        return found

    return discover


def survey(names: Sequence[str]) -> list[SourceResult]:
    """Raises SettingError for an unknown name, and nothing else. Plug-ins come first."""
    folded = {name.lower() for name in names}
    others = [name for name in names if name.lower() not in {"auto", ESTIMATE, *SOURCES}]
    calls = {name: _plug_in(name) for name in others}
    for name, module in SOURCES.items():
        if folded & {name, "auto"}:
            calls[name] = partial(_built_in, module)
    results = run_all(list(calls.values()), DISCOVERY_SECONDS)
    return [
        SourceResult(name, Found(), result)
        if isinstance(result, Exception)
        else SourceResult(name, result)
        for name, result in zip(calls, results, strict=True)
    ]


def distinct_gpus(surveys: Sequence[SourceResult]) -> list[Sensor]:
    """Every GPU package once. A vendor's second source is used only if its first sees none."""
    gpus: dict[str, Sensor] = {}
    for item in surveys:
        kinds = {gpu.kind for gpu in gpus.values()}
        for sensor in item.found.sensors:
            if sensor.covers == "gpu" and sensor.kind not in kinds:
                sensor.devices = sensor.devices or (Device(len(gpus), (sensor.id,), sensor.pci),)
                gpus.setdefault(sensor.id, sensor)
    return list(gpus.values())


def tell_failures(
    surveys: Sequence[SourceResult], names: Sequence[str], notices: NoticeQueue
) -> None:
    """An absent source counts as a failure only if it was named."""
    for item in surveys:
        if item.error and (not item.absent or item.source in names):
            notices.add(f"source-{item.source}", f"{item.source}: {explain(item.error)}.")
        for number, problem in enumerate(item.found.problems):
            notices.add(f"source-{item.source}-{number}", f"{item.source}: {problem}.")
