"""Intel GPUs through the hwmon files of the i915 and xe drivers."""

from __future__ import annotations

from pathlib import Path

from greentrain.core.energy import LeverKind
from greentrain.hardware.hwmon import MICRO, FileCap, HwmonGpu, hidden_by_cgroup
from greentrain.hardware.sensor import MAX_GPU_WATTS, Found, Knob, Telemetry, Unsupported, attempt
from greentrain.hardware.sources.intel.level_zero import tiles_of
from greentrain.hardware.sysfs import driver_devices, read_text


class IntelHwmonCard(HwmonGpu):
    def read_telemetry(self) -> Telemetry:
        return Telemetry(
            self.optional("power1_max", 1, MAX_GPU_WATTS, MICRO),
            temperature_celsius=self.optional("temp1_input temp2_input", 1, 150, 1e-3),
        )

    def knob(self, kind: LeverKind) -> Knob | None:
        return FileCap(self.folder / "power1_max") if kind == "power_cap" else None


def _name(folder: Path) -> str:
    return attempt(lambda: read_text(folder / "name")) or ""


def discover() -> Found:
    found = Found()
    for pci, device in driver_devices("i915", "xe").items():
        folders = {_name(folder): folder for folder in device.glob("hwmon/hwmon*")}
        own = folders.get("i915") or folders.get("xe")  # an integrated GPU has neither
        if own and not hidden_by_cgroup(device):
            tiles = sum(name.startswith("i915_gt") for name in folders)
            tiles = tiles or len(list(device.glob("tile[0-9]")))
            card = IntelHwmonCard(pci, "Intel GPU", "gpu", "intel-hwmon", pci, "xpu")
            card.folder, card.devices = own, tiles_of(len(found.sensors), None, pci, tiles)
            found.sensors.append(card)
    if not found.sensors:
        raise Unsupported("no Intel GPU in sysfs")
    return found
