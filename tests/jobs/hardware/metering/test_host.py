"""The node beside its GPUs: the estimate, the server's own meter, and what the plan says of it."""

import os
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
from pytest import approx

from greentrain.core.energy import MeterState, add_meters
from greentrain.core.errors import SettingError
from greentrain.core.servers import usual_server
from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.metering.rest_of_node import Counts, HostTotal, MeteredHost, rest_of_node
from greentrain.hardware.sensor import Unsupported
from greentrain.hardware.sources import acpi
from greentrain.planning import plan
from greentrain.settings import Settings
from tests.jobs.hardware.remote import rank
from tests.standins import machines
from tests.standins.sysfs import write
from tests.tools import wait_until

H100, RTX = "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090"


def assert_host_draws(hardware, watts):
    def host(states):
        return add_meters(hardware.meters, [state.joules for state in states]).host_joules

    # Estimates of the CPU run ahead in small steps, which the rest then takes back.
    hardware.assert_follows(host, lambda: watts * time.monotonic(), 0.2, slack_joules=1.0)


def planned_host_watts(**given):
    planned = plan(tokens="10B", **given)
    return 1000 * (planned.it_kwh.mid - planned.gpu_kwh.mid) / planned.days.mid / 24


def set_chassis(sysfs, kind, product="Some Model"):
    write(sysfs.root / "class/dmi/id/chassis_type", kind)
    write(sysfs.root / "class/dmi/id/product_name", product)


@pytest.mark.parametrize(
    ("name", "gpus", "held", "given", "watts"),
    [
        (H100, 8, 8, {}, 2100),
        (H100, 8, 2, {}, 2100 / 4),
        (H100, 1, 1, {}, 2100 / 8),  # a cloud's slice of such a node
        (H100, 8, 4, {"host_watts": "3 kW"}, 1500),
        (H100, 8, 8, {"host_watts": 0}, 0),
        (H100, 8, 8, {"site": "polaris"}, 2100),  # whose nodes hold other GPUs
        ("NVIDIA A100-SXM4-40GB", 4, 4, {"site": "polaris"}, 400),
        ("NVIDIA A100-SXM4-40GB", 1, 1, {"site": "polaris"}, 100),
        ("NVIDIA A100-SXM4-40GB", 4, 4, {"site": "polaris", "host_watts": 650}, 650),
        (RTX, 1, 1, {}, 120),
    ],
)
def test_the_host_is_the_jobs_share_of_the_node(machine, start, name, gpus, held, given, watts):
    sysfs = machine(machines.plain, "nvidia", gpus, name)
    visible = ",".join(map(str, range(held)))
    assert_host_draws(start(sysfs, rank(CUDA_VISIBLE_DEVICES=visible), **given), watts)


def test_eight_h100s_get_a_range_that_holds_measured_nodes_and_the_plans_figure(machine, start):
    sysfs = machine(machines.plain, "nvidia", 8, H100)
    sysfs.add_rapl()
    hardware = start(sysfs)
    assert_host_draws(hardware, 2100)

    host = hardware.read()[8:]
    joules, error = (sum(getattr(s, key) for s in host) for key in ("joules", "uncertainty_joules"))
    assert 2100 * (1 - error / joules) <= 1200 and 2100 * (1 + error / joules) >= 2800
    assert host[-1].method == "estimated"
    assert planned_host_watts(parameters="1B", gpu="h100", gpus=8) == approx(2100)


@pytest.mark.parametrize(
    ("given", "watts"),
    [
        ({"gpu": "h100", "gpus": 12}, 2100 * 12 / 8),
        ({"gpu": "h100", "gpus": 2, "host_watts": 2000}, 500),
        ({"gpu": "rtx4090", "gpus": 2}, 240),
        ({"gpu": "rtx4090", "gpus": 1, "host_watts": 150}, 150),
        ({"gpu": "rtx4090", "gpus": 1, "gpus_per_node": 2, "host_watts": 150}, 75),
    ],
)
def test_a_plan_has_the_host_that_its_run_will_have(given, watts):
    assert planned_host_watts(parameters="100M", **given) == approx(watts)


