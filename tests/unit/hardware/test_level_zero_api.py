"""Our declarations of Sysman's structs against those of Intel's own binding."""

import ctypes
from importlib import import_module
from unittest import mock

import pytest

from greentrain.hardware.sources.intel import level_zero_api as ours
from tests.tools import need_package

STRUCTS = {
    "ze_device_properties_t": ours.CoreProperties,
    "zes_device_properties_t": ours.DeviceProperties,
    "zes_device_ext_properties_t": ours.DeviceExtProperties,
    "zes_pci_properties_t": ours.PciProperties,
    "zes_power_limit_ext_desc_t": ours.PowerLimit,
    "zes_power_energy_counter_t": ours.EnergyCounter,
    "zes_freq_state_t": ours.FrequencyState,
    "zes_process_state_t": ours.ProcessState,
}


@pytest.mark.parametrize("name", STRUCTS)
def test_layout(name):
    need_package("pyzes")
    with mock.patch("ctypes.CDLL"):  # it opens the loader as it is imported
        pyzes = import_module("pyzes")
    mine, theirs = STRUCTS[name], getattr(pyzes, name)
    assert ctypes.sizeof(mine) == ctypes.sizeof(theirs)
    head = ours.Tagged._fields_ if issubclass(mine, ours.Tagged) else ()
    for field, _ in (*head, *mine._fields_):
        if field != "unused":
            a, b = getattr(mine, field), getattr(theirs, field)
            assert (field, a.offset, a.size) == (field, b.offset, b.size)
    if getattr(mine, "TYPE", 0):
        assert getattr(pyzes, f"ZES_STRUCTURE_TYPE_{name[4:-2].upper()}") == mine.TYPE
