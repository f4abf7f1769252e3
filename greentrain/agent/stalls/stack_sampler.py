"""Samples the stacks of a node's ranks while they stand still, and groups those alike."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from zlib import crc32

from msgspec.structs import replace

from greentrain.agent.ipc.protocol import RankGroup, Trainee
from greentrain.agent.stalls.stack_reader import SUSPENDED, StackReader, Stacks
from greentrain.core.formatting import number_ranges

# As shares of `stall_after`:
_INTERVAL_SHARE = 1 / 12  # between two samples
_PATIENCE_SHARE = 1 / 6  # that a rank has to answer in
_LATELY_SHARE = 1 / 3  # for which one sign of work counts
_WRITING_BYTES_PER_SECOND = 2e5  # more than a log
_COMPUTING_SHARE = 0.1  # of a core
_BRIEF_FRAMES, _FRAME_LENGTH = 8, 160
# Saving, evaluating, compiling or in a debugger, without a declared phase:
_ASIDE = re.compile(
    r" in (_?save(?!_for_)|evaluat|eval_|run_eval|validat|compile_fx_inner)"
    r"|/torch/(_dynamo/convert_frame\.py|distributed/checkpoint/)|/(bdb|pydevd)\.py"
)
_COLLECTIVE = re.compile(r"/torch/(distributed|autograd|cuda|nn/parallel)/")
_LIBRARY = re.compile(r"^.*/(?:(?:site|dist)-packages|lib/python[\d.]+)/")

_OUR_FOLDER = f"{Path(__file__).parents[2]}/"


class _SampledProcess:
    """One process: its stacks so far, and when it last showed a sign of work."""

    def __init__(self, pid: int, now: float) -> None:
        self.reader = StackReader(pid)
        self.moved_at = self.computed_at = float("-inf")
        self._known: set[int] = set()
        self._effort = (now, *self.reader.effort())

    def note_work(self, now: float) -> None:
        """A loop that polls soon runs out of new stacks. Real work does not, or else it writes."""
        then, seconds, written = self._effort
        self._effort = _, seconds_now, written_now = (now, *self.reader.effort())
        stack = self.reader.stacks.stack if self.reader.stacks else ()
        is_new = stack and self._known and hash(stack) not in self._known
        if stack and len(self._known) < 100_000:
            self._known.add(hash(stack))
        if is_new or written_now - written > _WRITING_BYTES_PER_SECOND * max(1.0, now - then):
            self.moved_at = now
        if seconds_now - seconds > _COMPUTING_SHARE * max(1.0, now - then):
            self.computed_at = now


class StackSampler:
    """Owns what one standstill has shown of the node's training processes."""

    def __init__(self, stall_after: float) -> None:
        self.groups: tuple[RankGroup, ...] = ()  # none until every process has been seen
        self._stall_after = stall_after
        self._processes: dict[int, _SampledProcess] = {}
        self._stacks: dict[int, Stacks] = {}  # by rank
        self._next_sample = float("-inf")

    def is_mute(self, pid: int) -> bool:
        return pid in self._processes and self._processes[pid].reader.is_mute

    def advance(self, now: float, trainees: Sequence[Trainee], ended: dict[int, str]) -> None:
        """`ended` says, by rank, what became of those that no longer train."""
        if is_due := now >= self._next_sample:
            self._next_sample = now + _INTERVAL_SHARE * self._stall_after
        groups: dict[RankGroup, list[RankGroup]] = {}
        for trainee in trainees:
            if trainee.rank in ended:
                one = RankGroup(step=trainee.step, condition=ended[trainee.rank], place="ended")
            elif (seen := self._sample(now, trainee, is_due)) is not None:
                one = seen
            else:
                continue
            alike = groups.setdefault(replace(one, moves=False, computes=False), [])
            alike.append(replace(one, ranks=(trainee.rank,)))
        if sum(map(len, groups.values())) == len(trainees):
            self.groups = tuple(map(RankGroup.joined, groups.values()))

    def in_full(self) -> Iterator[str]:
        """The lines of the node's file: every thread of every rank, alike ranks together."""
        ranks: dict[Stacks, list[int]] = {}
        for rank, stacks in sorted(self._stacks.items()):
            others = tuple(one for one in stacks.others if not one[0].startswith("greentrain-"))
            ranks.setdefault(stacks._replace(others=others), []).append(rank)
        for stacks, alike in ranks.items():
            yield f"Rank {number_ranges(alike)} {stacks.condition}".rstrip()
            for name, stack in (("that trains", stacks.stack), *stacks.others):
                yield from [f"  Thread {name}, innermost call first"] * bool(stack)
                yield from (f"    {frame}" for frame in stack)

    def _sample(self, now: float, trainee: Trainee, is_due: bool) -> RankGroup | None:
        if (process := self._processes.get(trainee.pid)) is None:
            process = self._processes[trainee.pid] = _SampledProcess(trainee.pid, now)
        process.reader.advance(now, is_due, _PATIENCE_SHARE * self._stall_after)
        if is_due:
            process.note_work(now)
        if (stacks := process.reader.stacks) is None:
            return None
        self._stacks[trainee.rank], stack = stacks, stacks.stack
        lately = now - _LATELY_SHARE * self._stall_after
        is_aside = stacks.place != "prompt" and any(map(_ASIDE.search, stack))
        return RankGroup(
            step=trainee.step,
            frames=_brief(stack),
            checksum=crc32("".join(_LIBRARY.sub("", frame) for frame in stack).encode()),
            condition=stacks.condition,
            place="suspended" if stacks.condition == SUSPENDED else stacks.place,
            is_aside=is_aside,
            waits=any(map(_COLLECTIVE.search, stack[:1])),
            moves=process.moved_at >= lately,
            computes=process.computed_at >= lately,
        )


def _brief(stack: Sequence[str]) -> tuple[str, ...]:
    """The innermost frame, the next one in a package such as torch, and the user's own."""
    stack = [frame for frame in stack if not frame.startswith(_OUR_FOLDER)]
    package = next((frame for frame in stack[1:] if "-packages/" in frame), None)
    kept = [*stack[:1], *(f for f in stack[1:] if f is package or not _LIBRARY.match(f))]
    return tuple(_LIBRARY.sub("", frame)[-_FRAME_LENGTH:] for frame in kept[:_BRIEF_FRAMES])
