"""Seeded fuzzing: whatever a file or a setting holds, it is read or refused with our own error.

FUZZ_ROUNDS=50 in the environment runs fifty times as many cases.
"""

import json
import math
import os
import random
import re
import shutil
from pathlib import Path

import pytest

from greentrain import LedgerError, SettingError, load_run
from greentrain.carbon.intensity_files import read_series
from greentrain.carbon.prices import MAX_PER_KWH, open_prices
from greentrain.ledger.attempts import read_history
from greentrain.ledger.lines import _sealed
from greentrain.report.build import write_html
from greentrain.settings import Settings
from greentrain.settings.carbon import MAX_GRAMS_PER_KWH
from tests.tools import ROOT

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
NOON = 1709294400  # 2024-03-01 12:00Z
WORDS = (
    *("", " ", "\n", "\r", "\0", ",", ";", "\t", "|", '"', ".", "-", "+", ":", "/", "%", "\ufeff"),
    *("0", "-1", "00", "13", "24", "60", "9999", "1e30", "1e309", "1e-320", "9" * 400, "1,000"),
    *("nan", "inf", "N/A", "null", "true", "[]", "{}", "²", "٣", "\u2212", "ß", "İ", "\U0001f600"),
    *("Z", "UTC+25", "+99:99", "Europe/Paris", "Europe/None", "pm", "feb", "0001", "45352.5"),
    *("kWh", "kg", "lb/MWh", "EUR", "$", "per", "forecast", "unit", "zone", "total", "#"),
)
INTENSITIES = {
    "plain.csv": "time,intensity (g/kWh),forecast\n"
    "2024-03-01 12:00Z,57,60\n2024-03-01 13:00Z,61.5,\n2024-03-01 15:00Z,,70\n",
    "sheet.csv": "Grid data, times in Europe/Berlin\n\nDate;Time;CO2\n;;kg/kWh\n"
    "31.03.2024;01:00;0,41\n31.03.2024;03:00;0,39\nTotal;;0,8\n",
    "zones.csv": "Datetime (UTC),Zone id,Carbon intensity gCO2eq/kWh (Life cycle)\n"
    '"Mar 1, 2024 1:00 pm",FR,31\n"Mar 1, 2024 2:00 pm",FR,35\n',
    "points.csv": "point_time\tvalue\tunits\n1709294400\t900\tlbs/MWh\n1709294700\t950\tlbs/MWh\n",
    "maps.json": '{"zone":"FR","history":[{"datetime":"2024-03-01T12:00:00Z","carbonIntensity":31},'
    '{"datetime":"2024-03-01T13:00:00Z","carbonIntensity":35}]}',
    "neso.json": '{"data":[{"from":"2024-03-01T12:00Z","to":"2024-03-01T12:30Z",'
    '"intensity":{"forecast":120,"actual":118}}]}',
}
PRICES = (
    "time,price (EUR/MWh),forecast\n2024-03-01 12:00Z,85.5,80\n2024-03-01 13:00Z,-10,\n",
    "Spot\n\nZeit (UTC);Last;ct/kWh\n01.03.2024 12:00;7;8,55\n01.03.2024 13:00;9;1.000,5\n",
)
QUANTITIES = {
    "budget": ["50 kWh; 10 kg CO2e", "2,000,000 J", "1.5e3 GPU-hours", "500 node-hours"],
    "reserve": ["0.5 kWh"],
    "price": ["0.36 USD/kWh", "€36 per GPU-hour"],
    "deadline": ["1d 12h", "2199-03-01 14:00+01:00"],
    "time_limit": ["36h", "90min"],
    "max_slowdown": ["5%", "0.05"],
    "power_limit": ["40 kW"],
    "total_tokens": ["1.5T", "300 billion"],
    "pue": ["1.2"],
}
ODD_VALUES = (None, 0, -1, 1e308, -1e308, 1e-320, 10**30, "", "x", [], {}, [None], [[1]], True)


