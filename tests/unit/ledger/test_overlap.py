"""However a job's containers overlap, the lead and the report count each meter once."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from greentrain import load_run
from greentrain.agent.ipc.protocol import NodeReport
from greentrain.agent.lead.job_totals import JobTotals
from greentrain.control.types import StepMark
from greentrain.core.energy import Energy, Meter, add_meters
from greentrain.ledger import layout
from greentrain.ledger.lines import encode_line
from greentrain.ledger.overlap import metering_of, share_out, shared_joules
from greentrain.ledger.records import Header, MeterAdded, Reading

START, END, GPUS, HOST_WATTS_PER_GPU = 1.7e9, 100, 4, 250.0
containers = st.lists(
    st.tuples(
        st.sets(st.integers(0, GPUS - 1), min_size=1).map(sorted),
        st.integers(0, 20),
        st.integers(21, END),
    ),
    min_size=2,
    max_size=4,
)


def gpu_watts(gpu, second):
    return 60.0 if second < 15 else 300.0 + 100 * ((second // 7 + gpu) % 3)


def meters_of(gpus):
    """A meter of the whole node, with the GPUs inside it."""
    inner = [Meter(f"GPU-{gpu}", "H100", "gpu", "nvml", devices=1) for gpu in gpus]
    ids = tuple(meter.id for meter in inner)
    return [*inner, Meter("node", "", "node", "cray", contains=ids, share=len(gpus) / GPUS)]


def joules_of(gpus, start, now):
    each = [sum(gpu_watts(gpu, second) for second in range(start, now)) for gpu in gpus]
    return [*each, sum(each) + HOST_WATTS_PER_GPU * len(gpus) * (now - start)]


def truth(job, now):
    held = {
        (gpu, s) for gpus, start, end in job for gpu in gpus for s in range(start, min(now, end))
    }
    return approx((sum(gpu_watts(*item) for item in held), HOST_WATTS_PER_GPU * len(held)))


def report_of(index, gpus, start, end, now):
    meters, joules = meters_of(gpus), joules_of(gpus, start, now)
    energy = add_meters(meters, joules)
    return NodeReport(
        node=f"c{index}",
        index=index,
        status="running" if now < end else "completed",
        seconds=now - start,
        energy=energy,
        mark=StepMark(now, joules=energy.it_joules),
        devices=len(gpus),
        metering=metering_of(
            f"boot/{index}", START + start, None if now < end else START + end, meters
        ),
        shared_joules=shared_joules(meters, joules),
    )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(containers)
def test_the_lead_counts_each_meter_once_at_every_moment(job):
    totals = JobTotals("it")
    for now in range(END + 1):
        for index, (gpus, start, end) in enumerate(job):
            if start <= now <= end:
                totals.update(report_of(index, gpus, start, end, now), now)
        totals.share_out()
        energy = Energy(0.0, 0.0) + totals.energy
        assert (energy.gpu_joules, energy.host_joules) == truth(job, now)
        if now == 20:
            in_use = {gpu for gpus, _, _ in job for gpu in gpus}
            assert totals.devices == len(in_use)
            assert totals.mark().joules == approx(energy.it_joules)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(containers, st.booleans())
def test_the_report_counts_each_meter_once(job, are_named_late):
    with tempfile.TemporaryDirectory() as folder:
        layout.attempt_dir(Path(folder), 1).mkdir()
        for index, (gpus, start, end) in enumerate(job):
            names = {"version": "0", "run_id": "r", "name": "r", "node": f"c{index}"}
            header = Header(
                time=START + start, format=1, run_started=START, attempt=1, lead=not index, **names
            )
            records = [header, *(MeterAdded(time=START, meter=m) for m in meters_of(gpus))]
            records += [
                Reading(
                    time=START + now,
                    joules=[] if are_named_late and now < 15 else joules_of(gpus, start, now),
                )
                for now in range(start + 1, end + 1)
            ]
            path = layout.node_file(Path(folder), 1, header.node, layout.LEDGER_SUFFIX)
            path.write_bytes(b"".join(map(encode_line, records)))
        run = load_run(folder)

    assert (run.energy.gpu_joules, run.energy.host_joules) == truth(job, END)
    in_use = {f"GPU-{gpu}" for gpus, _, _ in job for gpu in gpus}
    assert (sorted(item.uuid for item in run.devices), run.gpus) == (sorted(in_use), len(in_use))
    assert sum(item.joules for item in run.devices) == approx(run.energy.gpu_joules)


def gpu(name, share=1.0):
    return Meter(name, "", "gpu", "a driver", devices=1, share=share)


CPU = Meter("package-0", "", "cpu", "rapl")
OWN_CPU_TIME = Meter("cpu", "", "cpu", "estimate")


@pytest.mark.parametrize(
    ("machine", "meters", "parts"),
    [
        ("boot/2", [gpu("0000:18:00")], (0.0, 0.0)),
        ("another/1", [gpu("0000:18:00"), CPU], None),
        ("sandbox/1", [gpu("GPU-1"), CPU], (0.0, 0.0)),
        ("boot/2", [gpu("an MI250", 0.5)], None),
        ("boot/2", [CPU], (0.0,)),
        ("boot/2", [OWN_CPU_TIME], None),
        ("boot/2", [Meter("GPU-1", "", "gpu", "simulated"), CPU], None),
    ],
    ids=["address", "elsewhere", "uuid", "other die", "no GPU", "own processes", "simulated"],
)
def test_what_is_the_same_meter(machine, meters, parts):
    both = [metering_of(name, 0.0, 9.0, meters) for name in ("boot/1", machine)]
    assert share_out(both) == [[], [(0.0, 9.0, parts)] if parts else []]


def test_a_gpu_is_another_runs_until_this_one_comes_to_it():
    late = Meter("GPU-1", "", "gpu", "nvml", devices=1, from_seconds=6.0)
    first = metering_of("boot/1", 0.0, 9.0, [gpu("GPU-0"), late])
    second = metering_of("boot/1", 1.0, 8.0, [gpu("GPU-1")])
    assert share_out([first, second]) == [[], [(6.0, 8.0, (0.0, 0.0))]]


def test_a_late_gpu_brings_its_share_of_the_host_only_from_then_on():
    late = Meter("GPU-1", "", "gpu", "nvml", devices=1, from_seconds=6.0)
    first = metering_of("boot/1", 0.0, 9.0, [gpu("GPU-0"), late, CPU])
    second = metering_of("boot/1", 1.0, 5.0, [Meter("package-0", "", "cpu", "rapl", share=0.5)])
    assert share_out([first, second]) == [[], []]
