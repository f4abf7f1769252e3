"""One trial of a sweep: its tags, its folders, and whether it was cut off."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol

import msgspec

from greentrain.core.errors import AllowanceSpentError
from greentrain.ledger import layout
from greentrain.ledger.records import JobState
from greentrain.settings import Settings
from greentrain.settings.resolve import WRAPPED_VARIABLE
from greentrain.sweeps.tags import parameter_tags

Warn = Callable[[str], None]
CLAIM = ".trial"  # in a run directory: a hash of the key of the trial that it belongs to
_CAUSES = {
    "allowance": "The allowance is spent.",
    "budget": "The sweep's budget is spent.",
    "time_limit": "The job's time is up.",
    "pause": "The run has paused.",
    "request": "The run was asked to stop.",
}
_ENDS_SWEEP = ("allowance", "time_limit", "pause")  # the next trial would stop for the same reason


class Run(Protocol):
    """What a trial needs of a Monitor."""

    settings: Settings
    should_stop: bool
    _counters: Any
    _progress: Any
    _trials: list[weakref.ref[Trial]]  # weak, so that a Monitor that nobody stops is collected
    _world: Any  # only `greentrain run` has one, and it prints its own errors

    @property
    def stop_reason(self) -> str | None: ...
    @property
    def steps(self) -> int: ...
    @property
    def live(self) -> JobState | None: ...
    @property
    def run_dir(self) -> Path | None: ...


class RefusedExitError(AllowanceSpentError, SystemExit):
    """If the script does not catch it, it exits as `greentrain run` does, with no traceback."""

    code = 2


class Cut(NamedTuple):
    """Why a trial has no score."""

    reason: str  # a `stop_reason`
    cause: str  # as a sentence
    ends_sweep: bool


def cut_of(run: Run) -> Cut | None:
    """None if the run has done its work, or has had all of its own budget."""
    reason, settings, job = run.stop_reason, run.settings, run.live
    steps, tokens = run.steps, job.tokens if job else 0
    if is_one_run := is_wrapped():  # so its counts include the earlier trials'
        reason = run._progress.session.state.stop if run.should_stop else None
        steps, tokens = run._counters.steps, 0
    work = ((settings.total_steps, steps), (settings.total_tokens, tokens))
    if reason is None or any(total and done >= total for total, done in work):
        return None
    if reason == "budget" and not is_one_run:
        return None
    cause = _CAUSES.get(reason, "The run was stopped.")
    return Cut(reason, cause, is_one_run or reason in _ENDS_SWEEP)


def is_wrapped() -> bool:
    """Under `greentrain run`, the whole sweep is one run with one budget."""
    return bool(os.environ.get(WRAPPED_VARIABLE))


def refusal(error: AllowanceSpentError) -> Cut:
    text = str(error).rstrip(".")
    return Cut("allowance", f"{text[:1].upper()}{text[1:]}.", ends_sweep=True)


@dataclass(eq=False)
class Trial:
    sweep: str
    number: str
    parameters: Mapping[str, object]
    key: str  # the same when the trial is requeued or restored, and for no other trial
    launch: str = ""  # where the key is the same in a later sweep, what tells the two apart
    is_alone: bool = False  # its sweep has no other trial, so a given run_dir is always its own
    shares_run_dir: bool = False  # a given run_dir is known to be the whole sweep's
    stops_sweep: bool = True  # False where other ranks expect every trial to begin
    warn: Warn = print
    on_refusal: Callable[[AllowanceSpentError], object] | None = None  # it may raise another
    _runs: list[Run] = field(default_factory=list)
    _ended: dict[Path | None, Cut | None] = field(default_factory=dict)  # by run directory
    _refusal: Cut | None = None
    _told: Cut | None = None  # by a child process
    _folders: list[Path] = field(default_factory=list)
    _pid: int = field(default_factory=os.getpid)
    _id: str = field(default_factory=lambda: os.urandom(8).hex())

    def __getstate__(self) -> dict[str, Any]:
        """For the processes that a trainer starts, in which the runs then are."""
        return {**vars(self), "parameters": self.tags(), "_runs": [], "on_refusal": None}

    @property
    def is_parents(self) -> bool:
        return self._pid == os.getppid()

    @property
    def was_refused(self) -> bool:
        return self._refusal is not None

    def tell_parent(self) -> None:
        if self.is_parents and (cut := self._own_cut()):
            with suppress(OSError), self._childs_note.open("xb") as note:  # any one rank's will do
                note.write(msgspec.json.encode(cut))

    @property
    def _childs_note(self) -> Path:
        return Path(tempfile.gettempdir(), f"greentrain-trial-{self._id}")

    def tags(self) -> dict[str, str]:
        return parameter_tags({"sweep": self.sweep, "trial": self.number}, self.parameters)

    def has(self, run_dir: Path | None) -> bool:
        return is_wrapped() or self.is_alone or run_dir in self._folders

    def cut(self) -> Cut | None:
        """It is asked inside the frameworks' own code, so it never raises."""
        with suppress(OSError, msgspec.DecodeError):
            self._told = msgspec.json.decode(self._childs_note.read_bytes(), type=Cut)
            self._childs_note.unlink()
        return self._own_cut() or self._told

    def _own_cut(self) -> Cut | None:
        with suppress(Exception):
            cuts = {run.run_dir: cut_of(run) for run in [*self._runs]}  # a later may resume a run
            return self._refusal or next(filter(None, (self._ended | cuts).values()), None)
        return None

    def ending(self, cut: Cut, error: object = None) -> str:
        """The message for a trial that was cut off. `error` is what its script then raised."""
        text = f"{cut.cause} Trial {self.number} did not finish, so it is not scored."
        refusals = (AllowanceSpentError.__name__, RefusedExitError.__name__)  # or a child's
        if error is not None and not any(name in repr(error) for name in refusals):
            text += f" It then raised {error!r:.200}."
        return text

    def note_start(self, run: Run, warn: Warn) -> None:
        self._runs.append(run)
        self._refusal, self.warn = None, warn
        run._trials.append(weakref.ref(self))

    def note_end(self, run: Run) -> None:
        """Keeps only the outcome: a Monitor may hold a model, or go on to other work."""
        with suppress(Exception):
            self._ended[run.run_dir] = cut_of(run)
            self._runs.remove(run)

    def go_on_from(self, earlier: Trial) -> None:
        """Takes over the Monitors that `earlier` left running."""
        for run in earlier._runs:
            self.note_start(run, earlier.warn)

    def note_failed_start(self, error: BaseException, warn: Warn) -> None:
        if isinstance(error, AllowanceSpentError):
            self._refusal, self.warn = refusal(error), warn
            self.tell_parent()
        for folder in self._folders[-1:]:
            with suppress(OSError):
                if [path.name for path in folder.iterdir()] == [CLAIM]:
                    (folder / CLAIM).unlink()
                    folder.rmdir()
        if isinstance(error, AllowanceSpentError) and self.on_refusal and self._pid == os.getpid():
            self.on_refusal(error)

    def given_folder(self, run_dir: Path) -> Path:
        """`run_dir`, or a folder beside it if another trial or run has that one."""
        if self.is_alone:
            return run_dir
        beside = _numbered(Path(f"{run_dir}-trial-{layout.file_stem(self.number)}"))
        is_first = run_dir in self._folders or not self.shares_run_dir
        folder = run_dir if is_first and self._claim(run_dir) else next(filter(self._claim, beside))
        self._folders.append(folder)
        return folder

    def default_folder(
        self, parent_of: Callable[[str], Path], may_resume: Callable[[Path], bool]
    ) -> Path:
        """Each Monitor of the trial has its own, which it finds again if the trial is restored."""
        name = layout.file_stem(f"{self.sweep}-trial-{self.number}")
        unused = (one for one in _numbered(parent_of(name) / name) if one not in self._folders)
        claimed = (one for one in unused if self._claim(one, self.launch))
        self._folders.append(next(filter(may_resume, claimed)))
        return self._folders[-1]

    def _claim(self, folder: Path, launch: str = "") -> bool:
        """Trials that run at once may ask for the same folder, so the claim is made atomically."""
        ours = hashlib.sha256((self.key + launch).encode(errors="replace")).hexdigest().encode()
        with suppress(OSError):  # opening the attempt deals with a folder that cannot be used
            if not (folder / CLAIM).exists():
                if layout.attempt_numbers(folder):
                    return False
                folder.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError), (folder / CLAIM).open("xb") as claim:
                    claim.write(ours)
            return (folder / CLAIM).read_bytes() == ours
        return True


def _numbered(folder: Path) -> Iterator[Path]:
    yield folder
    yield from (Path(f"{folder}-{number}") for number in count(2))


def calling(module: str, function: str) -> Mapping[str, Any] | None:
    """The variables of the framework's function that this thread is in, if it is."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals
        frame = frame.f_back
    return None


def sweep_ending(finished: int, best: str | None) -> str:
    if not finished:
        return "The sweep ends here, with no finished trial."
    trials = f"{finished} finished trial{'s' * (finished != 1)}"
    return f"The sweep ends here, with {trials}{f'; {best}' if best else ''}."
