"""`greentrain doctor --measure`: every check that this machine allows, in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec

from greentrain.doctor.findings import Check
from greentrain.doctor.harness import Harness
from greentrain.doctor.sensor_checks import check_device, check_meters
from greentrain.hardware import discovery, simulated
from greentrain.hardware.sensor import Sensor, explain
from greentrain.settings import Settings


def torch_accelerator() -> str | None:
    if find_spec("torch") is None:
        return None
    import torch

    return next((name for name in ("cuda", "xpu") if getattr(torch, name).is_available()), None)


def _loaded_checks(backend: str, gpus: Sequence[Sensor], seconds: float) -> Iterator[Check]:
    import torch

    from greentrain.doctor.workload import multiplying
    from greentrain.training.gpu.devices import devices_in_use

    module = getattr(torch, backend)
    for index in range(module.device_count()):
        device = torch.device(backend, index)
        before = devices_in_use()
        torch.ones(1, device=device)  # a rank names the devices on which it holds memory
        ref = next((ref for ref in devices_in_use() if ref not in before), None) or before[0]
        yield from check_device(str(device), ref, partial(multiplying, device), gpus, seconds)


def _sensor_checks(settings: Settings, seconds: float) -> Iterator[Check]:
    backend = torch_accelerator()
    surveys = [] if simulated.requested(settings) else discovery.survey(settings.sensors)
    gpus = discovery.distinct_gpus(surveys)
    if not gpus:
        yield Check("meters", None, "there is no real GPU meter to check")
    elif backend:
        try:
            yield from _loaded_checks(backend, gpus, seconds)
        except Exception as error:  # such as a GPU that is full, or in exclusive use
            yield Check("meter of each device", False, explain(error))
    else:
        yield Check("meter of each device", None, "torch sees no GPU here, so none can be loaded")
        yield from check_meters(gpus, seconds)


def all_checks(settings: Settings, seconds: float, *, compiled: bool) -> Iterator[Check]:
    # Training first: a device that has been loaded keeps memory, and would count as the job's.
    backend = "cpu" if simulated.requested(settings) and find_spec("torch") else torch_accelerator()
    if backend:
        from greentrain.doctor.training_checks import TrainingChecks

        yield from TrainingChecks(Harness(settings, seconds), backend).run_all(compiled=compiled)
    else:
        text = "needs torch and a GPU that it sees, or --sensors simulated:a100@20ms"
        yield Check("training", None, text)
    yield from _sensor_checks(settings, seconds)
