"""Intel GPUs through the hwmon files of the i915 and xe drivers."""

from __future__ import annotations

from greentrain.hardware.hwmon import HwmonGpu, hidden_by_cgroup
from greentrain.hardware.sensor import Found, Unsupported
from greentrain.hardware.sources.intel.level_zero import tiles_of
from greentrain.hardware.sysfs import driver_devices, optional_text


class IntelHwmonCard(HwmonGpu):
    cap_file, temperature_files = "power1_max", ("temp1_input", "temp2_input")


def discover() -> Found:
    found = Found()
    for pci, device in driver_devices("i915", "xe").items():
        folders = {optional_text(path / "name"): path for path in device.glob("hwmon/hwmon*")}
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
