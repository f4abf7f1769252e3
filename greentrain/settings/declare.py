"""How a setting is declared, and the parsers that several settings share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import field, fields
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.formatting import is_printable
from greentrain.core.units import split_quantity

T = TypeVar("T")
MAX_TEXT_LENGTH = 200
_PASTED_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")


class Declaration(NamedTuple):
    parse: Callable[[object], object]  # takes text from any route, or a Python or TOML value
    help: str
    private: bool  # may hold a secret, so it is kept out of the ledger


def setting(default: T, parse: Callable[[object], T], help: str, *, private: bool = False) -> T:
    return field(default=default, metadata={"setting": Declaration(parse, help, private)})


@cache
def declarations(kind: type) -> dict[str, Declaration]:
    """Of a dataclass whose fields were made by `setting`, by name."""
    return {item.name: item.metadata["setting"] for item in fields(kind) if item.metadata}


def quantity(
    units: tuple[str, ...], lowest: float, highest: float, expected: str
) -> Callable[[object], float]:
    """A parser of a number in a range, with no unit or one of these lower-case spellings."""

    def parse(value: object) -> float:
        number, unit = split_quantity(value)
        if unit.lower().replace(" ", "") not in ("", *units) or not lowest <= number <= highest:
            raise SettingError(f"{value!r} should be {expected}")
        return number

    return parse


def one_of(*choices: T) -> Callable[[object], T]:
    def parse(value: object) -> T:
        word = str(value).strip().lower()
        for choice in choices:
            if word == choice:
                return choice
        names = [str(choice) for choice in choices]
        raise SettingError(
            f"{value!r} is not one of {', '.join(names)}.{did_you_mean(word, names)}"
        )

    return parse


def parse_text(value: object) -> str:
    text = _PASTED_SPACE.sub(" ", str(value)).strip()
    if not text or len(text) > MAX_TEXT_LENGTH or not is_printable(text):
        raise SettingError(f"should be one line of 1 to {MAX_TEXT_LENGTH} printable characters")
    return text


def parse_path(value: object) -> Path:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise SettingError(f"{value!r} is not a path")
    try:
        return Path(value).expanduser().absolute()
    except RuntimeError:
        raise SettingError(f"the home directory in {value!r} is unknown") from None
    except OSError:
        raise SettingError(f"the working folder is gone, so give {value!r} in full") from None


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in {"true", "yes", "on", "1", "false", "no", "off", "0"}:
        raise SettingError(f"{value!r} should be true or false")
    return word in {"true", "yes", "on", "1"}


def split_items(value: object, separators: str = ",; ") -> list[str]:
    """The items of a list, or of text joined by any of `separators`."""
    parts: Iterable[object] = value if isinstance(value, list) else [value]
    items = (item for part in parts for item in re.split(f"[{separators}]", str(part)))
    return [item.strip() for item in items if item.strip()]
