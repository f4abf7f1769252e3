"""The nodes that a job runs on: a site's, or a common server built around the GPU."""

from __future__ import annotations

from dataclasses import dataclass

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.gpus import GPUS, Gpu, find_gpu
from greentrain.core.servers import Server, usual_server


@dataclass(frozen=True, kw_only=True)
class Machine(Server):
    gpu: Gpu


def gpu_named(name: str) -> Gpu:
    gpu = find_gpu(name)
    if gpu is None:
        raise SettingError(
            f"{name[:100]!r} is not a known GPU.{did_you_mean(name, GPUS)} "
            f"Choose from {', '.join(GPUS)}"
        )
    return gpu


def common_machine(gpu: Gpu) -> Machine:
    return Machine(gpu=gpu, **vars(usual_server(gpu.name)))
