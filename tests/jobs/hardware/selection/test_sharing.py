"""Who else is on a GPU, on a host and in a container."""

import os
import subprocess
from functools import partial

import pytest

from greentrain.hardware.interface import DeviceRef, RankView
from tests.jobs.hardware.remote import BUDGET, rank
from tests.standins import machines
from tests.standins.state import GRAPHICS, MPS_CLIENT, UNLISTED
from tests.tools import need_program, wait_until

QUICK = {"capping.actuator.WATCH_SECONDS": 0.05, "capping.actuator.UNDECIDED_SECONDS": 0.05}
CONTAINER = QUICK | {"selection.gpu_users.in_pid_namespace": partial(bool, True)}
HOST_PIDS = [2**22 - number for number in range(1, 5)]  # no process here has these
OWN, STRANGER = os.getpid(), 1


def shared(hardware):
    return [text for key, text in hardware.notices().items() if key.startswith("shared-")]


def named(node, index):
    return [DeviceRef("cuda", node.uuids[index])]


@pytest.fixture
def one(machine):
    return machine(machines.plain, gpus=1)


@pytest.mark.parametrize("is_own", [True, False])
def test_a_context_without_a_tensor_is_judged_once_the_rank_has_one(one, start, is_own):
    one.node.set_processes(0, HOST_PIDS[:1])
    ranks = rank(will_tell=True, CUDA_VISIBLE_DEVICES="0")
    hardware = start(one, ranks, constants=CONTAINER, **BUDGET)
    assert (hardware.lever, one.node.writes, shared(hardware)) == (None, 0, [])

    one.node.set_processes(0, HOST_PIDS[: 1 if is_own else 2])
    hardware.ask("add_devices", named(one.node, 0))
    said = wait_until(lambda: hardware.notices().get("lever"), "a decision")
    assert ("can be set" in said, bool(hardware.lever), not shared(hardware)) == (is_own,) * 3


def test_a_context_without_a_tensor_meets_require_and_is_counted(one, start):
    one.node.set_processes(0, HOST_PIDS[:1])
    options = {"constants": CONTAINER, "power_caps": "require", **BUDGET}
    assert start(one, rank(will_tell=True), **options).gpus == []
    assert start(one, rank(), **options).lever.found == 350


def test_a_stranger_among_as_many_host_pids_as_ranks_is_seen(machine, start):
    sysfs = machine(machines.plain, gpus=2)
    pids = enumerate((OWN, os.getppid()))
    ranks = [RankView(pid, {}, tuple(named(sysfs.node, index)), True) for index, pid in pids]
    sysfs.node.set_processes(0, HOST_PIDS[:2])  # both ranks have opened the first
    sysfs.node.set_processes(1, HOST_PIDS[1:2])
    hardware = start(sysfs, *ranks, constants=CONTAINER, **BUDGET)
    assert hardware.lever

    sysfs.node.set_processes(1, HOST_PIDS[1:3])
    wait_until(lambda: "lever-lost" in hardware.notices(), "the lever to go")


def test_other_containers_gpus_are_not_guessed_to_be_the_jobs(machine, start):
    sysfs = machine(machines.plain, gpus=3)
    for index in (0, 1):
        sysfs.node.set_processes(index, [HOST_PIDS[index]])
    assert [gpu.id for gpu in start(sysfs, constants=CONTAINER).gpus] == sysfs.node.uuids[2:]


def test_a_gpu_is_capped_once_the_other_job_has_left(one, start):
    one.node.set_processes(0, [OWN, STRANGER])
    hardware = start(one, rank(will_tell=True), constants=QUICK, **BUDGET)
    hardware.ask("add_devices", named(one.node, 0))
    assert "process 1" in shared(hardware)[0]
    wait_until(lambda: "another job" in hardware.notices().get("lever", ""), "a refusal")
    assert one.node.writes == 0

    one.node.set_processes(0, [OWN])
    wait_until(lambda: hardware.lever, "a lever")


@pytest.mark.parametrize("name", ["nvidia-cuda-mps-server", "gnome-remote-desktop-daemon"])
def test_a_daemon_is_known_by_its_name(one, start, tmp_path, name):
    (tmp_path / name).symlink_to(need_program("sh"))
    # It leaves its parent, or it would be one of the job's own processes.
    script = f'exec 3<&0; ./{name} -c "echo \\$\\$; read line" <&3 &'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], **pipes) as shell:
        one.node.set_processes(0, [int(shell.stdout.readline())])
        shell.wait()
        hardware = start(one, **BUDGET)
        assert (len(hardware.gpus), bool(hardware.lever), shared(hardware)) == (1, True, [])


# Beside the job's own process: another's kind, its MiB, and whether that is another job.
NEIGHBOURS = {
    "the MPS server": (0, 30, False),
    "a desktop": (GRAPHICS, 510, False),
    "a simulator that draws": (GRAPHICS, 9000, True),
    "a client of MPS": (MPS_CLIENT, 18, True),
    "a hidden job": (UNLISTED, 9000, True),
    "a hidden desktop": (UNLISTED, 300, False),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_neighbour_in_a_container(one, start, name):
    kind, mib, is_job = NEIGHBOURS[name]
    one.node.set_processes(0, [OWN, HOST_PIDS[0]], [MPS_CLIENT, kind], [4000, mib])
    hardware = start(one, constants=CONTAINER, **BUDGET)
    assert (hardware.lever is None, one.node.writes == 0, bool(shared(hardware))) == (is_job,) * 3


def test_an_empty_list_in_a_container_counts_only_if_the_memory_is_free(one, start):
    assert start(one, constants=CONTAINER, **BUDGET).lever
    one.node.set_processes(0, HOST_PIDS[:1], [UNLISTED])
    for _ in ("memory in use", "no figure for memory"):
        writes, hardware = one.node.writes, start(one, constants=CONTAINER, **BUDGET)
        assert (len(hardware.gpus), one.node.writes, shared(hardware)) == (1, writes, [])
        assert "--pid=host" in hardware.notices()["lever"]
        one.node.set_processes(0, [])
        one.node.inject("nvmlDeviceGetMemoryInfo_v2", "fail", code=3)
