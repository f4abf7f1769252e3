"""The time and memory that it takes to load a series of the largest size allowed, in many shapes.

    python -m benchmarks.series_files [SHAPE ...] [--mib 64]

Values are random, so that few cells repeat.
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

from benchmarks.report_scale import measure

START = datetime(1995, 1, 1)
ZONES = ("DK1", "DK2", "SE3", "SE4", "NO2")
LOAD = """
import json, sys
from greentrain.carbon.prices import open_prices
from greentrain.carbon.sources import load_series
from greentrain.settings import Settings
settings = Settings.parse(json.loads(sys.argv[1]))
print(len((open_prices(settings) or load_series(settings)).times))
"""


class Shape(NamedTuple):
    header: str
    rows: Callable[[int], str]  # the lines for the nth time
    settings: dict[str, str] = {}  # noqa: RUF012 (it is never changed)


def at(minutes: float) -> datetime:
    return START + timedelta(minutes=minutes)


def value(digits: int = 2) -> str:
    return f"{random.uniform(10, 900):.{digits}f}"


SHAPES = {
    "unix": Shape("time,g/kWh", lambda n: f"{1_000_000_000 + 60 * n},{value(0)}"),
    "iso": Shape("time,g/kWh", lambda n: f"{at(5 * n):%Y-%m-%dT%H:%MZ},{value(3)}"),
    "local": Shape(
        "time;g/kWh",
        lambda n: f"{at(5 * n):%d.%m.%Y %H:%M};{value()}",
        {"intensity_timezone": "Asia/Tokyo"},
    ),
    "newest-first": Shape("time,EUR/MWh", lambda n: f"{at(3e7 - 5 * n):%Y-%m-%dT%H:%MZ},{value()}"),
    "intervals": Shape(
        '"MTU (UTC)","Day-ahead Price [EUR/MWh]","Currency","BZN|DE-LU"',
        lambda n: (
            f'"{at(15 * n):%d.%m.%Y %H:%M} - {at(15 * n + 15):%d.%m.%Y %H:%M}","{value()}","EUR"'
        ),
    ),
    "interval-ends": Shape(
        "REGION,SETTLEMENTDATE,TOTALDEMAND,RRP,PERIODTYPE",
        lambda n: f"SA1,{at(5 * n):%Y/%m/%d %H:%M:%S},{value()},{value()},TRADE",
        {"price": "0.3 AUD/kWh"},
    ),
    "zones-as-rows": Shape(
        "zone,time (UTC),EUR/MWh",
        lambda n: "\n".join(f"{zone},{at(15 * n):%Y-%m-%d %H:%M},{value()}" for zone in ZONES),
        {"region": "SE3"},
    ),
    "zones-as-columns": Shape(
        ",".join(["time", *(f"{zone} [€/MWh]" for zone in (*range(500), *ZONES))]),
        lambda n: ",".join([f"{at(60 * n):%Y-%m-%dT%H:%MZ}", *(value(0) for _ in range(505))]),
        {"region": "SE3"},
    ),
}


def write(path: Path, shape: Shape, size: int) -> int:
    """Returns how many times the file has."""
    with path.open("wb") as file:
        size -= file.write(f"{shape.header}\n".encode())
        for written in count():
            line = f"{shape.rows(written)}\n".encode()
            if len(line) > size:
                break
            size -= file.write(line)
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--mib", type=int, default=64)
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "series.csv"
        for name in options.shapes or SHAPES:
            shape = SHAPES[name]
            times = write(path, shape, options.mib << 20)
            source = {"price": "0.3 EUR/kWh", "price_series": str(path)}
            source = {"intensity": str(path)} if "g/kWh" in shape.header else source
            settings = json.dumps(source | shape.settings)
            if (found := int(measure(f"{name}, {times:,} times", "-c", LOAD, settings))) != times:
                raise SystemExit(f"{name}: {found:,} times were read")


if __name__ == "__main__":
    main()
