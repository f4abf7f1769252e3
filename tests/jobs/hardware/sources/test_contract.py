"""What every back end must do, whatever it reads."""

import time

import pytest

from greentrain.hardware import discovery
from greentrain.hardware.interface import NoticeQueue
from greentrain.hardware.metering.sampler import MeterSampler
from greentrain.hardware.sensor import Sensor
from tests.jobs.hardware.remote import BUDGET
from tests.standins import amdsmi_releases, machines
from tests.standins.sysfs import CPU_WATTS, MEMORY_WATTS, REST_WATTS
from tests.tools import need_program, wait_until


def file_caps(sysfs, name):
    return [int(path.read_text()) / 1e6 for path in sorted(sysfs.root.rglob(name))]


# Each source's vendor, what it needs in /sys, and the file that holds its cap.
GPU_SOURCES = {
    "nvml": ("nvidia", None, None),
    "amdsmi": ("amd", None, None),
    "level-zero": ("intel", None, None),
    "amd-sysfs": ("amd", lambda sysfs: sysfs.add_amdgpu((0, 1)), "power1_cap"),
    "intel-hwmon": ("intel", lambda sysfs: sysfs.add_i915(), "power1_max"),
}
HOST_SOURCES = {
    "cray": (lambda sysfs: sysfs.add_cray(()), CPU_WATTS + MEMORY_WATTS + REST_WATTS),
    "rapl": (lambda sysfs: sysfs.add_rapl(), CPU_WATTS + MEMORY_WATTS),
}


def test_every_back_end_is_under_contract():
    in_test_node = {"acpi"}
    assert {*GPU_SOURCES, *HOST_SOURCES, *in_test_node} == set(discovery.SOURCES)


def keeps_gpu_contract(sysfs, start, source, cap_file=None, **options):
    node = sysfs.node
    caps = (lambda: file_caps(sysfs, cap_file)) if cap_file else node.caps
    before = node.true_joules()
    hardware = start(sysfs, sensors=source, **BUDGET, **options)
    first = hardware.read()
    assert first[0].joules <= node.true_joules()[0] - before[0]  # it starts at zero
    assert [(gpu.source, gpu.pci) for gpu in hardware.gpus] == [(source, a) for a in node.addresses]
    hardware.assert_follows(lambda states: states[1].joules, lambda: node.true_joules()[1], 0.3)

    state = wait_until(lambda: (s := hardware.read()[0]).temperature_celsius and s, "telemetry")
    assert state.method == ("integrated" if source == "amd-sysfs" else "counter")
    assert (state.cap_watts, state.found_cap_watts, state.temperature_celsius) == (350, 350, 61)
    assert state.clock_hertz == (None if source == "intel-hwmon" else 1.41e9)
    assert 0.05 * state.joules <= state.uncertainty_joules <= state.joules
    wait_until(lambda: hardware.read()[0].watts == pytest.approx(330, rel=0.1), "the right power")

    lever, lowest = hardware.lever, 175 if source == "level-zero" else 100  # Intel's does not say
    assert (lever.kind, lever.found, lever.lowest_level) == ("power_cap", 350, lowest / 350)
    assert hardware.settle(0.6) == 0.6
    assert caps() == [210, 210]
    assert hardware.settle(0.01) == lever.lowest_level
    assert caps() == [lowest, lowest]
    assert hardware.settle(1.5) == 1
    assert caps() == [350, 350]
    hardware.settle(0.8)
    hardware.close()
    assert caps() == [350, 350]
    assert hardware.read()[0].cap_watts == 350


@pytest.mark.parametrize("source", GPU_SOURCES)
def test_gpu_source(machine, start, tmp_path, source):
    vendor, prepare, cap_file = GPU_SOURCES[source]
    sysfs = machine(machines.plain, vendor, 2)
    if prepare:
        prepare(sysfs)
    keeps_gpu_contract(sysfs, start, source, cap_file)
    assert not list(tmp_path.rglob("*.lease*"))


@pytest.mark.parametrize("source", HOST_SOURCES)
def test_host_source(machine, start, source):
    prepare, watts = HOST_SOURCES[source]
    sysfs = machine(machines.plain, gpus=0)
    prepare(sysfs)
    hardware = start(sysfs, sensors=source)
    sources = [meter.source for meter in hardware.meters if meter.id != "rest"]
    assert set(sources) == {source}
    share = hardware.meters[0].share

    def own(states):
        return states[: len(sources)]

    def shows_its_power():
        shown = sum(state.watts or 0 for state in own(hardware.read()))
        return shown == pytest.approx(share * watts, rel=0.02)

    # Unlike the kernel's files, the stand-in's are stale between updates. The first rate is then
    # far too high, and a reader that is held up is charged at it.
    wait_until(shows_its_power, "the right power")
    hardware.assert_follows(
        lambda states: sum(state.joules for state in own(states)),
        lambda: share * watts * time.monotonic(),
        slack_joules=1,
    )
    wait_until(lambda: {s.method for s in own(hardware.read())} == {"counter"}, "counters")


