import os
import subprocess
import sys

import pytest

from greentrain.core.errors import SettingError
from greentrain.hardware import simulated, simulated_gpu
from greentrain.hardware.sources import simulated as agent_side
from greentrain.settings import Settings
from tests.jobs.hardware.remote import BUDGET, rank


class Clock:
    now = 100.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (simulated_gpu, agent_side):
        monkeypatch.setattr(module, "shared_clock", lambda: clock.now)
    monkeypatch.setattr(simulated_gpu, "time", clock)
    return clock


def step_cost(clock, name, host_seconds=0.001, cap=None, precision="fp32"):
    settings = Settings.parse({"sensors": name})
    gpu = simulated.attach(settings, 0)
    sensor = agent_side.SimulatedSensor(gpu.ref, simulated.requested(settings).model)
    if cap:
        sensor.knob("power_cap").write(cap)
    marks = []
    for _ in range(20):
        clock.sleep(host_seconds)
        gpu.end_step(precision)
        marks.append((clock.now, sensor.read_joules()))
    gpu.close()
    return marks[-1][0] - marks[-2][0], marks[-1][1] - marks[-2][1]


def test_an_uncontrolled_step_costs_what_is_stated(clock):
    assert step_cost(clock, "simulated:a100@50ms") == pytest.approx((0.05, 16.55), rel=0.001)
    assert simulated.attach(Settings(), 0) is None


def test_the_host_runs_ahead_until_the_queue_is_full(clock):
    gpu, began = simulated.attach(Settings.parse({"sensors": "simulated:a100@1s+30"}), 0), clock.now
    first = gpu.record()
    for _ in range(30):
        gpu.end_step("fp32")
    last = gpu.record()
    assert clock.now == began and first.query() and not last.query()

    gpu.end_step("fp32")

    assert clock.now - began == pytest.approx(1)
    clock.sleep(29.001)
    assert last.query() and first.elapsed_time(last) == pytest.approx(30_000)
    gpu.close()


@pytest.mark.parametrize("key", simulated_gpu.MODELS)
def test_the_best_cap_saves_and_lies_above_the_lowest(clock, key):
    gpu = simulated_gpu.MODELS[key].gpu
    caps = range(int(gpu.lowest_cap_watts), int(gpu.limit_watts) + 1, 10)
    seconds, joules = zip(
        *(step_cost(clock, f"simulated:{key}@50ms", cap=c) for c in caps), strict=True
    )
    assert seconds[0] > 1.5 * seconds[-1]
    assert min(joules) < min(0.85 * joules[-1], joules[0])


def test_a_simulated_h100_has_the_real_ones_limits_and_the_planners_curve(clock):
    gpu = simulated.attach(Settings.parse({"sensors": "simulated:h100"}), 0)
    state = agent_side.SimulatedSensor(gpu.ref, "h100").knob("power_cap").read()
    gpu.close()
    assert (state.lowest, state.enforced) == (200, 700)
    seconds, joules = step_cost(clock, "simulated:h100@1s", cap=560)
    assert (seconds, joules / seconds) == pytest.approx((1.06, 0.94 * 560))


def test_precision_speeds_up_and_a_slow_host_costs_only_idle_power(clock):
    seconds, joules = step_cost(clock, "simulated:a100@50ms")
    assert step_cost(clock, "simulated:a100@50ms", precision="bf16") == pytest.approx(
        (seconds / 4.1, joules / 4.1)
    )
    assert step_cost(clock, "simulated:a100@50ms", 0.06) == pytest.approx((0.06, joules + 0.62))


def test_without_a_duration_the_work_is_the_loops_own(clock):
    assert step_cost(clock, "simulated", 0.03)[0] == pytest.approx(0.03)
    assert step_cost(clock, "simulated", 0.03, cap=200)[0] == pytest.approx(0.03 * 1.44, rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        "simulated:a1000",
        "simulated:a100@",
        "simulated:a100@0ms",
        "simulated:a100@9",
        "simulated:a100+0",
        "simulated:a100@9s+many",
        "simulated nvml",
    ],
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(SettingError, match="sensors: "):
        simulated.attach(Settings.parse({"sensors": name}), 0)


def test_the_agent_meters_and_caps_each_ranks_gpu_and_needs_no_lease(start, tmp_path):
    given = {"sensors": "simulated:v100@1ms", **BUDGET}
    gpus = [simulated.attach(Settings.parse(given), number) for number in (1, 10)]
    hardware = start(None, *(rank(gpu.ref, CUDA_VISIBLE_DEVICES="") for gpu in gpus), **given)
    assert [gpu.id for gpu in hardware.gpus] == ["SIM-v100-1", "SIM-v100-10"]
    hardware.settle(0.6)
    states = hardware.read()
    assert [state.method for state in states] == ["simulated"] * 2 + ["estimated"] * 3
    assert not list(tmp_path.rglob("*.lease"))
    for gpu in gpus:
        sensor = agent_side.SimulatedSensor(gpu.ref, "v100")
        assert sensor.read_telemetry().cap_watts == 250  # a new agent starts from the default
        gpu.close()


RANK = """
import os, signal, sys
from greentrain.hardware.simulated import attach
from greentrain.settings import Settings
attach(Settings(), 0)
assert "greentrain.core.sweeps" not in sys.modules
attach(Settings.parse({"sensors": "simulated"}), 0).end_step(None)
print(sorted({"numpy", "psutil", "torch"} & set(sys.modules)), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the agent removes the file")
def test_a_rank_stays_light_and_leaves_no_file_when_killed(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    assert (
        subprocess.run([sys.executable, "-c", RANK], env=env, capture_output=True).stdout == b"[]\n"
    )
    assert not list(tmp_path.glob("greentrain*"))
