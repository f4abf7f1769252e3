"""Places as people type them, and their yearly mean intensity."""

from __future__ import annotations

import re
import unicodedata
from functools import cache
from typing import cast

from msgspec import Struct

from greentrain.carbon.intensity import Basis, Intensity
from greentrain.core.errors import SettingError, closest
from greentrain.data import read_rows

_PUNCTUATION = bytes(code for code in range(128) if not chr(code).isalnum())
_KINDS = ("country", "subdivision", "zone", "cloud")


class Place(Struct, frozen=True):
    """A row of the table of places: the world, a country, a part or zone, or a cloud region."""

    name: str
    code: str  # one spelling that means this place alone
    country: str  # ISO 3166 alpha-3, or nothing for the world
    grams_per_kwh: float | None
    source: str
    basis: Basis
    zones: tuple[str, ...]  # Electricity Maps' zones in it
    spellings: tuple[str, ...]  # the names under which a file may list it or its grid, best first
    provider: str  # "aws", "azure" or "gcp", for a cloud region

    @property
    def intensity(self) -> Intensity:
        if self.grams_per_kwh is None:
            raise SettingError(f"region: the tables have no value for {self.name}. Set intensity")
        return Intensity(
            self.grams_per_kwh,
            self.source,
            self.name,
            "average",
            self.basis,
            resolution="yearly" if self.country else "world",
        )


def world() -> Place:
    return find_place("world")


def find_place(text: str) -> Place:
    """Raises SettingError for a place that is unknown or ambiguous."""
    found = _matches(text)
    if len(found) > 1:
        options = " or ".join(f"{place.code!r} for {place.name}" for place in found)
        raise SettingError(f"region: {text!r} is ambiguous. Write {options}")
    if not found:
        raise SettingError(
            f"region: {text!r} is not a known place.{_suggestion(text)} Give a country, a state or "
            "province, a grid's zone or an AWS, Azure or GCP region, or set intensity instead"
        )
    return found[0]


def known_place(text: str) -> Place | None:
    """The one place that `text` names, if it names one."""
    found = _matches(text)
    return found[0] if len(found) == 1 else None


def is_grid_zone(text: str) -> bool:
    """Whether `text` has the form of a grid's zone, such as US-MIDA-PJM, be it known or not."""
    has_form = re.fullmatch(r"[A-Za-z]{2}(-[A-Za-z0-9]{1,5}){1,3}", text) is not None
    return has_form and fold_name(text[:2]) in _index("country")


def zone_spellings(region: str) -> list[str]:
    """The names under which a file with many zones may list `region`, best first.

    After the place's own come those of its grid and its market: for eu-central-1, DE and DE-LU.
    """
    place = known_place(region)
    return list(dict.fromkeys([region, *(place.spellings if place else ())]))


def country_of(text: str) -> str:
    """The ISO 3166 alpha-3 code for a place or a grid's zone, or "" if it is not known."""
    place = known_place(text) or (known_place(text[:2]) if is_grid_zone(text) else None)
    return place.country if place else ""


def country_name(alpha_3: str) -> str:
    return next((place.name for place in _places("country") if place.country == alpha_3), "")


def fold_name(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text.casefold()).removeprefix("the ")
    return (
        plain.replace("&", "and").encode("ascii", "ignore").translate(None, _PUNCTUATION).decode()
    )


def cloud_key(text: str) -> str:
    """Folded, but for a break before a number or a bracket.

    AWS's us-east-1 is not GCP's us-east1, nor is its "Canada (Central)" Azure's canadacentral.
    """
    return "-".join(map(fold_name, re.split(r"[-_ ](?=\d)|\(", text.strip(), maxsplit=1)))


def _matches(text: str) -> list[Place]:
    """A name, perhaps followed by its country, as in "NSW1, AUS"."""
    if found := _named(text):
        return found
    name, _, country = text.rpartition(",")
    around = [place.country for place in _index("country").get(fold_name(country), [])]
    return [place for place in _named(name) if place.country in around]


def _named(text: str) -> list[Place]:
    key = fold_name(text).removeprefix("bzn")  # ENTSO-E writes BZN|DE-LU
    if key == "georgia":
        return _index("country")[key] + _index("subdivision")[key]
    # A country's code is that country, so DE is not Delaware. But BR-N is not BRN, Brunei.
    has_zone_form = re.fullmatch(r"\s*\w\w[-_]\w\s*", text)
    for kind in ("zone",) if has_zone_form else ("world", "country", "subdivision", "zone"):
        if found := _index(kind).get(key):
            return found[:1]
    return _index("cloud").get(re.sub(r"(?<=\d)[a-f]$", "", cloud_key(text)), [])  # us-east-1a


def _suggestion(text: str) -> str:
    """Only for a slip of the finger. A name that is merely similar is another place."""
    key = fold_name(text)
    if not key.isalpha() or len(key) < 5:  # us-east-3 and PJN are not near anything
        return ""
    by_key = {
        fold_name(name): name
        for place in _places(*_KINDS)
        for name in [place.code if place.provider else place.name.partition(",")[0]]
    }
    slips = [known for known in closest(key, by_key, cutoff=0.75) if _is_slip(key, known)]
    return f" Did you mean {by_key[slips[0]]!r}?" if slips else ""


def _is_slip(typed: str, known: str) -> bool:
    """Whether one letter after the first is missing, extra or swapped with the next.

    A wrong letter does not count, since Chiba is not China, nor Guyane Guyana.
    """
    same = max(length for length in range(len(typed) + 1) if known.startswith(typed[:length]))
    one, other = typed[same:], known[same:]
    swapped = one[1:2] + one[:1] + one[2:]
    is_near = other in (one[1:], swapped) or other[1:] == one
    return same > 0 and is_near and known.isalpha()


@cache
def _index(kind: str) -> dict[str, list[Place]]:
    """The places of one kind, by each of their folded spellings."""
    index: dict[str, list[Place]] = {}
    for code, name, country, grams, source, basis, zones, names, keys in read_rows("places", kind):
        place = Place(
            name,
            code,
            country,
            float(grams) if grams else None,
            source,
            cast(Basis, basis),
            tuple(zones.split()),
            tuple(names.split(";")),
            name.partition(" ")[0].lower() if kind == "cloud" else "",
        )
        for key in keys.split():
            index.setdefault(key, []).append(place)
    return index


def _places(*kinds: str) -> list[Place]:
    listed = (place for kind in kinds for found in _index(kind).values() for place in found)
    return list(dict.fromkeys(listed))