@pytest.mark.parametrize("mirrored", [True, False])
def test_rapl_dies_are_added_unless_they_show_one_counter(machine, start, mirrored):
    sysfs = machine(machines.plain, gpus=1)
    sysfs.add_rapl_dies(mirrored)
    hardware = start(sysfs)
    dies = [index for index, meter in enumerate(hardware.meters) if meter.source == "rapl"]
    assert len(dies) == (1 if mirrored else 2)

    def cpu_watts():
        states = hardware.read()
        return sum(states[index].watts or 0 for index in dies)

    wait_until(lambda: cpu_watts() == pytest.approx(CPU_WATTS, 0.02), "the package's power")


def test_a_host_counter_is_unmeasured_until_it_has_moved():
    sensor = Sensor("package-0", "CPU", "cpu", "rapl")
    sensor.read_joules = lambda: 5.0
    sampler = MeterSampler(sensor, NoticeQueue())

    def state():
        sampler.counter.wake()
        wait_until(lambda: sampler.counter.wait(time.monotonic() + 1), "a reading")
        return sampler.state(time.monotonic(), 1.0)

    assert [(s.method, s.joules) for s in (state(), state())] == [("unmeasured", None)] * 2
    sensor.read_joules = lambda: 6.0
    assert state().method == "counter"
    sampler.close()


@pytest.mark.parametrize("name", ["NVIDIA GH200 120GB", "NVIDIA GB200"])
def test_a_superchips_counter_is_not_taken_for_its_gpus(machine, start, name):
    sysfs = machine(machines.plain, "nvidia", 1, name)
    sysfs.node.configure(0, module_watts=120)
    hardware = start(sysfs)
    covers = [meter.covers for meter in hardware.meters]
    hardware.assert_follows(lambda states: states[0].joules, lambda: 330 * time.monotonic(), 0.2)
    assert (hardware.read()[0].method, "module" in covers) == ("integrated", "GH" in name)
    if "module" in covers:
        module = covers.index("module")
        hardware.assert_follows(lambda s: s[module].joules, lambda: 450 * time.monotonic(), 0.2)
        assert hardware.read()[module].method == "counter"


def release_folder(release):
    if not amdsmi_releases.is_installed(release):
        need_program(f"amdsmi {release} (python -m tests.standins.amdsmi_releases)")
    return amdsmi_releases.folder_of(release)


@pytest.mark.parametrize("release", amdsmi_releases.RELEASES)
def test_each_amdsmi_release(machine, start, release):
    folder = release_folder(release)
    sysfs = machine(machines.plain, "amd", 2, amdsmi=folder)
    keeps_gpu_contract(sysfs, start, "amdsmi", path=[folder])

    sysfs.node.configure(None, has_counter=False, name="AMD Instinct MI300X")
    sysfs.node.set_processes(0, [1])
    hardware = start(sysfs, path=[folder])
    assert [gpu.pci for gpu in hardware.gpus] == sysfs.node.addresses[1:]
    state = hardware.read()[0]
    assert (state.method, state.watts, state.utilization_ratio) == ("integrated", 305, 0.97)


@pytest.mark.parametrize(("wrapper", "library"), [("6.3.3", "6.4.3"), ("7.0.2", "6.2.4")])
def test_a_wrapper_that_does_not_match_gives_way_to_sysfs(machine, start, wrapper, library):
    sysfs = machine(machines.plain, "amd", 2, amdsmi=release_folder(library))
    sysfs.add_amdgpu((0, 1))
    hardware = start(sysfs, path=[release_folder(wrapper)])
    assert [gpu.source for gpu in hardware.gpus] == ["amd-sysfs"] * 2
    assert hardware.read()[0].watts == 330
    assert "ROCM_PATH" in hardware.notices()["source-amdsmi"]


def test_rocms_own_wrapper_wins_over_an_installed_one(machine, start, tmp_path):
    sysfs = machine(machines.plain, "amd", 1, amdsmi=release_folder("6.2.4"))
    rocm = tmp_path / "rocm"
    (rocm / "share").mkdir(parents=True)
    (rocm / "lib").symlink_to(f"{sysfs.node.env['ROCM_PATH']}/lib")
    (rocm / "share/amd_smi").symlink_to(release_folder("6.2.4"))
    env = {"ROCM_PATH": str(rocm), "ROCM_HOME": str(rocm)}
    assert start(sysfs, env=env, path=[release_folder("7.0.2")]).gpus[0].source == "amdsmi"


PLUG_IN = """
import time
from greentrain.hardware.sensor import Found, Sensor

class Outlet(Sensor):
    def read_joules(self):
        return 500 * time.monotonic()

def discover():
    return Found([Outlet("outlet", "Rack outlet", "node", "pdu")])
"""


def test_a_plug_in_is_found_by_its_entry_point(machine, start, tmp_path):
    (tmp_path / "pdu.py").write_text(PLUG_IN)
    (info := tmp_path / "pdu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: pdu\nVersion: 1\n")
    points = "[greentrain.sensors]\npdu = pdu:discover\nbroken = pdu:missing\n"
    (info / "entry_points.txt").write_text(points)
    sysfs = machine(machines.plain, gpus=1)
    hardware = start(sysfs, path=[tmp_path], sensors="auto, pdu, broken")
    gpu, outlet = hardware.meters
    assert (outlet.name, outlet.contains) == ("Rack outlet", (gpu.id,))
    hardware.assert_follows(lambda states: states[1].joules, lambda: 500 * time.monotonic(), 0.2)
    assert "missing" in hardware.notices()["source-broken"]
