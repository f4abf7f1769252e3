"""Synthetic ledgers of a long run on 8-GPU nodes, at the agent's cadence and rounding."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from greentrain.carbon.intensity import Intensity
from greentrain.control.types import CurvePoint, Forecast, Range
from greentrain.core.energy import Energy, Lever, Meter, MeterState, PhaseTotal, Totals
from greentrain.core.units import JOULES_PER_KWH
from greentrain.ledger import layout, records
from greentrain.ledger.lines import encode_line

START = 1709251200.0  # 2024-03-01 00:00 UTC
DAY = 86400.0
GPUS, FOUND_WATTS, PUE = 8, 700.0, 1.2
HOST_METERS = (("cpu", 190.0), ("cpu", 185.0), ("memory", 42.0), ("memory", 41.0))
GPU_STEP_TOKENS = 32768
LOST_STEPS = 3000  # since the last checkpoint, at each restart
CAP_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Run:
    nodes: int
    days: float
    attempts: int = 1
    intensity_seconds: float = 300.0

    @property
    def attempt_seconds(self) -> float:
        return self.days * DAY / self.attempts

    @property
    def attempt_steps(self) -> int:
        return int(self.attempt_seconds / step_seconds(500))

    @property
    def lost_steps(self) -> int:
        return min(LOST_STEPS, self.attempt_steps // 2)

    @property
    def total_steps(self) -> int:
        return self.attempts * (self.attempt_steps - self.lost_steps) + self.lost_steps


def cap_watts(run_seconds: float) -> float:
    period = run_seconds // CAP_SECONDS
    return FOUND_WATTS if period < 1 else round(49 + 4 * math.sin(period / 5)) * 10.0


def step_seconds(cap: float) -> float:
    return 4.0 * (1 + 1.6 * (1 - cap / FOUND_WATTS) ** 2.6)


def grams_per_kwh(unix_time: float) -> float:
    days = (unix_time - START) / DAY
    return round(330 + 110 * math.cos(2 * math.pi * days) + 80 * math.sin(days / 1.7), 2)


def write_run(run_dir: Path, run: Run, distinct_nodes: int) -> float:
    """Nodes beyond `distinct_nodes` repeat the last one's readings. Returns the true grams."""
    grams = 0.0
    for attempt in range(1, run.attempts + 1):
        layout.attempt_dir(run_dir, attempt).mkdir(parents=True)
        for index in range(run.nodes):
            header, meters = _header(run, attempt, index), _meters(index)
            if index < distinct_nodes:
                node = _Node(run, header, index)
                body = b"".join(map(encode_line, node.records()))
            added = (records.MeterAdded(time=header.time, meter=meter) for meter in meters)
            end = encode_line(node.snapshot(header, meters))
            path = layout.node_file(run_dir, attempt, header.node, layout.LEDGER_SUFFIX)
            with path.open("wb") as file:
                file.writelines([*map(encode_line, (header, *added)), body, end])
            path.with_suffix(layout.LATEST_SUFFIX).write_bytes(end)
            grams += node.grams
    return grams


def _header(run: Run, attempt: int, index: int) -> records.Header:
    megawatt_hours = run.nodes * run.days * 24 * 4.42e-3 * PUE
    reached = (attempt - 1) * (run.attempt_steps - run.lost_steps) + run.lost_steps * (attempt > 1)
    return records.Header(
        time=START + (attempt - 1) * (run.attempt_seconds + CAP_SECONDS),
        format=records.FORMAT,
        version="0.1.0",
        run_id="5f0c2a7e91d4",
        name="synthetic-7b",
        project="benchmarks",
        run_started=START,
        attempt=attempt,
        node=f"node{index:04d}",
        lead=index == 0,
        nodes=() if index else tuple(f"node{other:04d}" for other in range(run.nodes)),
        first_step=reached,
        pue=PUE,
        settings={
            "budget": f"{megawatt_hours:.1f} MWh; {megawatt_hours * 0.4:.1f} t CO2e",
            "total_steps": run.total_steps,
            "pue": PUE,
            "wue": 1.8,
            "price": "0.18 EUR/kWh",
            "market_intensity": 40,
        },
    )


def _meters(index: int) -> tuple[Meter, ...]:
    rng = random.Random(index)
    uuids = (f"GPU-{UUID(int=rng.getrandbits(128))}" for _ in range(GPUS))
    gpus = (Meter(uuid, "NVIDIA H100 80GB HBM3", "gpu", "nvml", devices=1) for uuid in uuids)
    hosts = (Meter(f"rapl-{i}", kind, kind, "rapl") for i, (kind, _) in enumerate(HOST_METERS))
    return (*gpus, *hosts)


