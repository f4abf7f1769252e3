"""The settings that a ledger's header records, read back as far as this version can."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from greentrain.core.errors import SettingError
from greentrain.core.units import with_decimal_points
from greentrain.ledger.records import Header
from greentrain.settings import Settings, declared_settings


def recorded_settings(header: Header) -> Settings:
    """The run's settings, without any that this version cannot read."""
    given, parsed = {}, {}
    for name, value in header.settings.items():
        for form in (value, _as_first_read(name, value)):
            with suppress(KeyError, SettingError):
                parsed[name] = declared_settings()[name].parse(form)
                given[name] = form
                break
    return unchecked_settings(given, parsed)


def _as_first_read(name: str, value: object) -> object:
    """The first release took some values that are now refused as ambiguous. This is how."""
    if isinstance(value, list):
        return [_as_first_read(name, item) for item in value]
    if not isinstance(value, str):
        return value
    if name == "price":
        value = re.sub(r"^([\s\d.,]+)(?=/|per\b)", r"\1 USD ", value)
    elif name in ("deadline", "time_limit"):
        value = re.sub(r"(?i) ?EET$", "+02:00", re.sub(r"(?i) ?CET$", "+01:00", value))
    return with_decimal_points(value)


def unchecked_settings(given: Mapping[str, Any], parsed: dict[str, Any]) -> Settings:
    """Rules between settings were checked when the run began, and may not hold for a subset."""
    settings = Settings(given=given)
    for name, value in parsed.items():
        object.__setattr__(settings, name, value)
    return settings
