"""What a person asks of a live run: files in its attempt's folder, numbered in order.

Whoever may write there may ask. The lead takes each file once, and records what came of it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from greentrain.core.errors import SettingError, naming
from greentrain.core.io.untrusted_files import DamagedFile, read_untrusted
from greentrain.core.processes import login_name
from greentrain.ledger import layout
from greentrain.ledger.records import Change
from greentrain.settings import Settings
from greentrain.settings.declare import parse_text, split_items
from greentrain.settings.goal import parse_budgets

CHANGEABLE = ("budget", "deadline", "max_slowdown", "power_limit")
MAX_BYTES = 1 << 14


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    user: str
    stop: bool = False
    settings: dict[str, str | None] = {}  # as typed; None removes one


def submit(run_dir: Path, attempt: int, request: Request, taken: int) -> int:
    """Its number, after those that the run has `taken`, whose files may have been removed.

    A link shows the file whole or not at all, and fails if another has that number.
    """
    draft = layout.attempt_dir(run_dir, attempt) / f".request.{os.urandom(8).hex()}.tmp"
    try:
        draft.write_bytes(msgspec.json.encode(request))
        draft.chmod(0o644)  # the run may be another user's
        for number in count(taken + 1):
            with suppress(FileExistsError):
                os.link(draft, layout.request_file(run_dir, attempt, number))
            if draft.stat().st_nlink > 1:  # NFS may call a link that worked a failure
                break
        return number
    finally:
        with suppress(OSError):
            draft.unlink()


def read_request(path: Path) -> Request:
    """Raises FileNotFoundError if there is none, and OSError or ValueError if it is no request."""
    try:
        content, uid = read_untrusted(path, MAX_BYTES)
    except DamagedFile as error:
        raise ValueError(f"its file {error}") from None
    request = msgspec.json.decode(content, type=Request)
    # The file's owner counts. A container may not know the name, and then has to take its word.
    return replace(request, user=login_name(uid) or parse_text(request.user))


def changes_for(
    request: Request, now: Mapping[str, Any], earlier: Iterable[Change], attempt: int
) -> tuple[Change, ...]:
    """The run's changes once `request` is granted. `now` are its settings with `earlier` made."""
    changes = {change.name: change for change in earlier}
    for name, value in request.settings.items():
        if name not in CHANGEABLE:
            raise SettingError(f"{name!r} cannot be changed while a run is live")
        if name == "budget" and value is not None:
            with naming(name):
                value = _with_other_kinds(value, now.get(name))
        was = changes[name].was if name in changes else now.get(name)
        changes[name] = Change(name, was, value, attempt)
    return tuple(changes.values())


def standing(changes: Iterable[Change], given: Mapping[str, Any]) -> tuple[Change, ...]:
    """A change outlasts a resume, unless the user has since given that setting a new value."""
    return tuple(
        one
        for one in changes
        if one.name in CHANGEABLE and given.get(one.name) in (one.was, one.value)
    )


def with_changes(given: Mapping[str, Any], changes: Iterable[Change]) -> dict[str, Any]:
    changed = {**given, **{change.name: change.value for change in changes}}
    return {name: value for name, value in changed.items() if value is not None}


def changed_settings(settings: Settings, changes: Iterable[Change]) -> Settings:
    """Raises SettingError if they do not go together."""
    given = with_changes(settings.given, changes)
    return settings if given == settings.given else Settings.parse(given)


def _with_other_kinds(budget: str, old: object) -> str:
    """A new budget in kWh leaves one in CO2e as it is."""
    kinds = {amount.dimension for amount in parse_budgets(budget)}
    items = split_items(old, ";") if old is not None else []
    kept = (item for item in items if parse_budgets(item)[0].dimension not in kinds)
    return "; ".join((budget, *kept))
