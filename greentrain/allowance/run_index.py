"""The run directories of all runs that ever drew on an allowance. No reservation reads them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from greentrain.allowance import files, layout
from greentrain.core.io.untrusted_files import DamagedFile

_MAX_BYTES = 1 << 15


def add_run(folder: Path, run_dir: str) -> bool:
    """Whether it is on record now."""
    runs = folder / layout.RUNS
    path = runs / sha256(os.fsencode(run_dir)).hexdigest()[:24]
    draft = runs / f".{files.unique_name()}"
    try:
        files.write_new(draft, files.encode(run_dir), runs.stat())
        with suppress(FileExistsError):
            files.link(draft, path)
    except OSError:
        return False
    finally:
        files.remove(draft)
    return True


def run_dirs(folder: Path, problems: list[str] | None = None) -> Iterator[Path]:
    """Each once, in no order. A sentence on each damaged record is added to `problems`."""
    with suppress(OSError), os.scandir(folder / layout.RUNS) as found:
        for path in (Path(item.path) for item in found if not item.name.startswith(".")):
            try:
                run_dir = files.decode(files.read(path, _MAX_BYTES), str)
                if "\0" in run_dir or path.name != sha256(os.fsencode(run_dir)).hexdigest()[:24]:
                    raise DamagedFile("is out of place")
            except (DamagedFile, OSError, UnicodeError) as error:
                if problems is not None:
                    fault = error if isinstance(error, DamagedFile) else "cannot be read"
                    problems.append(f"{files.described(path)} {fault}; it was left out.")
            else:
                yield Path(run_dir)
