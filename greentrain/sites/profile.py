"""What a site profile holds, and how each value is checked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from greentrain.core.errors import SettingError, did_you_mean, naming
from greentrain.core.formatting import is_printable
from greentrain.core.units import parse_count, parse_number, parse_price, split_quantity

MAX_TEXT_LENGTH = 500
# The flag is pasted into job scripts, so it may hold nothing that a shell would act on.
_CAP_FLAG = re.compile(r"-[-\w=:., ]*\{watts\}[-\w=:.,]*", re.ASCII)


def _text(value: object) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else ""
    if not 0 < len(text) <= MAX_TEXT_LENGTH or not is_printable(text):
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


def _key(parse: Callable[[object], object]) -> Any:
    """A field that a profile may set, and its check."""
    return field(default=None, metadata={"parse": parse})


@dataclass(frozen=True)
class Source:
    """Where a value comes from: a citation, or the reason why it is assumed."""

    text: str
    assumed: bool

    def __str__(self) -> str:
        return f"assumed: {self.text}" if self.assumed else self.text


@dataclass(frozen=True)
class Site:
    """A cluster's profile. A value that it leaves out is None, and `sources` has all others."""

    name: str
    path: Path
    title: str
    sources: Mapping[str, Source] = field(default_factory=dict)
    gpu: str | None = _key(_text)
    gpus_per_node: int | None = _key(parse_count)  # as torch counts them
    nodes: int | None = _key(parse_count)
    # Per node, one way.
    network_gbit_per_second: float | None = _key(_between(0.1, 1e5, "Gbit/s"))
    host_watts: float | None = _key(_between(0, 1e5, "W"))  # a node under load, less GPUs
    scheduler: str | None = _key(_scheduler)
    grid_zone: str | None = _key(_text)
    region: str | None = _key(_text)
    intensity: float | None = _key(_between(0, 2000, "g/kWh"))  # life-cycle in our profiles
    direct_intensity: float | None = _key(_between(0, 2000, "g/kWh"))
    pue: float | None = _key(_between(1, 10))
    price: str | None = _key(_price)
    cap_command: str | None = _key(_text)  # caps during a run
    cap_flag: str | None = _key(_cap_flag)  # caps from submission on, in watts per package
    lowest_cap_watts: float | None = _key(_between(1, 1e4, "W"))
    highest_cap_watts: float | None = _key(_between(1, 1e4, "W"))

    def submission_flag(self, watts: float) -> str | None:
        """The scheduler's flag for this cap per package, moved into the range that it accepts."""
        if self.cap_flag is None or not 0 < watts < math.inf:
            return None
        watts = min(max(watts, self.lowest_cap_watts or 1), self.highest_cap_watts or watts)
        return self.cap_flag.replace("{watts}", str(round(watts)))


def build_site(name: str, path: Path, table: Mapping[str, object]) -> Site:
    parsers = {"title": _text} | {f.name: f.metadata["parse"] for f in fields(Site) if f.metadata}
    values: dict[str, Any] = {}
    sources = {}
    for typed_key, entry in table.items():
        key = typed_key.strip().lower().replace("-", "_")
        if key not in parsers:
            raise SettingError(
                f"{path}: {typed_key!r} is not a key of a site.{did_you_mean(key, parsers)}"
            )
        if key in values:
            raise SettingError(f"{path}: {key} is given twice; keep one")
        with naming(f"{path}: {key}"):
            value, sources[key] = _split_entry(entry)
            values[key] = parsers[key](value)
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