@pytest.mark.parametrize(
    ("name", "chassis", "product", "watts"),
    [
        ("NVIDIA RTX A2000", 10, "ThinkPad", 35),
        ("NVIDIA A40", 7, "Precision Tower", 120),
        ("NVIDIA A40", 23, "PowerEdge", 250),
        ("NVIDIA A40", 3, "Virtual Machine", 140),
        (H100, 3, "To be filled by O.E.M.", 2100 / 8),  # no desktop takes such a module
    ],
)
def test_the_case_tells_a_laptop_from_a_server(machine, start, name, chassis, product, watts):
    sysfs = machine(machines.plain, "nvidia", 1, name)
    set_chassis(sysfs, chassis, product)
    assert_host_draws(start(sysfs), watts)


@pytest.mark.parametrize(
    ("name", "watts"),
    [
        ("NVIDIA GeForce RTX 4070 Laptop GPU", 35),
        ("NVIDIA RTX 6000 Ada Generation", 120),
        ("NVIDIA A100 80GB PCIe", 140),
        ("NVIDIA H100 NVL", 140),
        ("Tesla T4", 140),
        ("Aldebaran/MI200 [Instinct MI210]", 140),
        ("NVIDIA H800", 262.5),
        ("NVIDIA GB200", 300),
        ("AMD Instinct MI250X", 56.25),
        ("Intel(R) Data Center GPU Max 1550", 75),
    ],
)
def test_a_gpus_name_gives_its_usual_server(name, watts):
    assert usual_server(name).job_host_watts(1) == watts


def test_a_jetson_whose_gpu_no_driver_shows_is_no_server(start, tmp_path):
    model = tmp_path / "no-sys/firmware/devicetree/base/model"
    write(model, "NVIDIA Jetson AGX Orin Developer Kit\0")
    hardware = start(None, rank(DeviceRef("cuda", "GPU-0a1b")))
    assert hardware.meters[-1].note.endswith(
        "35 W for the job's share of the host, from a usual laptop"
    )


def test_gpus_that_are_named_later_bring_their_share(machine, start):
    sysfs = machine(machines.plain, "nvidia", 8, H100)
    hardware = start(sysfs, rank(will_tell=True))
    assert_host_draws(hardware, 2100 / 8)
    hardware.ask("add_devices", [DeviceRef("cuda", uuid[4:]) for uuid in sysfs.node.uuids[:4]])
    assert_host_draws(hardware, 2100 / 2)


def test_a_container_whose_rank_names_its_gpu_later_gets_only_its_share(machine, start):
    sysfs = machine(machines.plain, "nvidia", 1, H100)
    sysfs.bind("nvidia")
    for bus in range(0xA0, 0xA7):  # the GPUs of other containers
        (sysfs.root / f"bus/pci/drivers/nvidia/0000:{bus:02x}:00.0").mkdir()
    sysfs.add_rapl()
    hardware = start(sysfs, rank(will_tell=True))
    assert_host_draws(hardware, 2100 / 8)
    hardware.ask("add_devices", [DeviceRef("cuda", sysfs.node.uuids[0][4:])])
    assert {meter.share for meter in hardware.meters if meter.covers != "gpu"} == {1 / 8}


def test_ranks_that_turn_out_to_share_a_gpu_get_one_gpus_host(machine, start):
    sysfs = machine(machines.plain, "nvidia", 8, H100)
    hardware = start(sysfs, rank(will_tell=True), rank(will_tell=True))
    hardware.ask("add_devices", [DeviceRef("cuda", sysfs.node.uuids[0][4:])])
    assert_host_draws(hardware, 2100 / 8)


