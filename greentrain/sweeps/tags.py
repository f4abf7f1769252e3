"""A trial's parameters as tags. They come from a framework, so none may fail a start."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Number

from greentrain.settings import Settings
from greentrain.settings.declare import MAX_TEXT_LENGTH
from greentrain.settings.run import MAX_TAGS

# A sweep's configuration may hold credentials, and tags go into reports and metrics.
_SECRET_NAME = re.compile(r"passw|secret|credential|(token|key|auth)$", re.IGNORECASE)


def parameter_tags(first: Mapping[str, str], parameters: Mapping[str, object]) -> dict[str, str]:
    tags = {name: _text(value) for name, value in first.items()}
    for name, value in _flat(parameters, ""):
        if name and not _SECRET_NAME.search(name) and "://" not in value:
            tags.setdefault(name, value)
    return tags


def shown_parameters(parameters: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={text}" for name, text in parameter_tags({}, parameters).items())


def with_tags(settings: Settings, tags: Mapping[str, str]) -> Settings:
    """The user's own win."""
    if not tags:
        return settings
    own = dict(settings.tags)
    more = ((name, text) for name, text in tags.items() if name not in own)
    added = dict(islice(more, MAX_TAGS - len(own)))
    return Settings.parse({**settings.given, "tags": own | added})


def _flat(parameters: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in parameters.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is None or isinstance(value, str | Number):
            yield _text(f"{prefix}{name}"), _text(value)


def _text(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(c if c.isprintable() else " " for c in text[:MAX_TEXT_LENGTH]).strip()
