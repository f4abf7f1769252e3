"""Reading `greentrain.toml`."""

from __future__ import annotations

import os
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
    from greentrain.core.io.text_files import read_toml

    table = read_toml(path, MAX_FILE_BYTES, 'budget = "50 kWh"', may_be_pipe=True)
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
