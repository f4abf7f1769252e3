import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from greentrain import LedgerError
from greentrain.core.energy import Meter, add_meters
from greentrain.ledger import layout
from greentrain.ledger.lines import _sealed, encode_line
from greentrain.ledger.reader import read_node, read_run
from greentrain.ledger.records import FORMAT, Header, MeterAdded, Note, Reading
from greentrain.ledger.writer import LedgerWriter
from tests.tools import wait_until

GPU = Meter("GPU-0", "A100", "gpu", "nvml", devices=1)


def header(**changes):
    fields = {
        "format": FORMAT,
        "version": "9",
        "run_id": "r",
        "name": "n",
        "attempt": 1,
        "node": "a",
    }
    return Header(time=0, run_started=0, **fields | changes)


def records(count):
    readings = [Reading(time=n, step=n, joules=[300.0 * n]) for n in range(1, count + 1)]
    return [header(), MeterAdded(time=0, meter=GPU), *readings]


@pytest.fixture
def path(tmp_path):
    path = layout.node_file(tmp_path, 1, "a", layout.LEDGER_SUFFIX)
    path.parent.mkdir()
    return path


def test_a_torn_line_costs_only_itself(path):
    path.write_bytes(b"".join(map(encode_line, records(3)))[:-9])
    assert read_node(path).energy.gpu_joules == 600

    writer = LedgerWriter(path, pytest.fail)
    writer.start()
    writer.append(Reading(time=4, joules=[1200.0]))
    assert writer.close(30)

    node = read_node(path)
    assert (node.energy.gpu_joules, node.damaged_lines) == (1200, 1)


def test_damage_never_invents_a_reading(path):
    intact = b"".join(map(encode_line, records(30)))
    generator = random.Random(0)
    for _ in range(300):
        damaged = bytearray(intact)
        for _ in range(generator.randint(1, 12)):
            at = generator.randrange(len(damaged))
            damaged[at : at + generator.randint(0, 3)] = generator.choice(
                [b"7", b"\n", b"\0", b"\xff", b""]
            )
        path.write_bytes(damaged)
        if node := read_node(path):
            assert all(reading.joules == [300.0 * reading.time] for reading in node.readings)


def test_thinning_keeps_the_total_and_every_event(path):
    note = Note(time=5, key="k", text="t")
    path.write_bytes(b"".join(map(encode_line, [*records(5000), note])))

    node = read_node(path, max_readings=20)

    assert len(node.readings) < 200
    assert (node.energy.gpu_joules, node.events) == (1.5e6, [note])


def test_later_additions_are_ignored_but_a_later_format_is_refused(path, tmp_path):
    unknown = _sealed(b'{"type":"weather","time":1') + b"\n"
    wider = _sealed(b'{"type":"reading","time":9,"joules":[5.0],"colour":"green"') + b"\n"
    path.write_bytes(b"".join(map(encode_line, records(0))) + unknown + wider)
    node = read_node(path)
    assert (node.energy.gpu_joules, node.damaged_lines) == (5, 0)

    path.write_bytes(encode_line(header(format=FORMAT + 1)))
    with pytest.raises(LedgerError, match="Upgrade greentrain"):
        read_run(tmp_path)


def test_records_wait_for_a_disk_that_comes_back(path, monkeypatch):
    monkeypatch.setattr("greentrain.ledger.writer._RETRY_SECONDS", 0.01)
    path.symlink_to("/dev/full")
    warnings = []
    writer = LedgerWriter(path, lambda key, text: warnings.append(text))
    writer.start()
    for record in records(3):
        writer.append(record)
    wait_until(lambda: warnings, "a warning")

    path.unlink()

    assert writer.close(30)
    assert "No space left" in warnings[0]
    assert len(read_node(path).readings) == 3


@given(st.text("a/.\0 é-", max_size=300), st.text("a/.\0 é-", max_size=300))
def test_any_node_name_is_one_file_of_its_own(one, other):
    stem = layout.file_stem(one or "x")
    assert stem and "/" not in stem and not stem.startswith(".") and len(stem) < 100
    assert (stem == layout.file_stem(other or "x")) == ((one or "x") == (other or "x"))


def test_nested_meters_are_added_without_overlap():
    cpu = Meter("cpu", "CPU", "cpu", "rapl")
    node = Meter("node", "Node", "node", "cray", contains=("GPU-0", "cpu"))
    energy = add_meters([GPU, cpu, node], [600.0, 100.0, 1000.0])
    assert (energy.gpu_joules, energy.host_joules, energy.it_joules) == (600, 400, 1000)
    assert add_meters([GPU, cpu], [None, 100.0]).gpu_joules is None
