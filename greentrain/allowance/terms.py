"""Making an allowance, and reading and changing its terms."""

from __future__ import annotations

import errno
import grp
import os
import shlex
import stat
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from greentrain.allowance import files, layout
from greentrain.allowance.books import Books
from greentrain.allowance.log import prepare_segment
from greentrain.allowance.records import FORMAT, MAX_FIGURE, ZERO, StoredTerms, Vector, place
from greentrain.allowance.types import Terms
from greentrain.core.errors import SettingError, writing
from greentrain.core.io.untrusted_files import DamagedFile
from greentrain.core.units import Amount

_MAX_BYTES = 1 << 14
_NO_GID = 2**32 - 1
_HOW_TO_MAKE = "Make one with `greentrain allowance create {} --budget '100 kWh'`"


def is_allowance(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in layout.TERMS)


def create(folder: Path, terms: Terms, group: str | None = None) -> None:
    """`folder` is new or empty. Its Unix group, or the one named, may draw on the allowance."""
    if is_allowance(folder):
        raise SettingError(
            f"{folder} is an allowance already. Change its budget with `greentrain allowance set`"
        )
    gid = None if group is None else _group_id(group)
    stored = StoredTerms(format=FORMAT, terms=terms, largest=_raised(ZERO, terms.budget))
    with writing(folder):
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise SettingError(f"{folder} is in use. Name a new or an empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        _check_links(folder)
        found = folder.stat()
        gid = found.st_gid if gid is None else gid
        # A folder that all may write stays so. The sticky bit keeps others from the terms.
        others = 0o7 if found.st_mode & stat.S_IWOTH and group is None else 0
        shared = 0o2770 | found.st_mode & 0o5 | others
        files.make_folder(folder.resolve(), gid, shared | stat.S_ISVTX)
        files.make_folder(folder / layout.LOG, gid, shared)
        for name in (layout.RUNS, layout.COPIES):
            files.make_folder(folder / name, gid, shared | stat.S_ISVTX)
        log = folder / layout.LOG
        files.rename(prepare_segment(log, Books(segment=0), log.stat()), layout.segment(folder, 0))
        _write(folder, stored)


def set_budget(folder: Path, budget: tuple[Amount, ...]) -> Terms:
    """Returns the terms from before. Live runs follow at their next renewal."""
    stored, _ = open_terms(folder)
    before = {amount.dimension: amount for amount in stored.terms.budget}
    currency = "".join(amount.currency for amount in budget)
    if currency and "cost" not in before:
        raise SettingError(
            f"{folder} has no budget of money, so its runs' costs are not known. "
            "Make a new allowance for one"
        )
    if (money := before.get("cost")) and currency != money.currency:  # it could not be put back
        raise SettingError(
            f"{folder} counts money in {money.currency}, so its budget must have an amount of "
            f"that, such as '{money}'"
        )
    if os.geteuid() not in (0, (folder / layout.LOG).stat().st_uid):
        maker = files.owner(folder / layout.LOG)
        raise SettingError(f"only user {maker}, who made {folder}, may change its budget")
    is_tighter = any(
        amount.dimension not in before or amount.value < before[amount.dimension].value
        for amount in budget
    )
    changed = replace(
        stored,
        terms=replace(stored.terms, budget=budget),
        largest=_raised(stored.largest, budget),
        lowered=stored.lowered + is_tighter,
    )
    with writing(folder):
        _write(folder, changed)
    return stored.terms


def open_terms(folder: Path) -> tuple[StoredTerms, list[str]]:
    """As `read_terms`, but whatever keeps the folder from being used is a SettingError."""
    try:
        return read_terms(folder)
    except (FileNotFoundError, NotADirectoryError):
        cause = "is not an allowance" if os.path.lexists(folder) else "does not exist"
        hint = _HOW_TO_MAKE.format(shlex.quote(str(folder)))
        raise SettingError(f"{folder} {cause}. {hint}") from None
    except DamagedFile as error:
        raise SettingError(f"{error}. Restore it from a backup, or make a new allowance") from None
    except OSError as error:
        hint = ". Ask its owner to add you to its Unix group" * (error.errno == errno.EACCES)
        raise SettingError(f"cannot read the allowance {folder}: {error.strerror}{hint}") from None


def read_terms(folder: Path) -> tuple[StoredTerms, list[str]]:
    """From the first of their two copies that is intact, with a sentence on the other if not."""
    found: list[StoredTerms] = []
    errors: list[Exception] = []
    for path in (folder / name for name in layout.TERMS):
        try:
            found.append(_checked(files.decode(files.read(path, _MAX_BYTES), StoredTerms), folder))
        except DamagedFile as error:
            errors.insert(0, DamagedFile(f"{files.described(path)} {error}"))
        except OSError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    damaged = (error for error in errors if isinstance(error, DamagedFile))
    return found[0], [f"{error}. `greentrain allowance set` writes it anew." for error in damaged]


def _check_links(folder: Path) -> None:
    first, second = (folder / f".{files.unique_name()}" for _ in range(2))
    first.touch()
    try:
        files.link(first, second)
    except FileExistsError:
        pass  # NFS, if it had to ask twice
    except OSError as error:
        raise SettingError(
            f"cannot make a hard link in {folder}: {error.strerror}. An allowance needs a file "
            "system that has them, such as NFS or Lustre"
        ) from None
    finally:
        files.remove(first)
        files.remove(second)


def _checked(stored: StoredTerms, folder: Path) -> StoredTerms:
    if stored.format > FORMAT:
        raise SettingError(f"{folder} has format {stored.format}. Upgrade greentrain to use it")
    budget = stored.terms.budget
    if not budget or not all(0 < amount.value <= MAX_FIGURE for amount in budget):
        raise DamagedFile("holds no valid budget")
    return stored


def _write(folder: Path, stored: StoredTerms) -> None:
    like = (folder / layout.LOG).stat()
    for name in layout.TERMS:
        draft = folder / f".{files.unique_name()}"
        try:
            files.write_new(draft, files.encode(stored), like)
            with suppress(FileNotFoundError):  # NFS, if it had to ask twice
                files.rename(draft, folder / name)
        finally:
            files.remove(draft)


def _raised(largest: Vector, budget: tuple[Amount, ...]) -> Vector:
    values = {place(amount): amount.value for amount in budget}
    if max(values.values()) > MAX_FIGURE:
        raise SettingError("the budget is too large; the limit is 1e30 joules, grams or seconds")
    return tuple(max(old, values.get(index, 0.0)) for index, old in enumerate(largest))


def _group_id(group: str) -> int:
    try:
        gid = (
            int(group) if group.isdecimal() and int(group) < _NO_GID else grp.getgrnam(group).gr_gid
        )
    except KeyError:
        raise SettingError(f"there is no Unix group {group!r}; `groups` lists yours") from None
    if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
        raise SettingError(f"you are not in the Unix group {group!r}; `groups` lists yours")
    return gid
