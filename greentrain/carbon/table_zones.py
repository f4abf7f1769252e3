"""Finding the zone that `region` names, in a table whose zones are rows or columns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar

from greentrain.carbon.places import fold_name, known_place, zone_spellings
from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.formatting import listed
from greentrain.core.io.csv_files import LongTable, fold

T = TypeVar("T")
# The finest first.
_ZONE_COLUMNS = (
    *("zone id", "zone", "bidding zone", "price area", "map code", "ba", "region", "region id"),
    *("zone name", "state", "province", "area", "country", "entity", "iso3 code", "iso code"),
)
# What a column's name may have besides its zone: a unit, and words for the value.
_NOT_THE_ZONE = re.compile(
    r"\[.*|\([^)]*/.*|\([A-Z]{3}\)$|^BZN\||[^\s\[(_]+/\w?wh\w*"
    r"|(?<![a-z])(?:prices?|preis|spot|day|ahead"
    r"|carbon|co2e?|intensity|forecast|actual|eur|usd|gbp|g|per|[km]wh)(?![a-z])",
    re.IGNORECASE,
)


def keep_zone_rows(table: LongTable, region: str | None) -> tuple[str | None, bool]:
    """Leave the rows of other zones out. The name of the one left, and whether there were any."""
    columns = [index for name in _ZONE_COLUMNS if (index := table.find(name)) is not None]
    rows = sorted(set(zip(*map(table.column, columns), strict=True)))
    names = {fold(labels[0]): labels[0] for labels in rows if fold(labels[0])}
    if len(names) <= 1:
        titled = (name for name in table.header if name.startswith("BZN|"))  # ENTSO-E's older files
        return max(names.values(), default=next(titled, None)), False
    zones: dict[str, set[str]] = {}
    for labels in rows:
        zones.setdefault(names.get(fold(labels[0]), ""), set()).update(labels)
    if len(found := naming_region(zones, region)) != 1:
        shown = listed([repr(name[:40]) for name in found or names.values()])
        hint = "" if found else did_you_mean(region or "", names.values())
        raise SettingError(
            f"{table.path} holds {len(names)} zones. Set region to one of them: {shown}.{hint}"
        )
    spellings = {labels[0] for labels in rows if fold(labels[0]) == fold(found[0])}
    table.keep(map(spellings.__contains__, table.column(columns[0])))
    return found[0], True


def is_elsewhere(zone: str, region: str) -> bool:
    """Whether both are known places, and neither lies in the other or shares its market."""
    one, other = known_place(zone), known_place(region)
    if not one or not other or not other.country or naming_region({zone: {zone}}, region):
        return False
    if one.country == other.country and 2 in (len(one.code), len(other.code)):
        return False  # a country, and a part of it
    return {*one.zones, *one.spellings}.isdisjoint({*other.zones, *other.spellings})


def zone_in_name(name: str) -> str:
    """`SE3` of `SE3 Price (EUR)`."""
    return _NOT_THE_ZONE.sub("", name).strip(" _-()")


def naming_region(labels: Mapping[T, set[str]], region: str | None) -> list[T]:
    """Those with the label that fits `region` best."""
    folded = {key: {fold_name(n.removeprefix("BZN|")) for n in labels[key]} for key in labels}
    for spelling in filter(None, map(fold_name, zone_spellings(region) if region else ())):
        if found := [key for key, names in folded.items() if spelling in names]:
            return found
    return []
