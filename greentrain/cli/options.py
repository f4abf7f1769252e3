"""Settings as flags of a subcommand."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import click

from greentrain.carbon.sources import check_carbon_settings
from greentrain.core.errors import naming
from greentrain.settings import Settings, declared_settings, resolve_settings
from greentrain.settings.arguments import REPEATABLE
from greentrain.settings.declare import parse_switch
from greentrain.settings.resolve import flag_name

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def setting_options(*names: str, hidden: Container[str] = ()) -> Callable[[F], F]:
    """Add a flag for each named setting, or for all. The command takes them as `**flags`."""
    declared = declared_settings()

    def decorate(function: F) -> F:
        for name in reversed(names or tuple(declared)):
            function = click.option(
                flag_name(name),
                help=declared[name].help,
                multiple=name in REPEATABLE,
                is_flag=declared[name].parse is parse_switch or None,
                default=None,
                hidden=name in hidden,
            )(function)
        return function

    return decorate


def parse_flag(flag: str, parse: Callable[[str], T], text: str) -> T:
    """For a flag that is no setting. An error names it."""
    with naming(flag):
        return parse(text)


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def settings_from(flags: Mapping[str, Any]) -> Settings:
    return resolve_settings(flags=given_flags(flags), check=check_carbon_settings)
