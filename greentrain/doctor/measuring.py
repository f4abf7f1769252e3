"""`greentrain doctor --measure`: every check that this machine allows, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec

from greentrain.doctor.findings import Check
from greentrain.doctor.harness import Harness
from greentrain.doctor.queue_checks import QueueCheck, captured
from greentrain.doctor.sensor_checks import check_device, check_meters
from greentrain.hardware import discovery, simulated
from greentrain.hardware.sensor import Sensor, explain
from greentrain.settings import Settings

_SIMULATED = "a simulated GPU runs only under a monitor"


def torch_accelerator() -> str | None:
    if find_spec("torch") is None:
        return None
    from greentrain.doctor.workload import accelerator

    return accelerator()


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


def sensor_checks(settings: Settings, seconds: float) -> Iterator[Check]:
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


def _guarded(name: str, check: Callable[[str], Check]) -> Check:
    try:
        return check(name)
    except Exception as error:
        return Check(name, False, explain(error))


def _overhead(name: str, harness: Harness, backend: str) -> Check:
    if backend == "cpu":
        return Check(name, None, _SIMULATED)
    import torch

    from greentrain.doctor.overhead import check_overhead

    return check_overhead(name, harness, backend, min(2, getattr(torch, backend).device_count()))


def _never_waiting(name: str, harness: Harness, backend: str, graphed: bool) -> Check:
    if backend == "cpu" or (graphed and backend != "cuda"):
        return Check(name, None, _SIMULATED if backend == "cpu" else "this GPU has no CUDA graphs")
    import torch

    from greentrain.doctor.workload import SmallTransformer

    work, module = SmallTransformer(torch.device(backend)), getattr(torch, backend)
    step = captured(work.step, module) if graphed else work.step
    return QueueCheck(harness, module, step, work.token_count).run(name)


def _trainer(name: str, harness: Harness, backend: str, watts: Callable[[], float]) -> Check:
    if not (find_spec("transformers") and find_spec("accelerate")):
        return Check(name, None, "needs `pip install greentrain[transformers]`")
    import torch

    from greentrain.doctor.trainer_check import check_trainer

    return check_trainer(name, harness, torch.device(backend), 4 * harness.seconds * watts())


def training_checks(settings: Settings, seconds: float, *, compiled: bool) -> Iterator[Check]:
    backend = "cpu" if simulated.requested(settings) and find_spec("torch") else torch_accelerator()
    if backend is None:
        text = "needs torch and a GPU that it sees, or --sensors simulated:a100@20ms"
        yield Check("training", None, text)
        return
    import torch

    from greentrain.doctor.training_checks import TrainingChecks

    harness, device = Harness(settings, seconds), torch.device(backend)
    checks = TrainingChecks(harness, device)
    # First, since a GPU in exclusive mode takes no other process once this one has used it.
    yield _guarded("throughput with greentrain", lambda name: _overhead(name, harness, backend))
    yield _guarded("a step by precision, eager", lambda _: checks.precisions())
    if compiled:
        yield _guarded("a step by precision, compiled", lambda _: checks.precisions(compiled=True))
    yield _guarded("a budget kept by precision", lambda _: checks.budget_by_precision())
    yield _guarded("a budget kept by stopping", lambda _: checks.budget_by_stopping())
    for how, graphed in (("eager", False), ("under CUDA graphs", True)):
        never_waiting = partial(_never_waiting, harness=harness, backend=backend, graphed=graphed)
        yield _guarded(f"a loop that never waits, {how}", never_waiting)
    yield _guarded(
        "a Transformers run", lambda name: _trainer(name, harness, backend, checks.busy_watts)
    )


def all_checks(settings: Settings, seconds: float, *, compiled: bool) -> Iterator[Check]:
    # Training first: a device that has been loaded keeps memory, and would count as the job's.
    yield from training_checks(settings, seconds, compiled=compiled)
    yield from sensor_checks(settings, seconds)
