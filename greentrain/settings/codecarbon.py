"""The keys of CodeCarbon's configuration that mean the same to greentrain."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from greentrain.core.units import with_decimal_points

FILE_NAME = ".codecarbon.config"
MAX_FILE_BYTES = 1 << 20
_PREFIX = "CODECARBON_"
_SAME_MEANING = {"pue": "pue", "wue": "wue", "project_name": "project"}
_CLOUDS = ("aws", "azure", "gcp")
# Here we know every region, so an unknown one is a mistake. Elsewhere the country is all there is.
_COUNTRIES_WITH_REGIONS = ("USA", "US", "CAN", "CA", "CHN", "CN")


class Value(NamedTuple):
    text: str
    origin: str  # the key and its file, or the variable
    is_expected: bool = True  # whether it deserves a warning if it cannot be used


def codecarbon_settings(environ: Mapping[str, str]) -> Iterator[tuple[str, Value]]:
    """Settings from `~/.codecarbon.config`, `./.codecarbon.config` and CODECARBON_* variables.

    Of several for one setting, the first that can be used holds. A token is never among them, so
    none of this turns on a service.
    """
    config = _read_config(environ)
    yield from ((name, config[key]) for key, name in _SAME_MEANING.items() if key in config)
    yield from (("region", value) for value in _regions(config))
    if forced := config.get("force_carbon_intensity_g_co2e_kwh"):
        yield "intensity", forced._replace(text=f"{with_decimal_points(forced.text)} g/kWh")


def codecarbon_token(environ: Mapping[str, str]) -> Value | None:
    """CodeCarbon's Electricity Maps token, for a user who has named that service."""
    config = _read_config(environ)
    return config.get("electricitymaps_api_token") or config.get("co2_signal_api_token")


def _regions(config: Mapping[str, Value]) -> Iterator[Value]:
    """From the narrowest to the widest."""
    provider, cloud_region = config.get("cloud_provider"), config.get("cloud_region")
    if provider and cloud_region and provider.text.lower() in _CLOUDS:
        yield cloud_region
    country, region = config.get("country_iso_code"), config.get("region")
    if country and region:
        is_expected = country.text.upper() in _COUNTRIES_WITH_REGIONS
        yield Value(f"{region.text}, {country.text}", region.origin, is_expected)
    if country:
        yield country


def _read_config(environ: Mapping[str, str]) -> dict[str, Value]:
    folders = [Path(home)] if (home := environ.get("HOME")) else []
    config: dict[str, tuple[str, str]] = {}
    for path in (folder / FILE_NAME for folder in (*folders, Path())):
        with suppress(OSError):  # a folder that may not be entered has no file for us
            if path.is_file():
                config |= {key: (text, f"{key} in {path}") for key, text in _read_file(path)}
    for name, text in environ.items():
        if name.upper().startswith(_PREFIX):
            config[name[len(_PREFIX) :].lower()] = text, name
    values = {key: Value(text.strip().strip("'\""), at) for key, (text, at) in config.items()}
    return {key: value for key, value in values.items() if value.text.lower() not in ("", "none")}


def _read_file(path: Path) -> Iterator[tuple[str, str]]:
    import configparser

    from greentrain.core.io.text_files import read_text

    parser = configparser.ConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    # Indentation would join lines. So what is no section or key goes: a title, or the further
    # lines of a long value, which none of our keys has.
    lines = map(str.strip, read_text(path, MAX_FILE_BYTES).splitlines())
    kept = [line for line in lines if re.match(r"\[[^];#]+\]|[^\[=:;#]+[=:]", line)]
    parser.read_string("\n".join(["[title]", *kept]))
    for section in parser.sections():
        if section.strip().lower() == "codecarbon":
            for key, text in parser.items(section, raw=True):
                with suppress(configparser.InterpolationError):  # a lone % stands for itself
                    text = parser.get(section, key)
                yield key, text
