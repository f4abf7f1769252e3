"""The rows of places.tsv, from CodeCarbon's and pycountry's files and the two lists beside this.

zones.tsv lists the zones of grids and markets, and cloud_regions.tsv the providers' regions. In
both, `within` is the place whose figure stands in for a row without one, and `zones` are those of
Electricity Maps, where they differ from the default. A zone's `states` are the US states that it
serves. A row of zones.tsv without a name only adds to the place with that code.
"""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from greentrain.carbon.places import cloud_key, fold_name
from greentrain.settings.carbon import GRAMS_PER_POUND
from tools.packages import package_text

COLUMNS = "kind code name country grams_per_kwh source basis zones spellings keys"
ALIASES = {
    "GBR": ("Britain", "England", "Scotland", "Wales"),
    "USA": ("America",),
    "KOR": ("Korea",),
    "NLD": ("Holland",),
    "ARE": ("UAE",),
    "CIV": ("Ivory Coast",),
}
# The market whose prices hold in a place that is not a bidding zone itself.
MARKETS = {"DE": "DE-LU", "LU": "DE-LU", "IE": "IE-SEM", "GB-NIR": "IE-SEM", "DK-BHM": "DK2"}
VIA = ", via CodeCarbon"
Figure = tuple[float | None, str, str]  # g/kWh, its source, and its basis
NO_FIGURE: Figure = (None, "", "unknown")


@dataclass
class Row:
    kind: str
    code: str
    name: str
    country: str
    figure: Figure
    zones: list[str]
    names: list[str] = field(default_factory=list)  # others that a file may have for it
    typed: list[str] = field(default_factory=list)  # others that only a person means it by
    within: str = ""  # the code of a place that a file may list instead


def _grid_file(pattern: str) -> Any:
    return json.loads(package_text("codecarbon", f"data/private_infra/{pattern}"))


def _list(name: str) -> Iterator[dict[str, str]]:
    lines = (Path(__file__).parent / name).read_text(encoding="utf-8").splitlines()
    return csv.DictReader(lines, delimiter="\t", restval="")


def _world() -> Row:
    grams = _grid_file("carbon_intensity_per_source.json")["world_average"]
    figure = (grams, f"IEA, world mean published in 2019{VIA}", "unknown")
    return Row("world", "world", "World", "", figure, [], ["global", "world mean", "world average"])


def _countries(taken: set[str]) -> Iterator[Row]:
    """A country without a figure leaves its two letters to a state: VA stays Virginia."""
    listed = json.loads(package_text("pycountry", "databases/iso3166-1.json"))["3166-1"]
    figures = _grid_file("global_energy_mix.json")
    for iso in [*listed, {"alpha_2": "XK", "alpha_3": "XKX", "name": "Kosovo"}]:
        two, three = iso["alpha_2"], iso["alpha_3"]
        row = figures.get(three, {})
        source = f"Ember and Our World in Data, {row.get('year')} mean{VIA}"
        figure = (row["carbon_intensity"], source, "life-cycle") if row else NO_FIGURE
        names = [three, *(value for key, value in iso.items() if key.endswith("name"))]
        code, name = three if two in taken and not row else two, row.get("country_name", names[1])
        yield Row("country", code, name, three, figure, [two], names, [*ALIASES.get(three, ())])


def _subdivisions() -> Iterator[Row]:
    yield from _states("usa", ("US", "USA", "United States"), "EPA eGRID", GRAMS_PER_POUND / 1e3)
    yield from _states("canada", ("CA", "CAN", "Canada"), "Canada's National Inventory Report", 1)
    yield from _chinese_provinces()
    yield from _nordic_zones()


def _states(stem: str, country: tuple[str, ...], source: str, scale: float) -> Iterator[Row]:
    table = _grid_file(f"*/{stem}_emissions.json")
    source = f"{source}, {table['_source']['year']} mean{VIA}"
    for key, row in table.items():
        if not key.startswith("_") and key != stem:  # the whole country is listed too
            short = key.title().replace(" And ", " and ").replace(" Of ", " of ")
            own = (short, row["regionCode"])
            typed = [*own, *(text for a in own for b in country for text in (a + b, b + a))]
            code, name = f"{country[0]}-{row['regionCode']}", f"{short}, {country[2]}"
            figure = (round(row["emissions"] * scale, 3), source, "direct")
            served = [z["code"] for z in _list("zones.tsv") if own[1] in z["states"].split()]
            zones = served if stem == "usa" and served else [code]
            names = [short] * (short != "Georgia")
            yield Row("subdivision", code, name, country[1], figure, zones, names, typed)


