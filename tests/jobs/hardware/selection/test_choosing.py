"""Which GPUs are the job's."""

import os

import pytest

from greentrain.core.errors import SettingError
from greentrain.hardware.interface import DeviceRef, RankView
from greentrain.hardware.selection import visibility
from greentrain.hardware.sensor import Device, Sensor
from greentrain.hardware.sources.amd import smi
from tests.jobs.hardware.remote import BUDGET, rank
from tests.standins import machines
from tests.standins.sysfs import write
from tests.tools import wait_until


def four(kind):
    return [
        Sensor(f"GPU-ab{i}c-d", "", "gpu", "", kind=kind, devices=(Device(i, (f"GPU-ab{i}c-d",)),))
        for i in range(4)
    ]


@pytest.mark.parametrize(
    ("kind", "environ", "indices"),
    [
        ("cuda", {}, None),
        ("cuda", {"CUDA_VISIBLE_DEVICES": ""}, []),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "3, 1"}, [3, 1]),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "0,2,-1,1"}, [0, 2]),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "1,9,2"}, [1]),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "1,2,1"}, []),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, []),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-AB2,GPU-ab0c-d"}, [2, 0]),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-ab"}, []),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "2,3"}, [0]),
        ("cuda", {"SLURM_JOB_GPUS": "0,2,3", "SLURM_STEP_GPUS": "2"}, [2]),
        ("cuda", {"SLURM_JOB_GPUS": "4,5,6,7"}, [0, 1, 2, 3]),
        ("cuda", {"ROCR_VISIBLE_DEVICES": "1"}, None),
        ("hip", {"ROCR_VISIBLE_DEVICES": "3,GPU-ab1c", "HIP_VISIBLE_DEVICES": "1"}, [1]),
        ("hip", {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0"}, [2]),
        ("hip", {"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, [2]),
        ("hip", {"ROCR_VISIBLE_DEVICES": "2,3", "GPU_DEVICE_ORDINAL": "2,3"}, [2, 3]),
        ("xpu", {"ZE_AFFINITY_MASK": "1,7,x,3.0"}, [1, 3]),
        ("xpu", {"ZE_AFFINITY_MASK": ""}, None),
    ],
)
def test_variables_are_read_as_the_runtime_reads_them(kind, environ, indices):
    devices = visibility.visible_devices(environ, four(kind))
    assert (devices and [device.index for device in devices]) == indices


def test_a_hip_device_without_an_address_is_found_by_its_serial_number():
    gpus = four("hip")
    assert visibility.by_ref(DeviceRef("hip", b"ab2cd".hex()), gpus) == list(gpus[2].devices)


def chosen(hardware, sysfs):
    return sorted(sysfs.node.addresses.index(gpu.pci) for gpu in hardware.gpus)


def test_devices_wins_over_everything(machine, start):
    sysfs = machine(machines.plain)
    names = [0, "00000000:37:00.0", sysfs.node.uuids[3].upper(), "17:00.0"]
    hardware = start(sysfs, rank(CUDA_VISIBLE_DEVICES="1"), devices=names)
    hardware.ask("add_devices", [DeviceRef("cuda", sysfs.node.uuids[1])])
    assert chosen(hardware, sysfs) == [0, 2, 3]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"devices": "7"}, "'7' does not name one GPU.* 3: NVIDIA A100"),
        ({"devices": "GPU-a"}, "does not name one GPU"),
        ({"sensors": "nvlm"}, "Did you mean 'nvml'"),
    ],
)
def test_an_unknown_name_is_refused(machine, start, given, message):
    with pytest.raises(SettingError, match=message):
        start(machine(machines.plain), **given)


def test_with_nothing_said_the_driver_is_asked(machine, start):
    sysfs = machine(machines.plain)
    sysfs.node.set_processes(0, [1])
    free = start(sysfs)
    assert chosen(free, sysfs) == [1, 2, 3]
    assert "3 of 4" in free.notices()["devices-guessed"]
    sysfs.node.set_processes(2, [os.getpid()])
    assert chosen(start(sysfs), sysfs) == [2]
    assert chosen(start(sysfs, rank(CUDA_VISIBLE_DEVICES="")), sysfs) == []


