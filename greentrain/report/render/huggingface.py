"""Hugging Face's `co2_eq_emissions` metadata, alone or merged into a model card."""

from __future__ import annotations

import json
import re
from pathlib import Path

from greentrain.core.errors import SettingError
from greentrain.core.formatting import format_energy, format_number, printable
from greentrain.core.io.atomic import write_atomically
from greentrain.report.model import Report
from greentrain.report.text.figures import describe_sources

KEY = "co2_eq_emissions"
TRAINING_TYPES = ("pre-training", "fine-tuning")
MAX_CARD_BYTES = 8 << 20
_FRONT_MATTER = re.compile(r"(\s*---[ \t]*\n)(.*?)(^---[ \t]*$)", re.DOTALL | re.MULTILINE)
# The key's line, and every indented line below it, with any blank or comment lines among them.
_BLOCK = re.compile(rf"""^["']?{KEY}["']? *:.*\n((?:(?:#.*\n|\n)*[ \t]+.*\n)*)""", re.MULTILINE)


def render_card_metadata(report: Report, training_type: str | None = None) -> str:
    return _block(_fields(report, training_type), "")


def merge_into_card(path: Path, report: Report, training_type: str | None = None) -> None:
    """Set the card's `co2_eq_emissions`. All else stays, as do any of its keys that we lack."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_CARD_BYTES:
            raise SettingError(f"the model card {path} must be an existing file of at most 8 MiB")
        text = path.read_bytes().decode("utf-8-sig", errors="surrogateescape")
        if "\0" in text:
            raise SettingError(f"{path} is not UTF-8 text")
        merged = _merged(path, text.replace("\r\n", "\n"), _fields(report, training_type))
        merged = merged.replace("\n", "\r\n") if "\r\n" in text else merged
        write_atomically(path.resolve(), merged.encode(errors="surrogateescape"))
    except OSError as error:
        raise SettingError(f"cannot update {path}: {error.strerror}") from None


def _fields(report: Report, training_type: str | None) -> dict[str, str]:
    """Each value as YAML. A JSON string is also a quoted YAML one."""
    energy, grams = report.energy, report.emissions.operational_grams
    if grams is None or energy.facility_joules is None:
        raise SettingError("no energy was recorded for this run, so it has no emissions to state")
    source = (
        f"greentrain {report.version}: {format_energy(energy.facility_joules)} "
        f"({energy.facility_basis}) at PUE {format_number(energy.pue, 4)}; "
        f"intensity from {describe_sources(report)}"
    )
    if report.status in ("interrupted", "running"):
        source += "; the run had not finished"
    places = [use.place for use in report.emissions.sources if use.resolution != "world"]
    texts = {
        "source": source,
        "training_type": training_type,
        "geographical_location": next(filter(None, places), report.region),
        "hardware_used": report.with_coverage(report.hardware),
    }
    quoted = {k: json.dumps(printable(v), ensure_ascii=False) for k, v in texts.items() if v}
    return {"emissions": format_number(grams, 6), **quoted}


def _block(fields: dict[str, str], old_lines: str) -> str:
    first = re.search(r"^( +)[^\s#]", old_lines, re.MULTILINE)
    indent = first[1] if first else "  "
    entries = re.split(rf"^(?={indent}[^\s#-])", old_lines, flags=re.MULTILINE)
    keys = (re.match(r""" +["']?([\w-]+)["']? *:""", entry) for entry in entries)
    kept = [entry for entry, key in zip(entries, keys, strict=True) if key and key[1] not in fields]
    return "".join([f"{KEY}:\n", *(f"{indent}{k}: {v}\n" for k, v in fields.items()), *kept])


def _merged(path: Path, text: str, fields: dict[str, str]) -> str:
    match = _FRONT_MATTER.match(text)
    if match is None:
        if re.match(r"\s*---[ \t]*\n", text):
            raise SettingError(f"{path} opens its metadata with '---' but never closes it")
        return f"---\n{_block(fields, '')}---\n\n{text}"
    front = "" if match[2].strip() == "{}" else match[2]
    old = _BLOCK.search(front)
    if re.match(r"(\s*#.*\n|\n)*[{\[ ]", front) or (old and re.match(r".*:\s*\{[^}]*$", old[0])):
        raise SettingError(f"{path}: write its metadata as unindented 'key: value' lines first")
    if old is None:
        front += _block(fields, "")
    else:
        below = old[1] if re.match(r"[^:]*: *(#.*)?\n", old[0]) else ""
        front = front[: old.start()] + _block(fields, below) + front[old.end() :]
    return match[1] + front + text[match.start(3) :]