def test_an_mi250_has_two_dies_like_an_mi250x(machine, start):
    sysfs = machine(machines.frontier, cray=False)
    sysfs.node.configure(None, name="AMD Instinct MI250")
    assert_host_draws(start(sysfs, rank(ROCR_VISIBLE_DEVICES="0,1")), 450 / 4)


def freeze_rapl(sysfs):
    write(sysfs.root / "class/powercap/intel-rapl:0/name", "package-0")
    write(sysfs.root / "class/powercap/intel-rapl:0/energy_uj", 123_456_789)


def test_a_frozen_rapl_counter_leaves_its_energy_to_the_estimate(machine, start):
    sysfs = machine(machines.plain, "nvidia", 1, H100)
    freeze_rapl(sysfs)
    assert_host_draws(start(sysfs), 2100 / 8)

    sysfs = machine(machines.plain, gpus=0)
    freeze_rapl(sysfs)
    hardware = start(sysfs)

    def cpus():
        pairs = zip(hardware.meters, hardware.read(), strict=False)
        return [state for meter, state in pairs if meter.covers == "cpu" and state.joules]

    assert [state.method for state in wait_until(cpus, "an estimate")] == ["estimated"]
    assert hardware.notices() == {}


def test_a_host_that_outgrows_its_estimate_keeps_an_overhead():
    parts = [MeterState("counter", 300.0, watts=300.0)]
    assert rest_of_node(HostTotal(120, 120, 0.35), parts, 0.0).joules == approx(105)


@pytest.mark.parametrize("value", ["-1", "5 kWh", "lots", "200 kW"])
def test_a_bad_host_watts_is_refused(value):
    with pytest.raises(SettingError, match="host_watts"):
        Settings.parse({"host_watts": value})


def add_power_meter(root, watts, layout="device/", number=3):
    folder = root / f"class/hwmon/hwmon{number}"
    write(folder / f"{layout}name", "power_meter")
    write(folder / f"{layout}power1_average", round(watts * 1e6))
    write(folder / f"{layout}power1_average_interval", 100)
    write(folder / f"{layout}power1_is_battery", 0)


