"""Generates greentrain/data/*.tsv from the files of CodeCarbon and pycountry: `make tables`."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from greentrain.hardware.sources.estimate import model_key
from tools.packages import package_text
from tools.places import place_rows

FOLDER = Path(__file__).parents[1] / "greentrain" / "data"


def _cpu_rows() -> Iterator[tuple[str, ...]]:
    """Where a model is listed twice, the first figure stands."""
    yield "model", "tdp_watts"
    watts: dict[str, float] = {}
    for row in csv.reader(package_text("codecarbon", "data/hardware/cpu_power.csv").splitlines()):
        with suppress(IndexError, ValueError):
            watts.setdefault(model_key(row[0]), float(row[1]))
    for model, tdp in sorted(watts.items()):
        # A name without a number is a family's, which is all that a virtual machine tells.
        if 1 <= tdp <= 1000 and any(map(str.isdigit, model)):
            yield model, f"{tdp:g}"


def table_files() -> dict[str, str]:
    """The text of each table, by its file's name."""
    tables = {"places.tsv": place_rows(), "cpus.tsv": _cpu_rows()}
    return {name: "".join("\t".join(row) + "\n" for row in rows) for name, rows in tables.items()}


if __name__ == "__main__":
    for name, text in table_files().items():
        (FOLDER / name).write_text(text, encoding="utf-8", newline="\n")