def mutants(text, count):
    """`text` with a few words replaced, added or repeated, or cut short."""
    generator = random.Random(text)
    for _ in range(count * ROUNDS):
        words = re.findall(r"\d+|[^\W\d]+|.", text, re.DOTALL)
        for _ in range(generator.choice([1, 1, 1, 2, 3, 8])):
            start = generator.randrange(len(words) + 1)
            end = start + generator.choice([0, 1, 1, 1, 2, 5, 1000])
            words[start:end] = [generator.choice(generator.choice([WORDS, WORDS, words or WORDS]))]
        yield "".join(words)


def assert_some_are_read_and_some_refused(read, texts):
    outcomes = set()
    for text in texts:
        try:
            read(text)
            outcomes.add("read")
        except SettingError:
            outcomes.add("refused")
        except Exception as error:
            raise AssertionError(f"for {text!r}") from error
    assert outcomes == {"read", "refused"}


def values_of(series):
    around = [series.value_at(NOON + hours * 3600) for hours in (-9000, 0, 0.7, 3, 720)]
    return [item.per_kwh for item in around + [i for _, i in series.changes(NOON, NOON + 9e4)]]


@pytest.mark.parametrize("name", INTENSITIES)
def test_an_intensity_file(name):
    def read(text):
        Path(name).write_text(text)
        assert all(0 <= value <= MAX_GRAMS_PER_KWH for value in values_of(read_series(Path(name))))

    read(INTENSITIES[name])
    assert_some_are_read_and_some_refused(read, mutants(INTENSITIES[name], 150))


@pytest.mark.parametrize("clean", PRICES, ids=["plain", "sheet"])
def test_a_price_file(clean):
    Path("prices.csv").write_text(clean)
    settings = Settings.parse({"price": "0.3 EUR/kWh", "price_series": "prices.csv"})

    def read(text):
        Path("prices.csv").write_text(text)
        assert all(abs(value) <= MAX_PER_KWH for value in values_of(open_prices(settings)))

    read(clean)
    assert_some_are_read_and_some_refused(read, mutants(clean, 150))


@pytest.mark.parametrize("name", QUANTITIES)
def test_a_quantity(name):
    others = {"budget": "1 kWh", "total_steps": 9} if name != "budget" else {}

    def read(text):
        value = getattr(Settings.parse({**others, name: text}), name)
        assert not re.search(r"[=( -](inf|nan)\b|^-?(inf|nan)$", re.sub("'.*'", "", repr(value)))

    for clean in QUANTITIES[name]:
        read(clean)
    texts = [text for clean in QUANTITIES[name] for text in mutants(clean, 100)]
    assert_some_are_read_and_some_refused(read, texts)


def spoil(value, generator):
    """`value` with one leaf or branch replaced."""
    if isinstance(value, dict | list) and value and generator.randrange(8):
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = spoil(value[key], generator)
        return value
    return json.loads(json.dumps(generator.choice(ODD_VALUES)))


def spoil_records(path, generator):
    """Their checksums stay valid, so that the values reach the report."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for _ in range(generator.randint(1, 6)):
        index = generator.choice([0, -1, generator.randrange(len(records))])
        records[index] = spoil(records[index], generator)
    texts = (json.dumps(record, separators=(",", ":")).encode() for record in records)
    path.write_bytes(b"".join(_sealed(text[:-1]) + b"\n" for text in texts))


def spoil_bytes(path, generator):
    data = bytearray(path.read_bytes())
    start = generator.randrange(len(data))
    data[start : start + generator.choice([1, 200, len(data)])] = generator.randbytes(9)
    path.write_bytes(data)


def remove(path, _):
    path.unlink()


def test_a_run_directory():
    reports = 0
    for seed in range(60 * ROUNDS):
        generator, run = random.Random(seed), Path(f"run-{seed}")
        shutil.copytree(ROOT / "tests/fixtures/format-1", run)
        files = sorted(run.glob("*/*.json*"))
        for path in generator.sample(files, generator.randint(1, len(files))):
            generator.choice([spoil_records] * 4 + [spoil_bytes, remove])(path, generator)
        try:
            read_history(run)  # as a resume does
            report = load_run(run)
            write_html(run)
        except LedgerError as error:
            assert str(run) in str(error)
        except Exception as error:
            raise AssertionError(f"for seed {seed}") from error
        else:
            assert 0 <= (report.energy.facility_joules or 0) < math.inf, seed
            reports += 1
        shutil.rmtree(run)
    assert reports > 30
