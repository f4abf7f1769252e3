"""Ledgers whose true totals can be worked out by hand: constant power, one step a second."""

from greentrain.carbon.intensity import Intensity
from greentrain.control.types import CurvePoint, Forecast, Range
from greentrain.core.energy import Energy, Lever, Meter, MeterState, PhaseTotal
from greentrain.ledger import layout
from greentrain.ledger.lines import encode_line
from greentrain.ledger.records import (
    Action,
    Header,
    IntensityChanged,
    JobState,
    MeterAdded,
    Methods,
    Note,
    Reading,
    Restored,
    Snapshot,
    Workload,
)

START = 1704067200.0  # 2024-01-01 00:00 UTC
KWH = 3.6e6
GPU_WATTS, HOST_WATTS = 400.0, 200.0  # a node with two GPUs draws 1 kW
TOKENS_PER_NODE_STEP = 1000


def write_attempt(
    run_dir,
    attempt=1,
    *,
    start=START,
    seconds=3600,
    nodes=("n0",),
    gpu_watts=(GPU_WATTS, GPU_WATTS),
    method="counter",
    gpu_name="NVIDIA H100 80GB HBM3",
    status="completed",
    intensities=((0, 100.0),),
    first_step=0,
    restored_step=None,
    carried=None,
    ends_early=None,
    events=(),
    found_cap_watts=None,
    job=None,
    snapshot=None,
    name="run",
    run_id="abc123",
    host_covers="cpu",
    first_gpu=0,
    containers=False,
    host_share=1.0,
    account=None,
    **settings,
):
    """`ends_early` maps nodes to the second when their record stops. `status=None` is a kill.

    `containers` are nodes that all read the same meters.
    """
    layout.attempt_dir(run_dir, attempt).mkdir(parents=True)
    base = first_step if restored_step is None else restored_step
    watts = [*gpu_watts, HOST_WATTS]
    methods = [method if value else "unmeasured" for value in gpu_watts] + ["estimated"]
    step_tokens = TOKENS_PER_NODE_STEP * len(nodes)

    def reading(second):
        return Reading(
            time=start + second,
            step=base + second,
            executed_steps=second,
            tokens=second * TOKENS_PER_NODE_STEP,
            joules=[value and value * second for value in watts],
            caps=[700.0] * len(gpu_watts),
        )

    def state(second):
        energy = Energy(sum(filter(None, gpu_watts)) * second or None, HOST_WATTS * second)
        return JobState(
            time=start + second,
            steps=base + second,
            tokens=(base + second) * step_tokens,
            carried=carried,
            attempt_energy=energy.times(len(nodes)),
            nodes=len(nodes),
            devices=len(nodes) * len(gpu_watts),
            silent_nodes=tuple(node for node, end in (ends_early or {}).items() if second > end),
            **(job or {}),
        )

    for index, node in enumerate(nodes):
        lead, end = index == 0, (ends_early or {}).get(node, seconds)
        header = Header(
            time=start,
            format=1,
            version="0.1.0",
            run_id=run_id,
            name=name,
            project=settings.get("project"),
            user=settings.get("user"),
            account=account,
            tags=settings.get("tags", {}),
            run_started=START,
            attempt=attempt,
            node=node,
            lead=lead,
            nodes=tuple(nodes) if lead else (),
            first_step=first_step,
            first_tokens=first_step * step_tokens,
            pue=settings.get("pue", 1.0),
            settings=settings,
        )
        box = 0 if containers else index
        meters = [
            Meter(f"GPU-{box:08x}-0000-0000-0000-{gpu:012x}", gpu_name, "gpu", "nvml", devices=1)
            for gpu in range(first_gpu, first_gpu + len(gpu_watts))
        ] + [Meter("host", "AMD EPYC 7763", host_covers, "estimate", share=host_share)]
        records = [MeterAdded(time=start, meter=meter) for meter in meters]
        records += [Methods(time=start, methods=methods), *map(reading, range(60, end + 1, 60))]
        if lead:
            records += [*map(state, range(600, end + 1, 600)), *events]
            records += [
                IntensityChanged(time=start + second, intensity=_intensity(value))
                for second, value in intensities
            ]
        if lead and (restored_step is not None or carried):
            restored = {"step": base, "tokens": base * step_tokens, "carried": carried}
            records.append(Restored(time=start, from_step=first_step, **restored))
        records.sort(key=lambda record: record.time)
        if status and end == seconds:
            last = reading(end)
            extra = {"job": state(end), **(snapshot or {})} if lead else {}
            states = tuple(
                MeterState(*pair, found_cap_watts=found_cap_watts)
                for pair in zip(methods, last.joules, strict=True)
            )
            common = {"header": header, "status": status, "pid": 1, "meters": tuple(meters)}
            records.append(Snapshot(time=last.time, states=states, reading=last, **common, **extra))
        path = layout.node_file(run_dir, attempt, node, layout.LEDGER_SUFFIX)
        path.write_bytes(b"".join(map(encode_line, [header, *records])))
    return run_dir


def _intensity(value):
    return value if isinstance(value, Intensity) else Intensity(value, "a test")


def write_full_run(run_dir, name="run", text="n1"):
    """Two steered hours on two nodes, with something in every section. `text` goes everywhere."""
    series = [
        (second, Intensity(grams, f"{text}.csv", text, "average", "direct", filled, "series"))
        for second, grams, filled in ((0, 100.0, ""), (3600, 300.0, ""), (5400, 300.0, "held"))
    ]
    forecast = Forecast(
        {"joules": Range(17e6, 17.3e6, 18e6)}, Range(0, 0, 0), True, 20e6, uncontrolled_seconds=7000
    )
    return write_attempt(
        run_dir,
        seconds=7200,
        nodes=("n0", text),
        name=name,
        gpu_name=f"NVIDIA H100 {text}",
        intensities=series,
        events=[
            Action(time=START + 600, step=600, kind="power_cap", reason=text, value=420.0),
            Action(time=START + 1800, step=1800, kind="precision", reason="why", value="bf16"),
            Note(time=START, key="k", text=text, warning=True),
        ],
        job={
            "forecast": forecast,
            "lever": Lever("power_cap", 700.0, 0.3),
            "workload": Workload(3e11, 50_000_000_000),
        },
        snapshot={
            "curve": (CurvePoint(1.0, None, 0.9, 2800, 600), CurvePoint(0.6, None, 1, 2400, 6600)),
            "phases": {text: PhaseTotal(3, 1800.0, Energy(1.44e6, 0.36e6))},
        },
        project=name,
        budget="5 kWh; 2 kg CO2e",
        total_steps=7200,
        pue=1.2,
        wue=2,
        price="0.25 EUR/kWh",
        market_intensity=20,
    )
