"""Reading `greentrain.toml`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from greentrain.core.errors import SettingError

FILE_NAME = "greentrain.toml"
FILE_VARIABLE = "GREENTRAIN_CONFIG"
MAX_FILE_BYTES = 1 << 20


def read_settings_file(environ: Mapping[str, str]) -> tuple[str, dict[str, object]]:
    """The file's name and keys: the one that GREENTRAIN_CONFIG names, or the working folder's."""
    named = environ.get(FILE_VARIABLE, "").strip()
    # Unlike Path's, these two do not raise for an unknown user or a folder that is closed to us.
    path = Path(os.path.expanduser(named or FILE_NAME))  # noqa: PTH111
    if not named and not os.path.isfile(path):  # noqa: PTH113
        return FILE_NAME, {}
    table = _parse(path)
    if isinstance(nested := table.get("greentrain"), dict):
        del table["greentrain"]
        table |= nested
    values = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if "cap_command" in values and not named:
        raise SettingError(
            f"{path} sets cap_command, but a file that is merely found in the working directory "
            f"may not run commands. If you trust it, set {FILE_VARIABLE}={path}"
        )
    return str(path), values


def _parse(path: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise SettingError(f"{path} is over 1 MiB, so it cannot be a settings file")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise SettingError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8; save it in that encoding") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingError(
            f'{path} is not valid TOML: {error}. Text needs quotes, as in budget = "50 kWh"'
        ) from None
