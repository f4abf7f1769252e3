"""What a site profile holds, and how each value is checked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.units import parse_count, parse_number, parse_price, split_quantity

MAX_TEXT_LENGTH = 500
# The flag is pasted into job scripts, so it may hold nothing that a shell would act on.
_CAP_FLAG = re.compile(r"-[-\w=:., ]*\{watts\}[-\w=:.,]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    text: str
    assumed: bool

    def __str__(self) -> str:
        return f"assumed: {self.text}" if self.assumed else self.text


@dataclass(frozen=True)
class Site:
    """A value that the profile leaves out is None. `sources` has a key for each of the others."""

    name: str
    path: Path
    title: str
    sources: Mapping[str, Source] = field(default_factory=dict)
    gpu: str | None = None
    gpus_per_node: int | None = None  # as torch counts them
    nodes: int | None = None
    network_gbit_per_second: float | None = None  # per node, one way
    host_watts: float | None = None  # per node under load, without its GPUs
    scheduler: str | None = None
    grid_zone: str | None = None
    region: str | None = None
    intensity: float | None = None  # g CO2e/kWh; life-cycle in the built-in profiles
    direct_intensity: float | None = None
    pue: float | None = None
    price: str | None = None
    cap_command: str | None = None  # caps during a run
    cap_flag: str | None = None  # caps from submission on; holds "{watts}", per package
    lowest_cap_watts: float | None = None
    highest_cap_watts: float | None = None

    def submission_flag(self, watts: float) -> str | None:
        """The scheduler's flag for this cap per package, moved into the range that it accepts."""
        if self.cap_flag is None or not 0 < watts < math.inf:
            return None
        watts = min(max(watts, self.lowest_cap_watts or 1), self.highest_cap_watts or watts)
        return self.cap_flag.replace("{watts}", str(round(watts)))


def build_site(name: str, path: Path, table: Mapping[str, object]) -> Site:
    values: dict[str, Any] = {}
    sources = {}
    for typed_key, entry in table.items():
        key = typed_key.strip().lower().replace("-", "_")
        if key not in _PARSERS:
            raise SettingError(
                f"{path}: {typed_key!r} is not a key of a site.{did_you_mean(key, _PARSERS)}"
            )
        if key in values:
            raise SettingError(f"{path}: {key} is given twice; keep one")
        try:
            value, sources[key] = _split_entry(entry)
            values[key] = _PARSERS[key](value)
        except SettingError as error:
            raise SettingError(f"{path}: {key}: {error}") from None
    if not values:
        raise SettingError(f"{path} is empty; a site needs at least one value, such as pue = 1.2")
    if values.get("lowest_cap_watts", 0) > values.get("highest_cap_watts", math.inf):
        raise SettingError(f"{path}: lowest_cap_watts is above highest_cap_watts")
    sources.pop("title", None)
    return Site(name, path, values.pop("title", name), sources, **values)


def _split_entry(entry: object) -> tuple[object, Source]:
    if not isinstance(entry, dict):
        return entry, Source("the profile names no source", assumed=True)
    if set(entry) not in ({"value", "source"}, {"value", "assumed"}):
        raise SettingError("should hold `value` and either `source` or `assumed`")
    assumed = "assumed" in entry
    return entry["value"], Source(_text(entry["assumed" if assumed else "source"]), assumed)


def _text(value: object) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else ""
    if not 0 < len(text) <= MAX_TEXT_LENGTH or not text.isprintable():
        raise SettingError(f"should be text in quotes, of 1 to {MAX_TEXT_LENGTH} characters")
    return text


def _between(lowest: float, highest: float, unit: str = "") -> Callable[[object], float]:
    def parse(value: object) -> float:
        number, typed_unit = split_quantity(value)
        if typed_unit.lower() != unit.lower():
            number = parse_number(value)
        if not lowest <= number <= highest:
            raise SettingError(f"{value!r} should lie between {lowest:g} and {highest:g} {unit}")
        return number

    return parse


def _scheduler(value: object) -> str:
    if (name := _text(value).lower()) not in ("slurm", "pbs"):
        raise SettingError(f"{value!r} should be 'slurm' or 'pbs'; leave it out for any other")
    return name


def _price(value: object) -> str:
    parse_price(value)
    return str(value)


def _cap_flag(value: object) -> str:
    if not _CAP_FLAG.fullmatch(flag := _text(value)):
        raise SettingError(f"{value!r} should be one flag such as '--gpu-power={{watts}}'")
    return flag


_PARSERS: dict[str, Callable[[object], object]] = {
    "title": _text,
    "gpu": _text,
    "gpus_per_node": parse_count,
    "nodes": parse_count,
    "network_gbit_per_second": _between(0.1, 1e5, "Gbit/s"),
    "host_watts": _between(0, 1e5, "W"),
    "scheduler": _scheduler,
    "grid_zone": _text,
    "region": _text,
    "intensity": _between(0, 2000, "g/kWh"),
    "direct_intensity": _between(0, 2000, "g/kWh"),
    "pue": _between(1, 10),
    "price": _price,
    "cap_command": _text,
    "cap_flag": _cap_flag,
    "lowest_cap_watts": _between(1, 1e4, "W"),
    "highest_cap_watts": _between(1, 1e4, "W"),
}