def test_unlike_cards_are_matched_by_what_the_rank_says_not_by_number(machine, start):
    sysfs = machine(machines.workstation)
    fastest = DeviceRef("cuda", sysfs.node.uuids[1][4:])
    hardware = start(sysfs, rank(fastest, will_tell=True, CUDA_VISIBLE_DEVICES="0"))
    assert chosen(hardware, sysfs) == [1]


@pytest.mark.parametrize("told_by", ["library", "kernel"])
def test_hips_order_need_not_be_that_of_the_addresses(machine, start, told_by):
    sysfs = machine(machines.plain, "amd", 3)
    for index, place in enumerate((2, 0, 1)):
        sysfs.node.configure(index, runtime_index=place)
        location = int(sysfs.node.addresses[index][5:7], 16) << 8
        properties = sysfs.root / f"class/kfd/kfd/topology/nodes/{place + 9}/properties"
        write(properties, f"simd_count 440\nlocation_id {location}\ndomain 0")
    if told_by == "kernel":
        sysfs.node.inject("amdsmi_get_gpu_enumeration_info", "fail", code=2)
    assert chosen(start(sysfs, rank(ROCR_VISIBLE_DEVICES="0")), sysfs) == [1]


@pytest.mark.parametrize("source", ["amdsmi", "amd-sysfs"])
def test_amd_gpus_that_a_container_lacks_are_not_numbered(machine, start, tmp_path, source):
    sysfs = machine(machines.plain, "amd", 3)
    sysfs.add_amdgpu((0, 1, 2))
    for index in range(3):
        (sysfs.device("amdgpu", index) / f"drm/renderD{128 + index}").mkdir(parents=True)
    write(tmp_path / "dri/renderD130", "")
    constants = {"hwmon.RENDER_NODES": tmp_path / "dri"}
    hardware = start(sysfs, rank(ROCR_VISIBLE_DEVICES="0"), constants=constants, sensors=source)
    assert chosen(hardware, sysfs) == [2]


def test_sysfs_numbers_an_mi300s_partitions_as_the_runtime_does(machine, start):
    sysfs = machine(machines.plain, "amd", 2)
    sysfs.add_amdgpu((0, 1), "AMD Instinct MI300X", 0x74A1)
    for place in range(8):
        location = int(sysfs.node.addresses[place // 4][5:7], 16) << 8 | place % 4
        properties = sysfs.root / f"class/kfd/kfd/topology/nodes/{place + 9}/properties"
        write(properties, f"simd_count 304\nlocation_id {location}\ndomain 0")
    hardware = start(sysfs, rank(ROCR_VISIBLE_DEVICES="1"), sensors="amd-sysfs")
    assert (chosen(hardware, sysfs), hardware.gpus[0].share) == ([0], 0.25)


def test_a_process_that_has_only_opened_an_amd_gpu_is_not_using_it(monkeypatch):
    vram = {1: 48_000, 2: 65_588_000, 3: 0, 4: "N/A"}  # the last two are not known
    entries = [{"pid": pid, "memory_usage": {"vram_mem": size}} for pid, size in vram.items()]
    monkeypatch.setattr(smi, "call", lambda *_: entries)
    gpu = smi.AmdGpu("0000:c1:00", "", "gpu", "amdsmi")
    gpu.handles = [None]
    assert gpu.read_pids() == [2, 3, 4]


def test_the_agent_is_no_stranger_on_an_amd_gpu(machine, start):
    sysfs = machine(machines.plain, "amd", 1)
    hardware = start(sysfs, RankView(2**22, will_tell=True), **BUDGET)  # not the agent's parent
    sysfs.node.set_processes(0, [hardware.process.pid])
    hardware.ask("add_devices", [DeviceRef("hip", pci=sysfs.node.addresses[0])])
    assert "can be set" in wait_until(lambda: hardware.notices().get("lever"), "the probe")


@pytest.mark.parametrize(
    ("vendor", "call", "code"), [("nvidia", "nvmlInitWithFlags", 9), ("amd", "amdsmi_init", 34)]
)
def test_a_library_on_a_node_without_gpus_is_no_trouble(machine, start, vendor, call, code):
    sysfs = machine(machines.plain, vendor, 1)
    sysfs.node.inject(call, "fail", code=code)
    assert not [key for key in start(sysfs).notices() if key.startswith("source-")]
    if vendor == "nvidia":
        sysfs.bind("nvidia")
        assert "nvidia-smi" in start(sysfs).notices()["source-nvml"]
