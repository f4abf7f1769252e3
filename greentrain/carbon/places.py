"""Places as people type them, and their yearly mean intensity."""

from __future__ import annotations

import re
import unicodedata
from functools import cache
from typing import cast

from msgspec import Struct

from greentrain.carbon.intensity import Basis, Intensity
from greentrain.core.errors import SettingError, did_you_mean
from greentrain.data import read_rows

_PUNCTUATION = bytes(code for code in range(128) if not chr(code).isalnum())


class Place(Struct, frozen=True):
    """A row of the table of places: the world, a country, a part of one, or a cloud region."""

    name: str
    code: str  # one spelling that means this place alone
    country: str  # ISO 3166 alpha-3, or nothing for the world
    grams_per_kwh: float | None
    source: str
    basis: Basis

    @property
    def intensity(self) -> Intensity:
        if self.grams_per_kwh is None:
            raise SettingError(f"region: the tables have no value for {self.name}. Set intensity")
        return Intensity(
            self.grams_per_kwh,
            f"{self.source}, via CodeCarbon",
            self.name,
            "average",
            self.basis,
            resolution="yearly" if self.country else "world",
        )


def world() -> Place:
    return find_place("world")


def find_place(text: str) -> Place:
    """Raises SettingError, with suggestions, for a place that is unknown or ambiguous."""
    key = fold_name(text)
    if key in _index("world"):
        return _index("world")[key][0]
    found = list(_index("country").get(key, []))
    if len(key) > 3 or not found:  # a country's code is that country: DE is not Delaware
        found += _index("subdivision").get(key, [])
    if not found and not re.search(r"-\d", text):  # AWS's us-east-1 is not GCP's us-east1
        found = _index("cloud").get(key, [])
    if len(found) > 1 and key == "georgia":
        options = " or ".join(f"{place.code!r} for {place.name}" for place in found)
        raise SettingError(f"region: {text!r} is ambiguous. Write {options}")
    if found:
        return found[0]
    places = _places("country", "subdivision", "cloud")
    names = [name for place in places for name in (place.code, place.name.split(",")[0])]
    raise SettingError(
        f"region: {text!r} is not a known place.{did_you_mean(text, names)} Give a country, a US "
        "state, a Canadian or Chinese province or a GCP region, or set intensity instead"
    )


def is_grid_zone(text: str) -> bool:
    """Whether `text` has the form of a grid's zone, such as US-MIDA-PJM, and is no known place."""
    if not re.fullmatch(r"[A-Za-z]{2}(-[A-Za-z0-9]{1,5}){1,3}", text):
        return False
    return fold_name(text[:2]) in _index("country") and fold_name(text) not in _index("subdivision")


def zone_spellings(region: str) -> list[str]:
    """The names under which a file with many zones may list `region`, best first."""
    try:
        place = find_place(region)
    except SettingError:
        return [region]
    return [region, place.code, place.name]


def country_of(text: str) -> str:
    """The ISO 3166 alpha-3 code for a place or a grid's zone, or "" if it is not known."""
    try:
        return find_place(text[:2] if is_grid_zone(text) else text).country
    except SettingError:
        return ""


def country_name(alpha_3: str) -> str:
    return next((place.name for place in _places("country") if place.country == alpha_3), "")


def fold_name(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text.casefold()).removeprefix("the ")
    return (
        plain.replace("&", "and").encode("ascii", "ignore").translate(None, _PUNCTUATION).decode()
    )


@cache
def _index(kind: str) -> dict[str, list[Place]]:
    """The places of one kind, by each of their folded spellings."""
    index: dict[str, list[Place]] = {}
    for code, name, country, grams, source, basis, keys in read_rows("places", kind):
        place = Place(
            name, code, country, float(grams) if grams else None, source, cast(Basis, basis)
        )
        for key in keys.split():
            index.setdefault(key, []).append(place)
    return index


def _places(*kinds: str) -> list[Place]:
    listed = (place for kind in kinds for found in _index(kind).values() for place in found)
    return list(dict.fromkeys(listed))
