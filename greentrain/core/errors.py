"""The errors that greentrain raises on purpose. Each message names a cause and a fix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class GreentrainError(Exception):
    """Base of the errors below. The command line prints the message and exits with 2."""


class SettingError(GreentrainError, ValueError):
    """A setting, or a file that one names, cannot be used."""


class StartError(GreentrainError, RuntimeError):
    """Monitoring cannot start as asked. Never raised once training has begun."""


class AllowanceSpentError(StartError):
    """The run's allowance has too little left to start it. The message says who used it."""


class LedgerError(GreentrainError, ValueError):
    """A folder is not a run directory that this version can read."""


_START_ERRORS = (SettingError, AllowanceSpentError, StartError)


def kind_of(error: GreentrainError) -> str:
    """For another process, which raises `error_class` of it."""
    return next((kind for kind in _START_ERRORS if isinstance(error, kind)), StartError).__name__


def error_class(kind: str) -> type[GreentrainError] | None:
    return next((one for one in _START_ERRORS if one.__name__ == kind), None)


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """A SettingError from inside gets `origin`, such as a flag or a file, before its message."""
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{origin}: {error}") from None


@contextmanager
def writing(path: object) -> Iterator[None]:
    """A failure to write to a place that the user named becomes a SettingError."""
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except OSError as error:
        raise SettingError(f"cannot write {path}: {error.strerror}") from None


def closest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """Up to three candidates that `word` may be a misspelling of, best first."""
    from difflib import get_close_matches

    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    matches = get_close_matches(word[:100].casefold(), by_folded, n=3, cutoff=cutoff)
    return [by_folded[match] for match in matches]


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence with a leading space to append to an error, or nothing."""
    matches = closest(word, candidates)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""