@pytest.mark.parametrize("layout", ["device/", ""])
def test_the_servers_meter_is_found_in_old_and_new_kernels(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("GREENTRAIN_SYSFS_ROOT", str(tmp_path))
    write(tmp_path / "class/hwmon/hwmon0/name", "amdgpu")
    write(tmp_path / "class/hwmon/hwmon0/power1_average", 300_000_000)
    add_power_meter(tmp_path, 900, layout)
    assert [sensor.covers for sensor in acpi.discover().sensors] == ["node"]

    for nonsense in (0, 4_294_967.295):
        add_power_meter(tmp_path, nonsense, layout)
        with pytest.raises(Unsupported, match="cannot be right"):
            acpi.discover()
    add_power_meter(tmp_path, 200, layout, number=4)
    with pytest.raises(Unsupported, match="several"):
        acpi.discover()


def test_a_meter_that_hangs_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENTRAIN_SYSFS_ROOT", str(tmp_path))
    monkeypatch.setattr(acpi, "DISCOVERY_SECONDS", 0.05)
    write(tmp_path / "class/hwmon/hwmon0/name", "power_meter")
    os.mkfifo(pipe := tmp_path / "class/hwmon/hwmon0/power1_average")
    with pytest.raises(Unsupported, match="no answer"):
        acpi.discover()
    pipe.write_text("0")  # lets its thread go


def test_a_slow_meter_gets_a_rest_in_which_it_answers_at_once(tmp_path, monkeypatch):
    now = [0.0]

    def slowly(path):
        now[0] += 2
        return 900_000_000

    monkeypatch.setattr(acpi, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(acpi, "read_integer", slowly)
    meter = acpi.PowerMeter(tmp_path)
    now[0] += 6
    assert meter.read_joules() == approx(900 * 8)  # which comes too late for the sampler
    now[0] += 5
    assert meter.read_joules() == approx(900 * 13)


def test_a_meter_that_is_not_used_is_not_named_as_the_source(machine, start):
    sysfs = machine(machines.plain, "nvidia", 2, H100)
    add_power_meter(sysfs.root, 1400)
    hardware = start(sysfs)
    assert (hardware.read()[-1].method, hardware.meters[-1].source) == ("estimated", "estimate")


def test_the_servers_meter_takes_the_place_of_the_estimate(machine, start):
    sysfs = machine(machines.plain, "nvidia", 2, H100)
    add_power_meter(sysfs.root, sum(sysfs.node.true_watts()) + 800)
    hardware = start(sysfs, rank(CUDA_VISIBLE_DEVICES="1"))

    def is_measured():
        rest = hardware.read()[-1]
        return rest.method == "integrated" and rest.watts == approx(800 / 2, rel=0.05)

    wait_until(is_measured, "the meter to be believed")
    assert [meter.source for meter in hardware.meters] == ["nvml", "acpi"]


def test_a_meter_below_the_gpus_is_given_up(machine, start):
    sysfs = machine(machines.plain, "nvidia", 2, H100)
    add_power_meter(sysfs.root, 400)
    hardware = start(sysfs, constants={"metering.rest_of_node.WINDOW_SECONDS": (0.3, 0.3)})
    wait_until(lambda: hardware.read() and "power-meter" in hardware.notices(), "a notice")
    assert "not believed" in hardware.notices()["power-meter"]
    assert (hardware.meters[-1].source, hardware.read()[-1].method) == ("estimate", "estimated")
    assert_host_draws(hardware, 2100 / 4)


def follow(node_watts, gpu_watts, seconds, average_seconds=1):
    """The host's joules after each second, where the estimate is 2,000 W."""
    host, node, gpus, totals = MeteredHost(average_seconds), 0.0, 0.0, []
    for now in range(1, seconds + 1):
        node, gpus = node + node_watts(now), gpus + gpu_watts(now)
        totals.append(host.advance(now, Counts(node, gpus, 0.0, node_watts(now)), 2000))
    return host, totals


@pytest.mark.parametrize("lag", [1, 10, 300])
def test_a_lagging_meter_gives_the_true_host_and_no_jumps(lag):
    def gpus(now):
        return 600 if now < 40 or now % 900 < 60 else 5000

    def node(now):
        return 1500 + sum(map(gpus, range(now - lag + 1, now + 1))) / lag

    host, totals = follow(node, gpus, 7200, lag)
    assert totals[-1] == approx(1500 * 7200, rel=0.06 if lag == 300 else 0.01)
    assert not host.distrust and host.measured_seconds > 0.9 * 7200
    assert all(0 < after - before < 3000 for before, after in pairwise(totals))


@pytest.mark.parametrize("watts", [900, 5000, 5200, 25_000])
def test_a_meter_that_cannot_be_right_leaves_the_estimate(watts):
    host, totals = follow(lambda _: watts, lambda _: 5000, 60)
    assert host.distrust and host.measured_seconds == 0
    assert totals[-1] == approx(2000 * 60)


def test_a_meter_that_sticks_does_not_hide_what_a_cap_saves():
    def gpus(now):
        return 5000 if now < 300 else 4000

    host, totals = follow(lambda now: 7000 + (now < 100) * (now % 3), gpus, 900)
    assert "stays at 7,000 W" in host.distrust and host.measured_seconds < 400
    assert totals[-1] == approx(2000 * 900, rel=0.03)  # one window straddles the change


def test_a_meter_that_fails_leaves_what_it_had_measured():
    host, node, guessed = MeteredHost(1), 0.0, 0.0
    for now in range(1, 1001):
        node, guessed = node + 5800, guessed + 5800 * (now > 200)
        joules = host.advance(now, Counts(node, 5000 * now, guessed, 5800), 2000)
    assert joules == approx(800 * 1000, rel=0.01)
    assert 200 <= host.measured_seconds < 270
