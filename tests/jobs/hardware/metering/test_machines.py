"""Nodes in the shape of real machines, held whole and in part."""

import pytest

from greentrain.core.energy import add_meters
from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.metering.host import REST
from tests.jobs.hardware.remote import BUDGET, rank
from tests.standins import machines
from tests.standins.sysfs import (
    CPU_WATTS,
    CRAY_GPU_RATIO,
    MEMORY_WATTS,
    REST_WATTS,
)
from tests.tools import wait_until

RAPL_WATTS = CPU_WATTS + MEMORY_WATTS
CRAY_WATTS = RAPL_WATTS + REST_WATTS
FLAT, COMPOSITE = ({"ZE_FLAT_DEVICE_HIERARCHY": name} for name in ("FLAT", "COMPOSITE"))
MIG_UUID = "MIG-{}1b2c3d4-5e6f-4a7b-8c9d-000000000017"


def each(variable, values, **more):
    return [rank(**{variable: str(value)}, **more) for value in values]


def metered(meters, states):
    """Without the estimate for the rest of the node, which test_node.py checks."""
    joules = [None if m.id == REST.id else s.joules for m, s in zip(meters, states, strict=True)]
    return add_meters(meters, joules)


def assert_total(sysfs, hardware, shares, host_watts, slack_joules=0.0):
    meters = hardware.meters

    def truth():
        joules = sysfs.node.true_joules()
        return host_watts * sysfs.host_seconds() + sum(joules[i] * s for i, s in shares.items())

    def total(states):
        return metered(meters, states).it_joules

    hardware.assert_follows(total, truth, slack_joules=slack_joules)


def whole(count, share=1.0):
    return dict.fromkeys(range(count), share)


