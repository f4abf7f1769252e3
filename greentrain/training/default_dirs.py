"""Where runs go that were given no `run_dir`: the working folder, or else the next best place."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from greentrain.core.io.system_text import without_surrogates
from greentrain.core.io.working_folder import working_folder
from greentrain.training.log import warn

DEFAULT_PARENT = "greentrain-runs"


def default_parent(resumable: str | None) -> Path:
    """The first writable place. One that holds the run `resumable` wins, even if it is full."""
    places = default_places()
    for place in places:
        if resumable and os.path.isdir(place / resumable):  # noqa: PTH112 (Path's may raise)
            return place
    for place in places:
        if _is_writable(place):
            if place != _in_working_folder():
                warn(
                    "The working folder cannot be written to, so this run is recorded in "
                    f"{without_surrogates(str(place))}. Set run_dir to choose another place."
                )
            return place
    return _in_working_folder() or Path("/", DEFAULT_PARENT)


def _in_working_folder() -> Path | None:
    with suppress(OSError):  # it may have been deleted
        return working_folder() / DEFAULT_PARENT
    return None


def default_places() -> list[Path]:
    places = [here] if (here := _in_working_folder()) else []
    with suppress(RuntimeError):  # a container's user may have no home
        if (home := Path.home()).is_absolute() and os.path.isdir(home):  # noqa: PTH112
            places.append(home / DEFAULT_PARENT)
    for shared in (os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp", "/dev/shm"):
        if shared.startswith("/") and os.path.isdir(shared):  # noqa: PTH112
            places.append(Path(shared, f"{DEFAULT_PARENT}-{os.geteuid()}"))
    return list(filter(_is_safe, places))


def _is_safe(place: Path) -> bool:
    """In a folder that all users share, another may have taken the name."""
    with suppress(OSError):
        return place.name == DEFAULT_PARENT or place.lstat().st_uid == os.geteuid()
    return True


def _is_writable(place: Path) -> bool:
    if place.name != DEFAULT_PARENT:
        with suppress(OSError):
            place.mkdir(0o700)
    probe = (place if os.path.lexists(place) else place.parent) / f".probe-{os.urandom(4).hex()}"
    try:
        probe.write_bytes(b"\n")
    except OSError:
        return False
    finally:
        with suppress(OSError):
            probe.unlink()
    return _is_safe(place)
