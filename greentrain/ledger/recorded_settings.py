"""The settings that a ledger's header records, read back as far as this version can."""

from __future__ import annotations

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
        # An earlier release read 1.500 as 1.5 without asking.
        for form in (value, _as_decimals(value)):
            with suppress(KeyError, SettingError):
                parsed[name] = declared_settings()[name].parse(form)
                given[name] = form
                break
    return unchecked_settings(given, parsed)


def _as_decimals(value: object) -> object:
    if isinstance(value, list):
        return list(map(_as_decimals, value))
    return with_decimal_points(value) if isinstance(value, str) else value


def unchecked_settings(given: Mapping[str, Any], parsed: dict[str, Any]) -> Settings:
    """Rules between settings were checked when the run began, and may not hold for a subset."""
    settings = Settings(given=given)
    for name, value in parsed.items():
        object.__setattr__(settings, name, value)
    return settings
