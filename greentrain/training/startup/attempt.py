"""Rank 0's part of a start: choose the run directory, and open the next attempt in it."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from greentrain.agent.ipc.protocol import Earlier
from greentrain.core.errors import SettingError, StartError
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.io.working_folder import ray_experiment
from greentrain.core.processes import own_login_name, still_runs
from greentrain.ledger import layout
from greentrain.ledger.attempts import History, read_history
from greentrain.ledger.reader import STALE_SECONDS, is_live, read_side_file
from greentrain.ledger.records import FORMAT, Header
from greentrain.settings import Settings
from greentrain.settings.resolve import WRAPPED_VARIABLE
from greentrain.sweeps import current_trial, job_arrays
from greentrain.sweeps.tags import with_tags
from greentrain.sweeps.trial import Trial, is_wrapped
from greentrain.training.cluster.scheduler import BatchJob, batch_account, batch_job
from greentrain.training.cluster.world import World
from greentrain.training.default_dirs import default_parent
from greentrain.training.log import inform
from greentrain.training.resume.carryover import Carryover, ResumeRequest, inherit
from greentrain.training.resume.checkpoint_run import FoundRun, find_run
from greentrain.training.resume.kept_settings import names_another_place
from greentrain.training.resume.new_run import has_own_budget, has_same_settings, may_go_on
from greentrain.training.startup import wrapper_turns
from greentrain.training.startup.made_folders import MadeFolders
from greentrain.training.startup.start_lock import StartLock, in_use
from greentrain.version import __version__

# After a restart, the last attempt's agent may still be putting its caps back.
_PREVIOUS_JOB_SECONDS = 8.0
# These come from a wrong `run_dir`. Others, such as a full disk, are no mistake of the user's.
_WRONG_FOLDER = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError)
_WRONG_NAME = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
_default_folders: set[Path] = set()  # a monitor that starts again sets run_dir to one of these


class OpenAttempt(Struct, frozen=True):
    """An attempt whose folder is made and locked, and which has yet to get its first record."""

    run_dir: Path
    header: Header
    settings: Settings  # with those that it keeps of the run's
    earlier: Earlier
    carryover: Carryover
    abandon: Callable[[], None]  # removes what was made for it, unless it holds a record


def open_attempt(
    settings: Settings,
    world: World,
    node: str,
    restarted_run: Path | None,
    resume: ResumeRequest,
    made: MadeFolders,
) -> OpenAttempt:
    """`restarted_run` is the run of the processes that a launcher has just replaced, if any."""
    saved, reopened, found = resume.saved, resume.reopened, None
    if saved and has_own_budget(saved, settings):
        saved = replace(saved, origin=None)
        resume = replace(resume, saved=saved)
    trial = None if is_wrapped() else current_trial()  # the wrapper's whole command is one run
    settings = with_tags(settings, trial.tags() if trial else job_arrays.tags())
    run_dir = settings.run_dir or (reopened.run_dir if reopened else None)
    if trial:
        run_dir = reopened.run_dir if reopened else _trial_run_dir(settings, trial)
    run_dir = run_dir or _default_run_dir(settings, batch_job(), restarted_run, made)
    is_free = settings.run_dir is None and trial is None
    with suppress(OSError):
        is_free = is_free and read_history(run_dir) is None
    if is_free and saved and saved.origin:
        found = find_run(saved.origin, saved.steps, settings)
    attempt = None
    if found and found.home:
        with suppress(StartError):  # another job has gone on with the run, so this one branches off
            attempt = _open(found.home, settings, world, node, resume, found, made)
            _quietly(run_dir.rmdir)
    if attempt is None:
        attempt = _open(run_dir, settings, world, node, resume, found, made)
        attempt = replace(attempt, carryover=replace(attempt.carryover, may_move=is_free))
    if reopened and attempt.run_dir != reopened.run_dir and not settings.quiet:
        inform(f"The checkpoint's run is in {attempt.run_dir}, so recording goes on there.")
    return attempt


def _open(
    run_dir: Path,
    settings: Settings,
    world: World,
    node: str,
    resume: ResumeRequest,
    found: FoundRun | None,
    made: MadeFolders,
) -> OpenAttempt:
    job, wrapped, reopened = batch_job(), bool(os.environ.get(WRAPPED_VARIABLE)), resume.reopened
    is_given = settings.run_dir is not None and not wrapped and run_dir not in _default_folders
    lock, wrapper, history, takes_over, number = None, None, None, False, 1
    with ExitStack() as undo:
        undo.callback(made.remove_empty)
        with _recording_to(run_dir, is_given):
            # Waiting comes before the lock, or it would hold up whoever is waited for.
            wrapper = wrapper_turns.take(run_dir, world)
            history = _settled_history(run_dir)
            made.make(run_dir)
            lock = StartLock(run_dir, node, _PREVIOUS_JOB_SECONDS, waits=wrapper is not None)
            undo.callback(lock.release)
        with _recording_to(run_dir, is_given):
            now = read_history(run_dir)
            if (now and now.snapshots) != (history and history.snapshots):
                history = _settled_history(run_dir)
            # An attempt has one lead node, so it can only be carried on from the same one.
            takes_over = wrapper is not None and wrapper.node == node
            number = max(layout.attempt_numbers(run_dir), default=0) + (not takes_over)
            if reopened and reopened.run_dir == run_dir:  # other nodes' files may still be there
                number = max(reopened.header.attempt, number - 1)
            made.make(layout.attempt_dir(run_dir, number))
        if lock:
            ledger = layout.node_file(run_dir, number, node, layout.LEDGER_SUFFIX)
            before = read_side_file(ledger)
            lock.is_recorded = lambda: read_side_file(ledger) != before
        last = history.header if history else None
        same = last if takes_over else reopened.header if reopened else None
        limit, began = settings.time_limit, same.time if same else time.time()
        header = Header(
            time=time.time(),
            format=FORMAT,
            version=__version__,
            run_id=last.run_id if last else os.urandom(6).hex(),
            name=settings.name or (last.name if last else without_surrogates(run_dir.name)),
            project=settings.project or (last.project if last else None),
            user=settings.user or own_login_name(),
            account=without_surrogates(batch_account()) or (last.account if last else None),
            tags=without_surrogates((last.tags if last else {}) | dict(settings.tags)),
            run_started=last.run_started if last else began,
            attempt=number,
            attempt_id=same.identity if same else os.urandom(8).hex(),
            node="",
            world_size=world.size,
            wrapper=world.wrapper,
            job_id=without_surrogates(job.id),
            restart_count=job.restart_count,
            time_limit=limit.unix_time(began) if limit else job.end_time(),
            first_step=history.steps if history else 0,
            first_tokens=history.tokens if history else 0.0,
            first_samples=history.samples if history else 0.0,
        )
        if not takes_over:
            undo.callback(_quietly, layout.earlier_file(run_dir, number).unlink)
        settings, carryover = inherit(
            settings, run_dir, header, history, resume.saved, found, takes_over
        )
        abandon = undo.pop_all().close
    if not is_given:
        _default_folders.add(run_dir)
    header = replace(header, pue=settings.pue, settings=settings.public())
    earlier = Earlier(history.runs) if history else Earlier()
    if history and history.lead:
        earlier = Earlier(history.runs, history.lead.memory, history.lead.action_counts)
    earlier = replace(earlier, recorded=carryover.earlier.recorded, changes=carryover.changes)
    is_start_up = takes_over and not carryover.done_steps
    if last and is_start_up and names_another_place(header.settings, last.settings):
        runs = {**earlier.runs, header.run_id: carryover.earlier.recorded}
        earlier = replace(earlier, runs=runs, prices_anew=True)
    return OpenAttempt(run_dir, header, settings, earlier, carryover, abandon)


@contextmanager
def _recording_to(run_dir: Path, is_given: bool) -> Iterator[None]:
    """The job can do without a disk: the agent then says so, and keeps the record in memory."""
    try:
        yield
    except OSError as error:
        if is_given and (isinstance(error, _WRONG_FOLDER) or error.errno in _WRONG_NAME):
            raise unusable(run_dir, error) from None


def _quietly(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


def unusable(run_dir: Path, error: OSError) -> SettingError:
    is_file = isinstance(error, FileExistsError | NotADirectoryError)
    cause = "a file is in the way" if is_file and not run_dir.is_dir() else error.strerror
    return SettingError(
        f"run_dir: cannot record to {without_surrogates(str(run_dir))}: {cause}. "
        "Choose a folder that you can write to"
    )


def _trial_run_dir(settings: Settings, trial: Trial) -> Path:
    def may_resume(run_dir: Path) -> bool:
        with suppress(OSError):
            if history := read_history(run_dir):
                return may_go_on(history, settings, is_newest=True)
        return True

    if settings.run_dir:
        return trial.given_folder(settings.run_dir)
    return trial.default_folder(default_parent, may_resume)


def _default_run_dir(
    settings: Settings, job: BatchJob, restarted_run: Path | None, made: MadeFolders | None = None
) -> Path:
    made = MadeFolders() if made is None else made
    history = restarted_run and _settled_history(restarted_run)
    if restarted_run and history and may_go_on(history, settings, is_newest=True):
        return restarted_run
    # Ray Train goes on with an experiment of the same name, after a failure or in a later job.
    experiment = None if settings.standalone else ray_experiment()
    stem = layout.file_stem(settings.name or (experiment.name if experiment else "run"))
    if not experiment:
        if job.id is None:
            started = time.strftime("%Y%m%d-%H%M%S")
            return default_parent(None) / f"{stem}-{started}-{os.urandom(2).hex()}"
        stem += f"-job{layout.file_stem(job.id)}"
    if settings.standalone and job.task is not None:
        stem += f"-task{job.task}"
    parent = default_parent(f"{stem}-1")
    with suppress(OSError):
        for number in count(1):
            run_dir = parent / f"{stem}-{number}"
            is_newest = not (parent / f"{stem}-{number + 1}").exists()
            history = read_history(run_dir)
            requeued = history and (experiment or _was_requeued(history, settings, job))
            if history and requeued and may_go_on(history, settings, is_newest):
                break
            with suppress(FileExistsError):  # another process of the same job may be choosing too
                if made.make(run_dir):
                    break
    return run_dir


def _was_requeued(history: History, settings: Settings, job: BatchJob) -> bool:
    """False for an earlier trial in the same job, whose spending must not be inherited."""
    if job.restart_count is None:
        return history.status == "interrupted" and has_same_settings(history, settings)
    return (history.header.restart_count or 0) < job.restart_count


def _writers(run_dir: Path, history: History) -> list[tuple[str, bool]]:
    """Each node that may still write to the run, and whether its process is known to live."""
    writers = []
    for last in history.snapshots:
        lives = bool(still_runs(last.machine, last.pid, last.born))
        if is_live(last) or (lives and last.status == "running"):  # a suspended agent is silent
            writers.append((last.header.node, lives))
    is_recent = any(time.time() - s.time < STALE_SECONDS for s in history.snapshots)
    for note in wrapper_turns.other_wrappers(run_dir):
        if (lives := bool(still_runs(note.machine, note.pid, note.born))) or is_recent:
            writers.append((note.node, lives))
    return writers


def _settled_history(run_dir: Path) -> History | None:
    """The run's history, once nothing writes to it any more."""
    first = history = read_history(run_dir)
    give_up = time.monotonic() + _PREVIOUS_JOB_SECONDS
    while first and history and (writers := _writers(run_dir, history)):
        if time.monotonic() > give_up:
            # A process on another machine, or in another container, shows life only by writing.
            if history.snapshots == first.snapshots and not any(lives for _, lives in writers):
                break
            raise in_use(run_dir, "still going", writers[0][0])
        time.sleep(0.1)
        history = read_history(run_dir)
    return history
