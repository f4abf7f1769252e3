"""The keys of CodeCarbon's configuration that mean the same to greentrain."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from greentrain.core.errors import SettingError

FILE_NAME = ".codecarbon.config"
MAX_FILE_BYTES = 1 << 20
_PREFIX = "CODECARBON_"
_SAME_MEANING = {"pue": "pue", "wue": "wue", "project_name": "project"}
# The countries for which CodeCarbon, like greentrain, has values by region.
_COUNTRIES_WITH_REGIONS = frozenset({"USA", "US", "CAN", "CA", "CHN", "SWE", "NOR"})


def codecarbon_settings(environ: Mapping[str, str]) -> dict[str, object]:
    """Settings from `~/.codecarbon.config`, `./.codecarbon.config` and CODECARBON_* variables.

    A token is never among them, so none of this turns on a service.
    """
    config = _read_config(environ)
    settings: dict[str, object] = {
        name: config[key] for key, name in _SAME_MEANING.items() if key in config
    }
    if region := _region(config):
        settings["region"] = region
    if forced := config.get("force_carbon_intensity_g_co2e_kwh"):
        settings["intensity"] = f"{forced} g/kWh"
    return settings


def codecarbon_token(environ: Mapping[str, str]) -> str:
    """CodeCarbon's Electricity Maps token, for a user who has named that service."""
    config = _read_config(environ)
    return config.get("electricitymaps_api_token") or config.get("co2_signal_api_token", "")


def _region(config: Mapping[str, str]) -> str | None:
    if config.get("cloud_provider", "").lower() == "gcp" and "cloud_region" in config:
        return config["cloud_region"]
    country, region = config.get("country_iso_code"), config.get("region")
    if not (country and region):
        return country
    from unicodedata import normalize

    from greentrain.core.io.csv_files import fold

    code = fold(normalize("NFKC", country)).upper()
    if code not in _COUNTRIES_WITH_REGIONS:
        return country
    if code in ("SWE", "NOR"):  # only bidding zones have values, not counties
        return region if re.fullmatch(r"(SE|NO)\d", region.upper()) else country
    return f"{region}, {country}"


def _read_config(environ: Mapping[str, str]) -> dict[str, str]:
    folders = [Path(home)] if (home := environ.get("HOME")) else []
    config: dict[str, str] = {}
    for path in (folder / FILE_NAME for folder in (*folders, Path())):
        with suppress(OSError):  # a folder that may not be entered has no file for us
            if path.is_file():
                config |= _read_file(path)
    for name, value in environ.items():
        if name.upper().startswith(_PREFIX):
            config[name[len(_PREFIX) :].lower()] = value
    cleaned = {key: value.strip().strip("'\"") for key, value in config.items()}
    return {key: value for key, value in cleaned.items() if value and value.lower() != "none"}


def _read_file(path: Path) -> dict[str, str]:
    import configparser

    from greentrain.core.io.text_files import read_text

    parser = configparser.ConfigParser(
        interpolation=None, strict=False, inline_comment_prefixes=("#", ";"), allow_no_value=True
    )
    # The first line takes in any title above the sections. Indentation would join lines.
    lines = ["[title]", *map(str.strip, read_text(path, MAX_FILE_BYTES).splitlines())]
    try:
        parser.read_string("\n".join(lines))
    except configparser.Error:  # its message quotes the line, which may hold a secret
        raise SettingError(f"{path} is not an INI file of 'key = value' lines") from None
    sections = [name for name in parser.sections() if name.strip().lower() == "codecarbon"]
    return {key: value or "" for name in sections for key, value in parser[name].items()}
