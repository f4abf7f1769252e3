"""A GPU through the kernel's hwmon files, for when its vendor's library cannot be used."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from greentrain.hardware.sensor import (
    MAX_GPU_WATTS,
    Knob,
    KnobState,
    Sensor,
    Unsupported,
    attempt,
    checked,
    within,
)
from greentrain.hardware.sysfs import read_integer, write_integer

MICRO = 1e-6
RENDER_NODES = Path("/dev/dri")


def lowest_cap_watts(stated: float | None, cap_watts: float) -> float:
    """Several drivers give a minimum of zero, far below where a GPU can run."""
    return within(stated, 1, cap_watts) or min(cap_watts, max(100.0, cap_watts / 4))


class FileCap(Knob):
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> KnobState:
        microwatts = read_integer(self._path)
        if microwatts == 0:
            raise Unsupported("it has no power cap")
        watts = checked(microwatts, 1, MAX_GPU_WATTS, MICRO)
        stated = attempt(lambda: read_integer(Path(f"{self._path}_min")) * MICRO)
        return KnobState(watts, watts, lowest_cap_watts(stated, watts))

    def write(self, value: float) -> None:
        write_integer(self._path, round(value / MICRO))


class HwmonGpu(Sensor):
    folder: Path

    def read_joules(self) -> float:
        return self.first_of("energy1_input", "energy2_input") * MICRO

    def first_of(self, *names: str) -> int:
        name = next((name for name in names if (self.folder / name).exists()), names[0])
        return read_integer(self.folder / name)

    def optional(self, names: str, low: float, high: float, scale: float = 1.0) -> float | None:
        return within(attempt(lambda: self.first_of(*names.split())), low, high, scale)


def hidden_by_cgroup(device: Path) -> bool:
    """sysfs shows every GPU, but the runtime numbers only those that it may open."""
    for node in device.glob("drm/renderD*"):
        try:
            os.close(os.open(RENDER_NODES / node.name, os.O_RDONLY))
        except OSError as error:
            # A cgroup refuses the others' nodes, and a container is given only its own.
            left_out = error.errno == errno.ENOENT and RENDER_NODES.is_dir()
            return left_out or error.errno == errno.EPERM
    return False
