"""Reading the text files that users bring. Every failure is a SettingError that names the file."""

from __future__ import annotations

import math
import re
import sys
from pathlib import Path
from typing import Any

from greentrain.core.errors import SettingError

MAX_FILE_BYTES = 64 << 20
# What editors and spreadsheets write. Latin-1 keeps the numbers of a file in any other code page.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
# What text from a web page or a word processor brings along, outside any quotes or comment.
_PASTED = {
    r"(?m)^[^#\"'\n]*\xa0": "a no-break space; type a plain one",
    r"(?m)^[^#\"'\n]*[\u2018-\u201e]": "curly quotes; type straight ones",
    r"(?m)^```": "a line of ```; remove it",
    r"\r(?!\n)": "lines that end in CR alone; save it with LF",
}


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The text, with no byte order mark, and with "\\n" for every kind of line ending."""
    from charset_normalizer import from_bytes

    # The library's statistics take a short file with "gCO₂eq" in it for Windows-1252. With a
    # sample of one byte they have no say, and the first encoding that fits the whole file wins.
    match = from_bytes(
        _read_bytes(path, max_bytes),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise SettingError(f"{path} is not a text file. Save it as UTF-8 ('CSV UTF-8' in Excel)")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(
    path: Path, max_bytes: int, example: str, may_be_pipe: bool = False
) -> dict[str, Any]:
    """TOML is always UTF-8. `example` is a line with quoted text, for the error message."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        text = _read_bytes(path, max_bytes, may_be_pipe).decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8; save it in that encoding") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        pasted = next((name for sign, name in _PASTED.items() if re.search(sign, text)), "")
        fix = f"It holds {pasted}" if pasted else f"Text needs quotes, as in {example}"
        raise SettingError(f"{path} is not valid TOML: {error}. {fix}") from None


def _read_bytes(path: Path, max_bytes: int, may_be_pipe: bool = False) -> bytes:
    try:
        if not may_be_pipe and not path.is_file() and path.exists():
            raise SettingError(f"{path} is not a file")
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise SettingError(f"{path} is over {limit}. Keep only the lines you need")
    return content
