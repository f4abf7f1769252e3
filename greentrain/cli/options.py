"""What subcommands share: settings as flags, and the file that `--output` names."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from greentrain.carbon.sources import check_carbon_settings
from greentrain.core.errors import naming, writing
from greentrain.core.io.atomic import write_atomically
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


def write_output(text: str, output: Path | None) -> None:
    """To the file of `--output`, or else to the standard output."""
    content = text.encode(errors="replace")  # a path may not be UTF-8
    if output is None or str(output) == "-":
        click.echo(content, nl=False)
        return
    with writing_to(output):
        if is_replaceable(output):
            write_atomically(output.resolve(), content)
        else:
            output.write_bytes(content)


def is_replaceable(output: Path) -> bool:
    """A pipe or a device is not."""
    return os.path.isfile(output) or not os.path.exists(output)  # noqa: PTH110, PTH113 (never raise)


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    with writing(output):
        yield
    click.echo(f"Wrote {output}", err=True)


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def settings_from(flags: Mapping[str, Any]) -> Settings:
    return resolve_settings(flags=given_flags(flags), check=check_carbon_settings)
