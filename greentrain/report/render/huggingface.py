"""Hugging Face's `co2_eq_emissions` metadata, alone or merged into a model card."""

from __future__ import annotations

import math
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import yaml

from greentrain.core.errors import SettingError
from greentrain.core.formatting import format_energy, format_number, printable
from greentrain.core.io.atomic import write_atomically
from greentrain.report.model import Report
from greentrain.report.text.figures import describe_sources

KEY = "co2_eq_emissions"
MAX_CARD_BYTES = 8 << 20


def render(report: Report, training_type: str | None = None) -> str:
    return _dump({KEY: _fields(report, training_type)})


def merge_into_card(path: Path, report: Report, training_type: str | None = None) -> None:
    """Set the card's `co2_eq_emissions`. All else stays, as do any of its keys that we lack."""
    fields = _fields(report, training_type)
    try:
        if not path.is_file() or path.stat().st_size > MAX_CARD_BYTES:
            raise SettingError(f"the model card {path} must be an existing file of at most 8 MiB")
        write_atomically(path.resolve(), _merged(path, path.read_bytes(), fields))
    except OSError as error:
        raise SettingError(f"cannot update {path}: {error.strerror}") from None


def _fields(report: Report, training_type: str | None) -> dict[str, Any]:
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
    emissions = grams and round(grams, 5 - math.floor(math.log10(abs(grams))))  # six figures
    return {"emissions": emissions, **{k: printable(text) for k, text in texts.items() if text}}


def _dump(data: dict[str, Any]) -> str:
    return str(yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=math.inf))


def _merged(path: Path, card: bytes, fields: dict[str, Any]) -> bytes:
    """Only the metadata between the first two '---' lines is decoded."""
    if b"\0" in card:
        raise SettingError(f"{path} is not UTF-8 text")
    mark = BOM_UTF8 if card.startswith(BOM_UTF8) else b""
    newline = b"\r\n" if b"\r\n" in card else b"\n"
    lines = card.removeprefix(mark).splitlines(keepends=True)
    if next(filter(bytes.strip, lines), b"").strip() != b"---":
        lines[:0] = [b"---" + newline, b"---" + newline, newline]
    fences = [number for number, line in enumerate(lines) if line.rstrip() == b"---"]
    if len(fences) < 2:
        raise SettingError(f"{path} opens its metadata with '---' but never closes it")
    inside = slice(fences[0] + 1, fences[1])
    try:
        edited = _with_fields(b"".join(lines[inside]).decode(), fields, newline.decode())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = getattr(error, "problem", None) or error
        raise SettingError(f"cannot edit the metadata of {path}: {reason}") from None
    lines[inside] = [edited.encode()]
    return mark + b"".join(lines)


def _with_fields(text: str, fields: dict[str, Any], newline: str) -> str:
    """Replace only our own entries, where the parser says that they are.

    Loading and dumping the whole would lose the user's comments, quoting and layout.
    """
    data = yaml.safe_load(text) or {}
    root = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(data, dict) or (data and root.flow_style):
        raise ValueError("write it as 'key: value' lines first")
    old = data.get(KEY)
    wanted = {**old, **fields} if isinstance(old, dict) else fields
    if KEY not in data:
        if root and not data:  # an empty `{}`
            text = (text[: root.start_mark.index] + text[root.end_mark.index :]).lstrip()
        text += _dump({KEY: fields}).replace("\n", newline)
    elif (block := _entry(root, KEY)) and _is_block_mapping(block[1]):
        for key, value in reversed(fields.items()):
            block = _entry(yaml.compose(text, yaml.SafeLoader), KEY) or block
            text = _with_entry(text, block[1], key, value, newline)
    else:
        text = _with_entry(text, root, KEY, wanted, newline)
    if yaml.safe_load(text) != {**data, KEY: wanted}:  # as when an anchor is inside ours
        raise ValueError(f"remove its {KEY} and any indentation of its keys first")
    return text


def _is_block_mapping(node: yaml.Node) -> bool:
    return isinstance(node, yaml.MappingNode) and not node.flow_style


def _entry(mapping: yaml.Node, key: str) -> tuple[yaml.Node, yaml.Node] | None:
    return next((entry for entry in reversed(mapping.value) if entry[0].value == key), None)


def _with_entry(text: str, mapping: yaml.Node, key: str, value: Any, newline: str) -> str:
    """With that entry of `mapping` replaced, or else put before its others."""
    first = mapping.value[0][0].start_mark
    line_break: str = newline + " " * first.column
    new = _dump({key: value}).rstrip().replace("\n", line_break)
    if (entry := _entry(mapping, key)) is None:
        return text[: first.index] + new + line_break + text[first.index :]
    last = entry[1]
    # A block's own end lies beyond the comments that follow it, so take that of its last item.
    while isinstance(last, yaml.CollectionNode) and not last.flow_style:
        last = last.value[-1][1] if isinstance(last, yaml.MappingNode) else last.value[-1]
    end = len(text[: last.end_mark.index].rstrip())
    return text[: entry[0].start_mark.index] + new + text[end:]
