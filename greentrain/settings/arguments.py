"""Settings as flags of a user's own argparse program."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from greentrain.settings.declare import parse_switch
from greentrain.settings.resolve import declared_settings, flag_name

if TYPE_CHECKING:
    import argparse

_DESTINATION = "greentrain_"
REPEATABLE = ("budget", "reserve", "tags")


def add_arguments(parser: argparse.ArgumentParser, prefix: str = "") -> None:
    """Add a flag for each setting. `prefix="gt-"` gives `--gt-budget`, to avoid a clash."""
    group = parser.add_argument_group("greentrain")
    for name, declaration in declared_settings().items():
        options: dict[str, Any] = {"metavar": name.upper()}
        if declaration.parse is parse_switch:
            options = {"action": "store_const", "const": True}
        elif name in REPEATABLE:
            options["action"] = "append"
        help_text = declaration.help.replace("%", "%%")
        group.add_argument(
            flag_name(prefix + name), dest=_DESTINATION + name, help=help_text, **options
        )


def given_arguments(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, _DESTINATION + name, None) for name in declared_settings()}
