from types import SimpleNamespace

import pytest

from greentrain.agent.ipc.protocol import Observed, RankState
from greentrain.agent.measuring.activity import ActivityLog
from greentrain.agent.measuring.timeline import Timeline
from greentrain.core.energy import Energy, PhaseTotal
from greentrain.hardware.interface import DeviceRef, NoticeQueue, RankView
from greentrain.hardware.job_processes import JobProcesses
from greentrain.hardware.selection.job_gpus import JobGpus
from greentrain.hardware.sensor import Device, Sensor
from greentrain.ledger.records import Activity

HARDWARE = SimpleNamespace(idle_gpus=lambda: ({"a": 60.0, "b": 60.0}, {"a": 61.0, "b": 62.0}))


def activity(log, waits, stages=(None, None)):
    states = (
        RankState(stage=stage, observed=Observed({"": seconds, "eval": 100.0}))
        for seconds, stage in zip(waits, stages, strict=True)
    )
    ranks = [
        SimpleNamespace(state=state, hello=SimpleNamespace(rank=rank))
        for rank, state in enumerate(states)
    ]
    return log.now(ranks, Timeline(0, 0, Energy(), {}), HARDWARE)


@pytest.mark.parametrize(
    ("replicas", "stages", "seconds"), [(1, (None, None), 9), (2, (None, None), 2), (2, (0, 1), 2)]
)
def test_all_wait_for_the_slowest_loader_that_is_not_in_a_bubble(replicas, stages, seconds):
    assert activity(ActivityLog(None, False, replicas), (2, 9), stages).data_seconds == seconds


@pytest.mark.parametrize(("has_same_ranks", "seconds"), [(True, 9), (False, 14)])
def test_the_next_agent_goes_on_from_the_last(has_same_ranks, seconds):
    earlier = Activity(start_up=PhaseTotal(1, 30), data_seconds=5, unused_gpus={"b": 62.0})
    found = activity(ActivityLog(earlier, has_same_ranks, 1), (2, 9))
    assert (found.data_seconds, found.start_up) == (seconds, earlier.start_up)
    assert found.unused_gpus == {"b": 62.0}


@pytest.mark.parametrize(
    ("environ", "unclaimed"),
    [
        ({}, ""),  # free GPUs of a shared node
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, ""),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c,GPU-d"}, "bcd"),
        ({"CUDA_VISIBLE_DEVICES": "0,2"}, "c"),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "0,1"}, "b"),
    ],
)
def test_only_gpus_that_were_set_aside_for_the_job_can_be_unused(environ, unclaimed):
    gpus = [Sensor(f"GPU-{name}", "A100", "gpu", "nvml", kind="cuda") for name in "abcd"]
    for index, gpu in enumerate(gpus):
        gpu.devices = (Device(index, (gpu.id,)),)
    ranks = [RankView(1, environ, (DeviceRef("cuda", "GPU-a"),), will_tell=True)]
    selection = JobGpus(gpus, ranks, JobProcesses([1]), NoticeQueue())
    selection.choose(None)
    assert "".join(gpu.id[-1] for gpu in selection.unclaimed()) == unclaimed
