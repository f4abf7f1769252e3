"""Every format of a report. To add one, write a module here with `render(report)`, and list it."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from greentrain.report.model import Report


class Format(NamedTuple):
    module: str  # imported only when it is used
    chosen_by: str = ""  # the ending, or the whole name, of an output file that implies it


FORMATS = {
    "table": Format("table"),
    "json": Format("json_export", ".json"),
    "html": Format("html.page", ".html"),
    "markdown": Format("markdown", ".md"),
    "latex": Format("latex", ".tex"),
    "huggingface": Format("huggingface"),
    "sci": Format("sci"),
    "eu": Format("eu_form"),
    "csv": Format("csv_export", ".csv"),
    "codecarbon": Format("codecarbon", "emissions.csv"),
}


def render(report: Report, name: str) -> str:
    text: str = import_module(f"{__package__}.{FORMATS[name].module}").render(report)
    return text


def implied_format(output: Path) -> str:
    names = {item.chosen_by: name for name, item in FORMATS.items() if item.chosen_by}
    return names.get(output.name) or names.get(output.suffix.lower(), "table")
