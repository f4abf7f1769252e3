"""One order for all claims, on a file system with no locks and with caches that may be stale.

A claim takes the next number of the log by a hard link, which the server grants to one writer. A
writer that is refused reads what took the number and tries the next. So whoever gets a number has
read all before it, whatever a listing said.

The log is cut into segments, each of which opens with the books so far, and old ones are deleted.
A writer that has stalled must not fill a deleted number again. So all is drafted in a segment's own
`drafts` folder, including the next segment, and that folder is deleted first.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from greentrain.allowance import files, layout
from greentrain.allowance.books import Books
from greentrain.allowance.records import Claim, Entry, StoredTerms
from greentrain.core.io.untrusted_files import DamagedFile

SEGMENT_ENTRIES = 32  # a reader opens half as many files, and each segment rewrites the books
KEPT_SEGMENTS = 4
MAX_ENTRY_BYTES = 1 << 15
MAX_BOOKS_BYTES = 1 << 26
_PATIENCE_SECONDS = 70.0  # NFS may cache for 60 s that a name does not exist
_MAX_REPORTED = 10
_MAX_TRIES = 1000
_MAX_SKIPPED = 2  # if new segments fail too, the fault is not theirs
_STRAY = "is no part of the log"
_UNUSABLE = (errno.ENOENT, errno.ESTALE, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ELOOP)


def prepare_segment(within: Path, books: Books, like: os.stat_result) -> Path:
    """A folder that opens with `books`, to be renamed into place."""
    draft = within / f".{files.unique_name()}"
    for path in (draft, draft / layout.DRAFTS):  # not sticky, so that anyone can clear them away
        files.make_folder(path, like.st_gid, like.st_mode & 0o2777)
    files.write_new(draft / layout.BOOKS, files.encode(books), like)
    return draft


class Log:
    """The books as they are now, or as they were a moment ago. OSError means: out of sight."""

    def __init__(
        self, folder: Path, stored: StoredTerms, clock: Callable[[], float] = time.time
    ) -> None:
        self._folder, self._stored, self._clock = folder, stored, clock
        self._root = folder / layout.LOG
        self.books = Books(segment=0)
        self._seen: set[int] = set()  # the entries of the books' segment that they include
        self._load()

    def append(self, claim: Claim) -> None:
        self.enter(claim)
        self.books.apply(claim, self._stored.terms)

    def enter(self, claim: Claim) -> None:
        """Give the claim its number. The books then hold all before it, and not yet the claim."""
        like = self._root.stat()
        failures: dict[int, int] = {}
        skipped = 0
        for _ in range(_MAX_TRIES):
            number = self.books.segment
            try:
                if self._link(claim, like):
                    return
                self._begin_next(layout.segment(self._folder, number) / layout.DRAFTS, like)
            except OSError as error:
                if error.errno not in _UNUSABLE or skipped > _MAX_SKIPPED:
                    raise
                # Usually the segment is old. If fresh looks still find no later one, it is broken.
                files.refresh(self._root)
                self._load()
                failures[number] = failures.get(number, 0) + 1
                if failures[number] > 2 and self.books.segment == number:
                    self._note(layout.segment(self._folder, number), "cannot be written")
                    self._begin_next(self._root, like)
                    skipped += 1
        raise OSError(errno.EBUSY, "its log takes no entry")

    def refresh(self) -> None:
        """Read the books again, past this client's caches."""
        files.refresh(self._root)
        self._load()
        with suppress(OSError):
            files.refresh(layout.segment(self._folder, self.books.segment))
        self._load()

    def keep_copy(self) -> None:
        """The books outlive damage to all files of the users who came later."""
        copies = self._folder / layout.COPIES
        draft = copies / f".{files.unique_name()}"
        try:
            with suppress(OSError):
                files.write_new(draft, files.encode(self.books), self._root.stat())
                files.rename(draft, copies / str(os.geteuid()))
        finally:
            files.remove(draft)

    def _load(self) -> None:
        listed = files.names(self._root)
        numbers = layout.numbers(listed)
        faults: list[tuple[Path, str]] = []
        books = next(self._openings(numbers, faults), None)
        if books is None:  # the listing is so old that all of it is gone, or all is damaged
            with suppress(OSError):
                files.refresh(self._root)
            if layout.numbers(files.names(self._root)) != numbers:
                return self._load()
            books = max(self._copies(), key=lambda copy: copy.segment, default=Books(segment=0))
            faults.append((self._root, "has no intact books, so some spending may be missing"))
            # Go on from the oldest segment that is left.
            books.segment = min((n for n in numbers if n >= books.segment), default=books.segment)
        self.books = books
        self._read_segment()
        while self.books.segment + 1 in numbers:
            self.books.segment += 1
            self._read_segment()
        for path, fault in faults[-_MAX_REPORTED:]:
            self._note(path, fault)
        self._note_strays(self._root, listed, set(map(str, numbers)))
        return None

    def _openings(self, numbers: list[int], faults: list[tuple[Path, str]]) -> Iterator[Books]:
        for number in reversed(numbers):
            path = layout.segment(self._folder, number) / layout.BOOKS
            try:
                books = self._read_books(path)
                if books.segment != number or path.parent.is_symlink():
                    raise DamagedFile("is out of place")
                yield books
            except DamagedFile as error:
                faults.append((path, str(error)))
            except OSError as error:
                if error.errno not in _UNUSABLE:
                    raise
                faults.append((path.parent, _STRAY))

    def _copies(self) -> Iterator[Books]:
        with suppress(OSError):
            for name in files.names(self._folder / layout.COPIES):
                with suppress(OSError, DamagedFile):
                    yield self._read_books(self._folder / layout.COPIES / name)

    def _read_books(self, path: Path) -> Books:
        books = files.decode(files.read(path, MAX_BOOKS_BYTES), Books)
        if any(map(self._stored.is_absurd_sum, (books.reserved(), *map(books.total, books.spent)))):
            raise DamagedFile("holds figures that no runs can have")
        return books

    def _read_segment(self) -> None:
        self._seen = set()
        folder = layout.segment(self._folder, self.books.segment)
        try:
            listed = files.names(folder)
            numbers = [number for number in layout.numbers(listed) if number < SEGMENT_ENTRIES]
            for number in numbers:
                with suppress(FileNotFoundError):
                    self._read_entry(folder, number)
            self._note_strays(folder, listed, {layout.BOOKS, layout.DRAFTS, *map(str, numbers)})
        except OSError as error:
            if error.errno not in _UNUSABLE:
                raise
            files.names(self._root)  # which fails if the fault is not the segment's

    def _read_entry(self, folder: Path, number: int, own: bytes = b"") -> bool:
        """Book it, unless it is `own`. Returns whether it is."""
        path = folder / str(number)
        try:
            content = files.read(path, MAX_ENTRY_BYTES)
            if own and content == own:
                return True
            entry = files.decode(content, Entry)
            claim = entry.claim
            if entry.segment != self.books.segment:
                raise DamagedFile("is out of place")
            if self._stored.is_absurd(claim, self.books.claims.get(claim.holder.id)):
                raise DamagedFile("holds figures that no run can have")
            self.books.apply(claim, self._stored.terms)
        except DamagedFile as error:
            self._note(path, str(error))
        self._seen.add(number)
        return False

    def _link(self, claim: Claim, like: os.stat_result) -> bool:
        """False if the segment is full."""
        if not (free := [n for n in range(SEGMENT_ENTRIES) if n not in self._seen]):
            return False
        folder = layout.segment(self._folder, self.books.segment)
        draft = folder / layout.DRAFTS / files.unique_name()
        content = files.encode(Entry(self.books.segment, claim))
        try:
            files.names(folder / layout.DRAFTS)  # refuses a link that leads elsewhere
            files.write_new(draft, content, like)
            for number in free:
                try:
                    files.link(draft, folder / str(number))
                except FileExistsError:
                    if not self._await_entry(folder, number, content):
                        continue
                self._seen.add(number)
                # Before a later entry there is no place: that gap was a deleted file's.
                if number == max(self._seen):
                    return True
            return False
        finally:
            files.remove(draft)

    def _await_entry(self, folder: Path, number: int, own: bytes) -> bool:
        """The server has said that it exists, though this client may not see it yet."""
        waited, pause = 0.0, 0.001
        while waited < _PATIENCE_SECONDS:
            with suppress(FileNotFoundError):
                return self._read_entry(folder, number, own)
            files.refresh(folder / layout.DRAFTS)  # which fails if the segment is being deleted
            files.refresh(folder)
            time.sleep(pause)
            waited, pause = waited + pause, min(2 * pause, 1.0)
        raise OSError(errno.ETIMEDOUT, "its newest entry does not become visible")

    def _begin_next(self, within: Path, like: os.stat_result) -> None:
        number = self.books.segment + 1
        if number not in layout.numbers(files.names(self._root)):
            self.books.segment = number
            self.books.trim(self._clock())
            draft = prepare_segment(within, self.books, like)
            try:
                files.rename(draft, layout.segment(self._folder, number))
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, *_UNUSABLE):
                    raise
                files.remove(draft)
                files.refresh(self._root)
            else:
                self.keep_copy()
                self._delete_before(number + 1 - KEPT_SEGMENTS)
        self._load()

    def _delete_before(self, kept: int) -> None:
        for number in layout.numbers(files.names(self._root)):
            folder = layout.segment(self._folder, number)
            if number >= kept:
                return
            is_closed = folder.is_symlink() or files.remove(folder / layout.DRAFTS)
            if not is_closed and number >= kept - KEPT_SEGMENTS:
                return  # someone is drafting there, and may yet put the next one back
            files.remove(folder)

    def _note_strays(self, folder: Path, listed: list[str], known: set[str]) -> None:
        strays = (name for name in listed if name not in known and not name.startswith("."))
        for name in islice(strays, _MAX_REPORTED):
            self._note(folder / name, _STRAY)

    def _note(self, path: Path, fault: str) -> None:
        self.books.note(self._clock(), f"{files.described(path)} {fault}; it was left out.")
