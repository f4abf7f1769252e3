"""Finding a site's profile, and the settings that follow from it."""

from __future__ import annotations

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.io.text_files import read_toml
from greentrain.sites.profile import Site, build_site

SITES_VARIABLE = "GREENTRAIN_SITES_DIR"
MAX_PROFILE_BYTES = 1 << 16


def site_names() -> list[str]:
    return sorted(_profiles())


def load_site(name: str) -> Site:
    """`name` is a known profile, or the path of a TOML file."""
    name = name.strip()
    if _is_path(name):
        # Unlike Path's, these two do not raise for an unknown user or a closed folder.
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        if not os.path.isfile(path):  # noqa: PTH113
            raise SettingError(f"the site profile {path} must be an existing file")
        name = path.stem
    elif name.lower() in (profiles := _profiles()):
        name, path = name.lower(), profiles[name.lower()]
    else:
        raise SettingError(
            f"{name!r} is not a known site.{did_you_mean(name, profiles)} "
            f"Choose from {', '.join(sorted(profiles))}, or give the path of a .toml profile"
        )
    return build_site(name, Path(str(path)), read_toml(path, MAX_PROFILE_BYTES, 'gpu = "a100"'))


def site_settings(name: str, *, explicit: bool = False) -> dict[str, object]:
    """Defaults for the settings, which every route overrides.

    `explicit` says that the user named this site, and not a file that was merely found in the
    working directory. Only then may a profile given by its path bring a command of its own.
    """
    site = load_site(name)
    has_own_command = " " in (site.cap_command or "")  # the setting takes one word only as a preset
    if has_own_command and _is_path(name.strip()) and not explicit:
        raise SettingError(
            f"{site.path} sets a cap_command of its own, which runs only if you name the profile "
            f"yourself. If you trust it, set GREENTRAIN_SITE={site.path}"
        )
    keys = ("pue", "intensity", "region", "price", "cap_command")
    return {key: value for key in keys if (value := getattr(site, key)) is not None}


def _is_path(name: str) -> bool:
    return os.sep in name or name.lower().endswith(".toml")


def _profiles() -> dict[str, Any]:
    """The user's folders, of which the first wins, override the built-in profiles."""
    named = filter(None, os.environ.get(SITES_VARIABLE, "").split(os.pathsep))
    built_in = (files("greentrain.sites") / "profiles").iterdir()  # perhaps in a zip file
    profiles = {item.name.removesuffix(".toml"): item for item in built_in}
    for folder in reversed(list(named)):
        try:
            paths = list(Path(folder).expanduser().iterdir())
        except (OSError, RuntimeError):
            raise SettingError(f"{SITES_VARIABLE}: {folder} is not a readable folder") from None
        profiles |= {path.stem.lower(): path for path in paths if path.suffix.lower() == ".toml"}
    return profiles
