"""Turns the detector's stalls into records, and into what the user is told."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import RankGroup
from greentrain.agent.lead.job_totals import JobTotals
from greentrain.agent.lead.standstill import Located, is_fully_seen, job_groups, ranks_behind
from greentrain.agent.notices import Notices
from greentrain.control.types import Notice, StallSpan
from greentrain.core.formatting import format_duration, format_power, listed, number_ranges
from greentrain.ledger import layout
from greentrain.ledger.records import Stall

_LOGGED_GROUPS, _LOGGED_FRAMES, _LOGGED_RANGES = 4, 5, 8
_KEPT_STALLS = 64


class StallLog:
    """Owns the stall that lasts now. It names the ranks once every node has looked at its own."""

    def __init__(
        self, run_dir: Path, attempt: int, record: Callable[[Stall], None], notices: Notices
    ) -> None:
        self.stall: Stall | None = None
        self.overview = ""  # of all ranks, for the run directory
        self._run_dir, self._attempt = run_dir, attempt
        self._record, self._notices = record, notices
        self._ended: dict[float, Stall] = {}

    def note(
        self,
        now: float,
        news: Iterable[StallSpan],
        totals: JobTotals,
        progress: Callable[[int], int],
    ) -> None:
        """`progress` turns a rank's count of steps into the run's."""
        for span in news:
            if self.stall and self.stall.aborted:
                return  # some nodes may have acted on it
            if span.recurs:
                self._withdraw(now, span)
            elif self.stall is None:
                self._begin(now, span, totals)
            elif span.end is not None:
                self._end(replace(self.stall, time=now, end=span.end), span.end, span.has_stepped)
            elif span.aborts:
                self._name_ranks(now, self.stall, totals, progress)
                self._write(replace(self.stall, time=now, aborted=True))
                self._say(
                    f"Ending the job, which has been stalled for {_lasted(self.stall, now)}, "
                    "because on_stall is 'abort'."
                )
        if self.stall and is_fully_seen(totals.nodes.values()):
            self._name_ranks(now, self.stall, totals, progress)

    def _begin(self, now: float, span: StallSpan, totals: JobTotals) -> None:
        self._write(stall := Stall(time=now, start=round(span.start, 3), step=span.step))
        watts = totals.watts.it_joules
        self._say(
            f"The job has stalled: no step has ended in the {_lasted(stall, now)} since step "
            f"{span.step:,}, and one usually takes {format_duration(span.usual_seconds)}."
            + (f" It still draws {format_power(watts)}." if watts else "")
        )

    def _name_ranks(
        self, now: float, stall: Stall, totals: JobTotals, progress: Callable[[int], int]
    ) -> None:
        if stall.stacks:
            return
        located = job_groups(totals.nodes.values())
        behind = ranks_behind([group for group, _ in located])
        names = number_ranges(behind, _LOGGED_RANGES)
        if behind:
            opening = (
                f"Rank {names} is behind." if len(behind) == 1 else f"Ranks {names} are behind."
            )
        else:
            located.sort(key=lambda pair: -len(pair[0].ranks))
            is_alone = sum(len(group.ranks) for group, _ in located) == 1
            opening = "This is where it stands." if is_alone else "No rank stands out."
        folder = layout.stall_dir(self._run_dir, self._attempt, stall.step)
        self.overview = "\n".join([opening, *_described(located, progress), ""])
        # The log ends with the largest group, which the others are to be compared with.
        rest = sorted(located[_LOGGED_GROUPS - 1 :], key=lambda pair: len(pair[0].ranks))
        lines = _described([*located[: _LOGGED_GROUPS - 1], *rest[-1:]], progress, is_brief=True)
        self._say("\n".join([opening, *lines, f"  All stacks are in {folder}"]))
        place = _place(located[0][0]) if located else ""
        stacks = str(folder.relative_to(self._run_dir))
        self._write(replace(stall, time=now, ranks_behind=names, place=place, stacks=stacks))

    def _end(self, stall: Stall, end: float, has_stepped: bool) -> None:
        self._write(stall)
        self._ended = dict([*self._ended.items(), (stall.start, stall)][-_KEPT_STALLS:])
        news = "Steps have resumed" if has_stepped else "The job is no longer stuck"
        self._say(f"{news}, after a stall of {_lasted(stall, end)}.")

    def _withdraw(self, now: float, span: StallSpan) -> None:
        if stall := self._ended.pop(round(span.start, 3), None):
            self._record(replace(stall, time=now, recurs=True))
            self._say(
                f"The break after step {stall.step:,} has come again in rhythm, so it no longer "
                "counts as a stall. If it is an evaluation or a save, put it in monitor.phase()."
            )

    def _write(self, stall: Stall) -> None:
        self.stall = stall if stall.end is None else None
        self._record(stall)

    def _say(self, text: str) -> None:
        self._notices.add_again(Notice("stall", text))


def _lasted(stall: Stall, until: float) -> str:
    return format_duration(round(until - stall.start))


def _place(group: RankGroup) -> str:
    """The innermost line of the user's own code. Only those have kept their whole path."""
    own = (frame for frame in group.frames if frame.startswith("/"))
    return next(own, group.frames[0] if group.frames else group.condition)


def _described(
    located: Sequence[Located], progress: Callable[[int], int], is_brief: bool = False
) -> Iterator[str]:
    for group, nodes in located:
        ranks = number_ranges(group.ranks, _LOGGED_RANGES if is_brief else None)
        who = f"Rank {ranks}" if len(group.ranks) == 1 else f"{len(group.ranks):,} ranks ({ranks})"
        step = "" if group.step is None else f"after step {progress(group.step):,}"
        parts = (f"{who} on {listed(nodes, most=3)}", step, group.condition)
        yield "  " + ", ".join(filter(None, parts)) + ":" * bool(group.frames)
        yield from (
            f"    {frame}" for frame in group.frames[: _LOGGED_FRAMES if is_brief else None]
        )