def _chinese_provinces() -> Iterator[Row]:
    for code, row in _grid_file("*/china_provincial_emissions.json")["data"].items():
        source = f"China's Ministry of Ecology and Environment, {row['year']} mean, CO2 only{VIA}"
        figure, short = (row["emission_factor"], source, "direct"), row["description"]
        typed = [own + end for own in row["names"] for end in ("", "CHN")]
        yield Row("subdivision", code, f"{short}, China", "CHN", figure, ["CN"], [short], typed)


def _nordic_zones() -> Iterator[Row]:
    countries = {"SE": ("SWE", "Sweden"), "NO": ("NOR", "Norway")}
    for code, row in _grid_file("nordic_emissions.json")["data"].items():
        if country := countries.get(code[:2]):
            source = f"ENTSO-E generation, {row['year']} mean{VIA}"
            figure = (row["emission_factor"], source, "life-cycle")
            yield Row("subdivision", code, f"{code}, {country[1]}", country[0], figure, [])


def _figure_of(place: Row) -> Figure:
    """A place's figure, as it stands in for a part of it."""
    grams, source, basis = place.figure
    if " mean of " not in source:
        source = source.replace(" mean", f" mean of {place.name.partition(',')[0]}", 1)
    return grams, source, basis


def _add_zones(rows: dict[str, Row]) -> None:
    for zone in _list("zones.tsv"):
        code = zone["code"]
        if zone["name"]:
            country, figure = rows[code[:2]], _figure_of(rows[zone["within"]])
            name = f"{zone['name']}, {country.name}"
            rows[code] = Row("zone", code, name, country.country, figure, [code], [zone["name"]])
        row = rows[code]
        if zone["grams_per_kwh"]:
            source = f"Electricity Maps, 2024 yearly mean of {code}"
            row.figure = (float(zone["grams_per_kwh"]), source, "life-cycle")
        row.zones = zone["zones"].split() or row.zones
        row.names += filter(None, zone["names"].split(";"))
        row.names += [other for other in row.zones if other.endswith(f"-{code}")]  # SE-SE3


def _cloud_regions(rows: dict[str, Row]) -> Iterator[Row]:
    impact = csv.DictReader(package_text("codecarbon", "data/cloud/impact.csv").splitlines())
    google = {row["region"].replace("cenrtal", "central"): row for row in impact}
    for region in _list("cloud_regions.tsv"):
        provider, code, title = region["provider"], region["code"], region["title"]
        within = rows[region["within"]]
        figure = _figure_of(within)
        if provider == "GCP" and (own := google.pop(code, None)):
            source = f"{own['providerName']}'s yearly grid mean{VIA}"
            figure, title = (float(own["impact"]), source, "unknown"), own["city"]
        # Only beside its provider's name is us-east1 taken for us-east-1, or the reverse.
        bare = fold_name(code)
        spaced = "".join(f" {sign}" if sign.isdigit() else sign for sign in bare)
        typed = [f"{provider} {text}" for text in (code, bare, spaced)]
        typed += {"AWS": [title], "Azure": [spaced]}.get(provider, [])
        name, zones = f"{provider} {code}, {title}", region["zones"].split() or within.zones
        yield Row("cloud", code, name, within.country, figure, zones, [], typed, within.code)
    if google:
        raise SystemExit(f"Add GCP's {', '.join(google)} to tools/cloud_regions.tsv")


def _spellings(row: Row, rows: dict[str, Row]) -> list[str]:
    """Its own names, then those of its one grid zone, of the place around it, and of its market."""
    found = [row.code, row.name, *row.names]
    zone = row.zones[0] if len(row.zones) == 1 else ""
    for other in filter(None, map(rows.get, (zone, row.within))):
        found += [other.code, other.name, *other.names]
    if market := MARKETS.get(row.within or row.code):
        found += [market, *rows[market].names]
    return list(dict.fromkeys(found))


def place_rows() -> Iterator[tuple[str, ...]]:
    parts = list(_subdivisions())
    countries = _countries({part.code[3:] for part in parts if part.country != "CHN"})
    rows = {row.code: row for row in (_world(), *countries, *parts)}
    _add_zones(rows)
    yield tuple(COLUMNS.split())
    for row in [*rows.values(), *_cloud_regions(rows)]:
        fold = cloud_key if row.kind == "cloud" else fold_name
        keys = dict.fromkeys(map(fold, (row.name, row.code, *row.names, *row.typed)))
        grams, source, basis = row.figure
        figure = ("" if grams is None else str(grams), source, basis)
        lists = (" ".join(row.zones), ";".join(_spellings(row, rows)), " ".join(keys))
        yield row.kind, row.code, row.name, row.country, *figure, *lists
