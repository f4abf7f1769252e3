"""A server's own power meter, which Linux's `acpi_power_meter` lets any user read."""

from __future__ import annotations

import math
import time
from pathlib import Path

from greentrain.hardware.sensor import Found, Sensor, SensorError, Unsupported, checked, explain
from greentrain.hardware.sysfs import optional_integer, optional_text, read_integer, sys_path
from greentrain.hardware.threads import run_all

# Firmware reports a failure as zero or as 4.29 MW.
LEAST_WATTS, MOST_WATTS = 10.0, 30_000.0
# A reading may be a slow call to the management controller.
READ_SECONDS, REST_RATIO = 1.0, 3.0  # the least pause, in seconds and in times the last call
DISCOVERY_SECONDS = 2.5


class PowerMeter(Sensor):
    """It gives a moving average, so one reading a second is enough to integrate."""

    def __init__(self, folder: Path) -> None:
        super().__init__("power-meter", "Power meter", "node", "acpi", max_watts=MOST_WATTS)
        self._path = folder / "power1_average"
        milliseconds = optional_integer(folder / "power1_average_interval")
        self.average_seconds = min(3600.0, (milliseconds or 0) / 1000)
        self._joules = 0.0
        self._read()
        self._time = time.monotonic()

    def read_joules(self) -> float:
        if time.monotonic() >= self._next_read:
            self._read()
        if math.isnan(self.reading_watts):
            raise SensorError("the last reading failed")
        before, self._time = self._time, time.monotonic()
        self._joules += self.reading_watts * (self._time - before)
        return self._joules

    def _read(self) -> None:
        began, watts = time.monotonic(), math.nan
        try:
            watts = checked(read_integer(self._path), LEAST_WATTS, MOST_WATTS, 1e-6)
        finally:
            self.reading_watts, now = watts, time.monotonic()
            self._next_read: float = now + max(READ_SECONDS, REST_RATIO * (now - began))


def discover() -> Found:
    """Gives up soon, since the host can be estimated instead."""
    (found,) = run_all([_find], DISCOVERY_SECONDS)
    if isinstance(found, Unsupported):
        raise found
    if isinstance(found, Exception):
        raise Unsupported(f"its power meter does not work: {explain(found)}")
    return found


def _find() -> Found:
    # Older kernels keep the files with the ACPI device, and newer ones with the hwmon device.
    places = ("class/hwmon/*/", "class/hwmon/*/device/", "bus/acpi/devices/ACPI000D:*/")
    paths = (path for place in places for path in sys_path("").glob(f"{place}power1_average"))
    folders = {path.parent.resolve() for path in paths if _is_power_meter(path.parent)}
    if not folders:
        raise Unsupported("the firmware offers no power meter")
    if len(folders) > 1:  # as on Grace, where each is of one socket or rail
        raise Unsupported("the firmware has several power meters, and none is of the whole node")
    return Found([PowerMeter(folders.pop())])


def _is_power_meter(folder: Path) -> bool:
    name = optional_text(folder / "name") or optional_text(folder.parent / "name")
    return name == "power_meter" and not optional_integer(folder / "power1_is_battery")