# The machine, its ranks, the part of each GPU charged, the host's watts charged, torch's devices.
CASES = {
    "frontier": (
        machines.frontier, each("ROCR_VISIBLE_DEVICES", range(8)),
        whole(8, CRAY_GPU_RATIO), CRAY_WATTS, 8,
    ),
    "frontier, one package": (
        machines.frontier, each("HIP_VISIBLE_DEVICES", (2, 3), ROCR_VISIBLE_DEVICES="4,5,2,3"),
        {2: 1}, CRAY_WATTS / 4, 2,
    ),
    "frontier, a second die": (
        machines.frontier, each("ROCR_VISIBLE_DEVICES", [5]), {4: 0.5}, CRAY_WATTS / 8, 1,
    ),
    "polaris": (machines.polaris, each("CUDA_VISIBLE_DEVICES", "3210"), whole(4), RAPL_WATTS, 4),
    "polaris, one GPU by UUID": (
        machines.polaris, each("CUDA_VISIBLE_DEVICES", ["GPU-a3b4"] * 2), {2: 1}, RAPL_WATTS / 4, 1,
    ),
    "aurora": (
        machines.aurora, each("ZE_AFFINITY_MASK", range(12), **FLAT), whole(6), RAPL_WATTS, 12,
    ),
    "aurora, three tiles": (
        machines.aurora, each("ZE_AFFINITY_MASK", ["2,3", 8], **FLAT),
        {1: 1, 4: 0.5}, RAPL_WATTS / 4, 3,
    ),
    "aurora, composite": (
        machines.aurora, each("ZE_AFFINITY_MASK", [2, "5.1"], **COMPOSITE),
        {2: 1, 5: 0.5}, RAPL_WATTS / 4, 2,
    ),
    "abci v100": (machines.abci_v100, [rank()], whole(4), RAPL_WATTS, 4),
    "abci v100, one GPU": (
        machines.abci_v100, each("CUDA_VISIBLE_DEVICES", [1]), {1: 1}, RAPL_WATTS / 4, 1,
    ),
    "abci a100": (
        machines.abci_a100, each("CUDA_VISIBLE_DEVICES", ["0,1,2,3,4,5,6,7"] * 8),
        whole(8), RAPL_WATTS, 8,
    ),
    "abci a100, by the scheduler": (
        machines.abci_a100, each("SLURM_JOB_GPUS", ["5,6"]), {5: 1, 6: 1}, RAPL_WATTS / 4, 2,
    ),
    "mig, every instance": (
        machines.mig, each("CUDA_VISIBLE_DEVICES", map(MIG_UUID.format, "123")),
        {0: 1}, RAPL_WATTS, 3,
    ),
    "mig, one instance": (
        machines.mig, each("CUDA_VISIBLE_DEVICES", [MIG_UUID.format(2)]),
        {0: 2 / 7}, RAPL_WATTS * 2 / 7, 1,
    ),
    "workstation": (
        machines.workstation, each("CUDA_VISIBLE_DEVICES", ["0,1"]), whole(2), RAPL_WATTS, 2,
    ),
    "workstation, the free card": (machines.workstation, [rank()], {1: 1}, RAPL_WATTS / 2, 1),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_total_is_within_half_a_percent(machine, start, case):
    builder, ranks, shares, host_watts, devices = CASES[case]
    sysfs = machine(builder)
    hardware = start(sysfs, *ranks)
    assert sum(gpu.devices for gpu in hardware.gpus) == devices
    shared = [meter for meter in hardware.meters if meter.share < 1 and meter.id != REST.id]
    assert all("shared meter" in meter.note for meter in shared)
    assert_total(sysfs, hardware, shares, host_watts, 1.0 * (builder is machines.frontier))
    assert sysfs.node.writes == 0


def test_a_cgroups_partial_view(machine, start):
    sysfs = machine(machines.polaris)
    for index in (0, 2):
        sysfs.node.configure(index, hidden=True)
    hardware = start(sysfs, rank(CUDA_VISIBLE_DEVICES="1", SLURM_JOB_GPUS="1,3"))
    assert [gpu.id for gpu in hardware.gpus] == sysfs.node.uuids[3:]
    assert_total(sysfs, hardware, {3: 1}, RAPL_WATTS / 4)

    hardware.ask("add_devices", [DeviceRef("cuda", sysfs.node.uuids[0][4:])])
    state = hardware.read()[-1]
    assert (state.method, state.joules) == ("unmeasured", None)
    wait_until(lambda: hardware.read() and "--gpu-bind=none" in str(hardware.notices()), "advice")


def test_a_second_die_alone_is_said_to_be_unmeasured(machine, start):
    sysfs = machine(machines.frontier)
    for index in (0, 3, 4, 5, 6, 7):
        sysfs.node.configure(index, hidden=True)
    hardware = start(sysfs, rank(ROCR_VISIBLE_DEVICES="0,1"))
    assert [(gpu.pci, gpu.share) for gpu in hardware.gpus] == [
        ("0000:c6:00", 0.5),
        ("0000:c9:00", 0.5),
    ]
    assert hardware.meters[-1].share == 0.25
    wait_until(lambda: hardware.read() and "both dies" in str(hardware.notices()), "a warning")
    assert hardware.read()[0].joules is None


def test_frontier_without_rocm(machine, start):
    sysfs = machine(machines.frontier)
    hardware = start(sysfs, sensors="amd-sysfs cray")
    assert [gpu.devices for gpu in hardware.gpus] == [2] * 4
    assert_total(sysfs, hardware, whole(8, CRAY_GPU_RATIO), CRAY_WATTS, 1.0)


@pytest.mark.parametrize("repeats", [True, False])
def test_mi300_partitions_share_one_meter(machine, start, repeats):
    sysfs = machine(machines.mi300x, repeats)
    sysfs.add_rapl()
    hardware = start(sysfs, *each("ROCR_VISIBLE_DEVICES", range(5)))
    assert [(gpu.devices, gpu.share) for gpu in hardware.gpus] == [(4, 1), (1, 0.25)]
    assert_total(sysfs, hardware, {0: 1, 4: 0.25}, RAPL_WATTS * 5 / 8)


def test_mi300a_holds_its_cpu(machine, start):
    sysfs = machine(machines.plain, "amd", 2, "AMD Instinct MI300A")
    sysfs.add_rapl()
    assert [meter.covers for meter in start(sysfs).meters] == ["gpu", "gpu", "node"]


def test_grace_hoppers_module_holds_its_gpu(machine, start):
    sysfs = machine(machines.plain, "nvidia", 2, "NVIDIA GH200 120GB")
    sysfs.node.configure(None, module_watts=120)
    hardware = start(sysfs, rank(CUDA_VISIBLE_DEVICES="1"))
    gpu, module, _ = hardware.meters
    assert (module.covers, module.contains) == ("module", (gpu.id,))
    assert_total(sysfs, hardware, {1: 1}, 120)


def test_two_blackwells_do_not_each_count_their_one_module(machine, start):
    sysfs = machine(machines.plain, "nvidia", 2, "NVIDIA GB200")
    sysfs.node.configure(None, module_watts=120)
    assert [meter.covers for meter in start(sysfs).meters] == [
        "gpu",
        "gpu",
        "cpu",
        "memory",
        "node",
    ]


def test_intel_tiles_stand_in_for_a_card_without_a_domain(machine, start):
    sysfs = machine(machines.plain, "intel", 1)
    sysfs.node.configure(0, has_power=False)
    hardware = start(sysfs)
    assert "sum of its tiles" in hardware.gpus[0].note
    hardware.assert_follows(lambda s: s[0].joules, lambda: 0.9 * sysfs.node.true_joules()[0], 0.2)


@pytest.mark.parametrize("source", ["level-zero", "intel-hwmon"])
def test_an_xpu_tile_is_found_by_the_uuid_that_torch_gives(machine, start, source):
    sysfs = machine(machines.plain, "intel", 3)
    sysfs.add_i915()
    sysfs.node.configure(None, has_counter=source == "level-zero")  # else Sysman needs root
    second, third = sysfs.node.uuids[1:]
    hardware = start(sysfs, rank(DeviceRef("xpu", second[:-1] + "2"), DeviceRef("xpu", third)))
    assert [(gpu.source, gpu.pci, gpu.share) for gpu in hardware.gpus] == [
        (source, "0000:27:00", 0.5),
        (source, "0000:37:00", 1),
    ]


def test_rapl_wraps_and_what_it_lacks_is_estimated(machine, start):
    sysfs = machine(machines.plain, gpus=1)
    sysfs.add_rapl(packages=1, dram=False, range_joules=10 * CPU_WATTS, wraps_after_seconds=2.0)
    hardware = start(sysfs)
    assert [meter.source for meter in hardware.meters] == ["nvml", "rapl", "estimate", "estimate"]
    hardware.assert_follows(
        lambda states: states[1].joules,
        lambda: CPU_WATTS * sysfs.host_seconds(),
        during=lambda: wait_until(lambda: sysfs.host_seconds() > 2.1, "the wrap"),
    )


def test_rapl_that_cannot_be_read_is_estimated_without_a_warning(machine, start):
    sysfs = machine(machines.plain, gpus=0)
    zone = sysfs.root / "class/powercap/intel-rapl:0"
    (zone / "energy_uj").mkdir(parents=True)  # unlike a mode, this stops root too
    (zone / "name").write_text("package-0\n")
    hardware = start(sysfs)
    assert [state.method for state in hardware.read()] == ["estimated"] * 3
    assert hardware.notices() == {}


def test_a_device_named_later_brings_its_energy_since_the_start(machine, start):
    sysfs = machine(machines.polaris)
    node = sysfs.node
    before = node.true_joules()[2]
    hardware = start(sysfs, rank(will_tell=True), **BUDGET)
    opened = node.true_joules()[2]
    assert (hardware.gpus, hardware.lever, node.writes) == ([], None, 0)
    hosts = hardware.meters
    wait_until(lambda: node.true_joules()[2] > opened + 100, "energy to be used")
    hardware.ask("add_devices", [DeviceRef("cuda", node.uuids[2][4:])] * 2)
    assert hardware.meters[:-1] == hosts
    least, joules = node.true_joules()[2] - opened, hardware.read()[-1].joules
    assert 0.995 * least <= joules <= node.true_joules()[2] - before

    wait_until(lambda: hardware.lever, "a lever")
    hardware.settle(0.6)
    hardware.ask("add_devices", [DeviceRef("cuda", pci="0000:17:00")])
    hardware.settle(0.6)
    assert node.caps() == [210, 350, 210, 350]
    assert hardware.meters[0].share == 0.5
