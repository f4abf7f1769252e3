"""Snapshots with round numbers, as an agent would publish them."""

import time

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from greentrain.control.types import Forecast, Range
from greentrain.core.energy import Energy, Lever, Meter, MeterState, Totals
from greentrain.core.units import Amount
from greentrain.ledger.records import (
    Action,
    BudgetState,
    Header,
    JobState,
    Reading,
    Snapshot,
    Workload,
)

GPU = MeterState(
    "counter",
    joules=1000.0,
    watts=240.0,
    cap_watts=250.0,
    found_cap_watts=400.0,
    clock_hertz=1.2e9,
    memory_clock_hertz=1.5e9,
    temperature_celsius=60.0,
    utilization_ratio=0.9,
    throttle_reasons=("power_cap",),
)


def job_state(now, **changes):
    totals = Totals.priced(Energy(4000.0, 1000.0), pue=1.2, grams_per_kwh=360.0)
    state = JobState(
        time=now,
        steps=40,
        tokens=4e4,
        totals=totals + Totals(seconds=10.0, node_seconds=20.0, gpu_seconds=40.0),
        methods=("counter",),
        host_methods=("estimated",),
        nodes=2,
        devices=4,
        budgets=(BudgetState(Amount("joules", 20_000.0), 6000.0),),
        forecast=Forecast(
            {"joules": Range(14_000.0, 15_000.0, 17_000.0)},
            Range(now + 14, now + 15, now + 17),
            fits=True,
            uncontrolled_joules=21_000.0,
        ),
        grams_per_kwh=360.0,
        lever=Lever("power_cap", 400.0, 0.25),
        level=0.625,
        precision="bf16",
        workload=Workload(flops_per_token=1.248e11),
        it_watts=1160.0,
        step_seconds=0.25,
        step_joules=150.0,
        tokens_per_second=4000.0,
    )
    return replace(state, **changes)


def snapshot(node="n0", lead=True, run_id="run-1", name="gpt", **changes):
    """One node of two, with two GPUs and a whole-node meter that contains them."""
    now = changes.get("time", time.time())
    gpus = [
        Meter(f"GPU-{node}-{index}", "NVIDIA A100-SXM4-80GB", "gpu", "nvml", devices=1)
        for index in range(2)
    ]
    whole = Meter("node", "Node", "node", "cray", contains=tuple(gpu.id for gpu in gpus))
    header = Header(
        time=now - 10,
        format=1,
        version="0.1",
        run_id=run_id,
        name=name,
        project="llm",
        user="user-1",
        account="csc123",
        run_started=now - 10,
        attempt=1,
        node=node,
        lead=lead,
        nodes=("n0", "n1") if lead else (),
        world_size=4,
        pue=1.2,
    )
    action = Action(time=now - 5, step=20, kind="power_cap", reason="to fit", value=250.0)
    built = Snapshot(
        time=now,
        header=header,
        status="running",
        pid=1,
        meters=(*gpus, whole),
        states=(GPU, GPU, MeterState("counter", joules=2500.0, watts=580.0)),
        reading=Reading(time=now, step=40, joules=[1000.0, 1000.0, 2500.0]),
        step_seconds=0.25,
        job=job_state(now) if lead else None,
        actions=(action,) if lead else (),
        action_counts={"power_cap": 1} if lead else {},
    )
    return replace(built, **changes)


class Page:
    """Prometheus' text format, parsed."""

    def __init__(self, text):
        self.text = text if isinstance(text, str) else text.decode()
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def all(self, name, /, **labels):
        return [
            sample
            for sample in self.samples
            if sample.name == f"greentrain_{name}" and labels.items() <= sample.labels.items()
        ]

    def value(self, name, /, **labels):
        found = self.all(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


class Warnings(list):
    """Stands in for the agent's `warn`."""

    def __call__(self, key, text):
        self.append((key, text))