class _Node:
    def __init__(self, run: Run, header: records.Header, index: int) -> None:
        self.run, self.header, self.rng = run, header, random.Random(index)
        self.shares = [self.rng.gauss(0.96, 0.012) for _ in range(GPUS)]
        self.shares[3] *= 0.75 if index == 5 else 1.0
        self.joules = [0.0] * (GPUS + len(HOST_METERS))
        self.base = max(0, header.first_step - run.lost_steps)
        self.age, self.grams, self.cap = 0.0, 0.0, FOUND_WATTS

    def records(self) -> Iterator[records.Record]:
        start, run, lead = self.header.time, self.run, self.header.lead
        yield records.Methods(time=start, methods=["counter"] * len(self.joules))
        if lead and self.header.first_step:
            yield records.Restored(
                time=start, from_step=self.header.first_step, step=self.base, tokens=0
            )
        next_job, next_intensity = 0.0, -(start % run.intensity_seconds)
        while self.age < run.attempt_seconds:
            while lead and next_intensity <= self.age + 60:
                yield self._intensity(start + next_intensity)
                next_intensity += run.intensity_seconds
            cap = cap_watts(self.age + (self.header.attempt - 1) * run.attempt_seconds)
            if lead and cap != self.cap:
                reason = "The fastest cap at which the remaining steps fit the budget."
                when = {"time": start + self.age, "step": self._reading().step}
                yield records.Action(kind="power_cap", reason=reason, value=cap, **when)
            self.cap = cap
            self._advance(min(60, max(0.5, self.age / 100), run.attempt_seconds - self.age))
            yield self._reading()
            if lead and self.age >= next_job:
                yield self._job()
                next_job = self.age + min(600, max(1, self.age / 50))

    def snapshot(self, header: records.Header, meters: tuple[Meter, ...]) -> records.Snapshot:
        reading, seconds = self._reading(), self.age * 0.02
        caps = (700, 600, 530, 490, 450, 400, 330)
        scale = self.run.nodes * PUE
        curve = (
            CurvePoint(c / FOUND_WATTS, "bf16", t, t * (7.7 * c + 458) * scale, 1000)
            for c, t in zip(caps, map(step_seconds, caps), strict=True)
        )
        return records.Snapshot(
            time=reading.time,
            header=header,
            status="completed" if header.attempt == self.run.attempts else "interrupted",
            pid=1,
            meters=meters,
            states=tuple(MeterState("counter", joules) for joules in reading.joules),
            reading=reading,
            phases={
                "checkpoint": PhaseTotal(100, seconds, Energy(900 * seconds, 458 * seconds)),
                "eval": PhaseTotal(100, 2 * seconds, Energy(6000 * seconds, 916 * seconds)),
            },
            job=self._job() if header.lead else None,
            curve=tuple(curve) if header.lead else (),
        )

    def _advance(self, seconds: float) -> None:
        load = 0.25 if self.age % 7200 < 120 else self.rng.uniform(0.97, 1.0)  # checkpoints
        watts = [self.cap * load * share for share in self.shares] + [w for _, w in HOST_METERS]
        self.joules = [
            total + power * seconds for total, power in zip(self.joules, watts, strict=True)
        ]
        period, now = self.run.intensity_seconds, self.header.time + self.age
        first = min(seconds, period - now % period)  # the part before the intensity changes
        weighted = first * grams_per_kwh(now // period * period)
        weighted += (seconds - first) * grams_per_kwh((now // period + 1) * period)
        self.grams += sum(watts) * PUE * weighted / JOULES_PER_KWH
        self.age += seconds

    def _reading(self) -> records.Reading:
        steps = int(self.run.attempt_steps * min(1.0, self.age / self.run.attempt_seconds + 1e-9))
        return records.Reading(
            time=round(self.header.time + self.age, 3),
            step=self.base + steps,
            executed_steps=steps,
            tokens=float(steps * GPUS * GPU_STEP_TOKENS),
            joules=[round(value, 3 if value < 1e5 else 0) for value in self.joules],
            caps=[self.cap] * GPUS,
        )

    def _intensity(self, time: float) -> records.IntensityChanged:
        filled = "the nearest earlier value is held" if 4 < (time - START) / DAY < 4.125 else ""
        kind = ("a synthetic series", "DE", "average", "life-cycle", filled, "series")
        return records.IntensityChanged(time=time, intensity=Intensity(grams_per_kwh(time), *kind))

    def _job(self) -> records.JobState:
        run, reading = self.run, self._reading()
        energy = Energy(sum(self.joules[:GPUS]), sum(self.joules[GPUS:])).times(run.nodes)
        full = run.nodes * run.days * DAY * PUE
        span = Range(full * 4100.1, full * 4200.1, full * 4300.1)
        return records.JobState(
            time=reading.time,
            steps=reading.step,
            tokens=float(reading.step * run.nodes * GPUS * GPU_STEP_TOKENS),
            totals=Totals.priced(energy, PUE, 330.1),
            attempt_energy=energy,
            methods=("counter",),
            host_methods=("counter",),
            nodes=run.nodes,
            devices=run.nodes * GPUS,
            forecast=Forecast(
                {"joules": span, "grams": span}, span, True, full * 5300, run.days * DAY / 1.06
            ),
            grams_per_kwh=grams_per_kwh(reading.time),
            lever=Lever("power_cap", FOUND_WATTS, 0.29),
            level=self.cap / FOUND_WATTS,
            precision="bf16",
            workload=records.Workload(4.6e10, 7_000_000_000),
            **dict.fromkeys(
                ("it_watts", "step_seconds", "step_joules", "tokens_per_second"), math.pi
            ),
        )
