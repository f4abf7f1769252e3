"""Published training runs, put through a ledger and `load_run` from their published inputs.

    python -m benchmarks.published_carbon [--runs published_runs.csv] [--france FR_2022_hourly.csv]

`--runs` has the columns model, device_count, days, device_hours, avg_power_w_per_device, pue,
g_per_kwh and tco2e. `--france` is Electricity Maps' hourly file, to price BLOOM hour by hour.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from greentrain.core.energy import Meter
from greentrain.core.io.csv_files import read_table
from greentrain.ledger import layout, records
from greentrain.ledger.lines import encode_line
from greentrain.report.build import load_run

BLOOM_START = 1646956800.0  # 2022-03-11


class Published(NamedTuple):
    model: str
    device_hours: float
    watts: float
    pue: float
    grams_per_kwh: float
    tonnes: float
    days: float = 1.0
    note: str = ""


# Patterson et al. 2021, arXiv:2104.10350; Luccioni et al. 2023, arXiv:2211.02001; and Llama 2's
# model card, which gives neither PUE nor intensity: those are LLaMA's (arXiv:2302.13971).
RUNS = (
    Published("GPT-3", 10_000 * 14.8 * 24, 330, 1.10, 429, 552.1),
    Published("T5-11B", 512 * 20 * 24, 310, 1.12, 545, 46.7),
    Published("BLOOM, dynamic", 1_082_990, 400, 1.0, 57, 24.69, 118.24),
    Published("BLOOM, with PUE", 1_082_990, 400, 1.2, 57, 30, 118.24, "published in whole tonnes"),
    Published("Llama 2 7B", 184_320, 400, 1.1, 385, 31.22),
    Published("Llama 2 13B", 368_640, 400, 1.1, 385, 62.44),
    Published("Llama 2 70B", 1_720_320, 400, 1.1, 385, 291.42),
)


def tonnes(run: Published, **pricing: object) -> float:
    """One meter stands for all the devices, at their published mean power."""
    header = records.Header(
        time=BLOOM_START,
        format=records.FORMAT,
        version="0",
        run_id="published",
        name=run.model,
        run_started=BLOOM_START,
        attempt=1,
        node="all",
        lead=True,
    )
    meter = records.MeterAdded(time=BLOOM_START, meter=Meter("all", "devices", "gpu", "published"))
    joules = run.device_hours * 3600 * run.watts
    reading = records.Reading(time=BLOOM_START + run.days * 86400, joules=[joules])
    with tempfile.TemporaryDirectory() as folder:
        path = layout.node_file(Path(folder), 1, header.node, layout.LEDGER_SUFFIX)
        path.parent.mkdir()
        path.write_bytes(b"".join(map(encode_line, (header, meter, reading))))
        settings = {"pue": run.pue, "intensity": run.grams_per_kwh, **pricing}
        return load_run(folder, **settings).emissions.operational_grams / 1e6


def runs_in(path: Path) -> Iterator[Published]:
    columns = ("avg_power_w_per_device", "pue", "g_per_kwh", "tco2e")
    table = read_table(path, ("model", *columns))
    for row in table.rows:
        devices, days = (table.number(row, name) or 0 for name in ("device_count", "days"))
        inputs = [table.number(row, "device_hours") or devices * days * 24]
        inputs += [table.number(row, name) for name in columns]
        if all(inputs):
            yield Published(table.text(row, "model"), *inputs)


def show(run: Published, ours: float) -> None:
    error = ours / run.tonnes - 1
    print(f"{run.model:28}{run.tonnes:10.2f}{ours:11.2f}{error:+11.2%}  {run.note}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--france", type=Path)
    options = parser.parse_args()
    print(f"{'tonnes CO2e':28}{'published':>10}{'greentrain':>11}{'difference':>11}")
    for run in runs_in(options.runs) if options.runs else RUNS:
        show(run, tonnes(run))
    for basis in ("direct", "life-cycle") if options.france else ():
        bloom = RUNS[2]._replace(model=f"BLOOM, hourly {basis}", note="another method")
        show(bloom, tonnes(bloom, intensity=options.france, intensity_basis=basis))


if __name__ == "__main__":
    main()
