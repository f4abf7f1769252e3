"""What a comparison needs of one run. A run leaves it beside its ledger, so that thousands of runs
can be compared without reading theirs. It is used only while the ledger is as it was.
"""

from __future__ import annotations

import math
import os
from array import array
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from zlib import crc32

import msgspec
from msgspec import Struct

from greentrain.core.io.atomic import write_atomically
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.io.untrusted_files import read_untrusted
from greentrain.ledger import layout
from greentrain.ledger.overlap import Metering
from greentrain.ledger.records import MeterKind, Status
from greentrain.report.analysis.run import RunAnalysis
from greentrain.report.analysis.work import Repeat
from greentrain.report.model import IntensityUse, LossCurve, LossPoint, Share
from greentrain.version import __version__

FILE_NAME = "summary.json"  # in the last attempt's folder
# Raise it when a field or the way to a figure changes between two releases.
_FORMAT = 1
_MAX_BYTES = 64 << 20
_TAIL_BYTES = 64  # holds the checksum of a file's last line
_COLUMNS = 5


class BestLosses(Struct, frozen=True):
    """Each point of a curve that was a new best, since no other can be the first to reach a loss.

    They are packed, because a point costs 40 bytes here and 250 as an object.
    """

    packed: bytes

    @classmethod
    def of(cls, curve: LossCurve | None) -> BestLosses | None:
        if curve is None:
            return None
        values, best = array("d"), math.inf
        for p in curve.points:
            if p.smoothed is not None and p.smoothed < best:
                best = p.smoothed
                spent = (math.nan if x is None else x for x in (p.facility_joules, p.grams))
                values.extend((best, p.step, p.seconds, *spent))
        return cls(values.tobytes())

    @property
    def best(self) -> float | None:
        return array("d", self.packed)[-_COLUMNS] if self.packed else None

    def first_at(self, target: float) -> LossPoint | None:
        """The first at or below `target`."""
        values = array("d", self.packed)
        for at in range(0, len(values), _COLUMNS):
            if values[at] <= target:
                loss, step, seconds, joules, grams = values[at : at + _COLUMNS]
                return LossPoint(
                    step=int(step),
                    loss=loss,
                    smoothed=loss,
                    seconds=seconds,
                    it_joules=None,
                    facility_joules=None if math.isnan(joules) else joules,
                    grams=None if math.isnan(grams) else grams,
                )
        return None


class OwnAttempt(Struct, frozen=True):
    """One that has a ledger in the run's folder."""

    number: int
    nodes: dict[str, Metering]  # what each read, in the order in which they count it
    user: str | None = None
    account: str | None = None


class RunSummary(Struct, frozen=True, kw_only=True):
    name: str
    project: str | None
    user: str | None
    account: str | None
    tags: dict[str, str]
    allowance: str | None  # its folder
    run_id: str
    version: str
    status: Status
    has_failed: bool  # it was interrupted, and nobody had asked for that
    is_finished: bool  # it has done all its steps
    steps_counted: bool
    basis: str
    covers: str | None
    joules_per_token: float | None
    joules_per_sample: float | None
    carried_seconds: float | None
    shares: list[Share]
    # By the id of each attempt that has a ledger here:
    attempts: dict[str, OwnAttempt]
    repeats: dict[str, list[Repeat]]
    meters: list[MeterKind]  # the kinds, without figures
    sources: list[IntensityUse]
    training_loss: BestLosses | None
    eval_loss: BestLosses | None


def summarise(run: RunAnalysis) -> RunSummary:
    report, part = run.report, run.report.coverage
    meters = (*report.devices, *report.host_meters)
    return RunSummary(
        name=report.name,
        project=report.project,
        user=report.user,
        account=report.account,
        tags=report.tags,
        allowance=report.allowance.folder if report.allowance else _named_allowance(run),
        run_id=report.run_id,
        version=report.version,
        status=report.status,
        has_failed=report.status == "interrupted" and not (report.stop or report.resume_time),
        is_finished=report.total_steps is not None and report.steps >= report.total_steps,
        steps_counted=report.steps_counted,
        basis=report.energy.facility_basis,
        covers=part.label if part and part.covered_ranks < part.ranks else None,
        joules_per_token=report.throughput.joules_per_token,
        joules_per_sample=report.throughput.joules_per_sample,
        carried_seconds=report.carried.seconds if report.carried else None,
        shares=report.shares,
        attempts={a.id: OwnAttempt(a.number, a.meterings, a.user, a.account) for a in run.attempts},
        repeats=run.repeats,
        meters=list(dict.fromkeys(MeterKind(m.covers, m.method, m.name, m.source) for m in meters)),
        sources=report.emissions.sources,
        training_loss=BestLosses.of(report.training_loss),
        eval_loss=BestLosses.of(report.eval_loss),
    )


def _named_allowance(run: RunAnalysis) -> str | None:
    """For a run that ended before it had seen it. A relative path would lead elsewhere now."""
    folder = str(run.as_run.given.get("allowance") or "")
    return folder if Path(folder).is_absolute() else None


class SummaryFile:
    """Notes the state of the run's ledgers. To store a summary, make it before they are read."""

    def __init__(self, run_dir: Path, cache: Path | None = None) -> None:
        """With a `cache` folder, it is also looked for there, and written only there."""
        self._paths: list[Path] = []
        self._state = _FORMAT
        with suppress(OSError):
            folders = [layout.attempt_dir(run_dir, n) for n in layout.attempt_numbers(run_dir)]
            for folder in folders:
                for text in _file_ends(folder):
                    self._state = crc32(text, self._state)
            self._paths = [folder / FILE_NAME for folder in folders[-1:]]
            if cache and folders:
                name = sha256(os.fsencode(os.path.realpath(run_dir))).hexdigest()[:32]
                self._paths.append(cache / f"{name}.json")

    def read(self) -> RunSummary | None:
        for path in self._paths:
            with suppress(OSError, ValueError, msgspec.MsgspecError):
                stored = msgspec.json.decode(read_untrusted(path, _MAX_BYTES).content, type=_Sealed)
                if (stored.version, stored.crc) == (
                    __version__,
                    crc32(stored.summary, self._state),
                ):
                    return msgspec.json.decode(stored.summary, type=RunSummary)
        return None

    def store(self, run: RunAnalysis) -> RunSummary:
        """It only saves time, so a failure is none of the run's concern.

        Nothing is kept of a ledger that was not read whole: the file system may recover.
        """
        summary = summarise(run)
        is_whole = not (run.unreadable_files or any(one.damaged_lines for one in run.attempts))
        if self._paths and is_whole and summary.status != "running":
            body = msgspec.json.encode(without_surrogates(msgspec.to_builtins(summary)))
            sealed = _Sealed(crc32(body, self._state), msgspec.Raw(body))
            with suppress(OSError):
                write_atomically(self._paths[-1], msgspec.json.encode(sealed))
        return summary


class _Sealed(Struct):
    crc: int  # of the summary and of the ledgers' state
    summary: msgspec.Raw
    version: str = __version__  # another may reach other figures from the same ledgers


def _file_ends(folder: Path) -> Iterator[bytes]:
    """Ledgers only grow, and each line ends in its checksum. Times would not survive a copy."""
    for path in sorted(filter(Path.is_file, folder.iterdir())):  # opening a FIFO would hang
        if path.suffix in (".json", layout.LEDGER_SUFFIX) and path.name != FILE_NAME:
            with path.open("rb", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _TAIL_BYTES))
                yield os.fsencode(f"{folder.name}/{path.name} {size} ") + file.read(_TAIL_BYTES)
