"""What `--by` groups runs by."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.core.formatting import listed
from greentrain.report.compare.parts import CountedAttempt
from greentrain.report.compare.run_line import RunLine, line_sum

_FIELDS = ("project", "user", "account")


class Member(NamedTuple):
    """A run, or as much of it as belongs to one group."""

    line: RunLine
    attempts: list[CountedAttempt]  # none for a row of CodeCarbon's


@dataclass(frozen=True)
class Grouping:
    field: str = "project"  # of a line, or "tag"
    tag: str = ""

    @classmethod
    def parse(cls, text: str) -> Grouping:
        field, _, tag = (part.strip() for part in text.partition(":"))
        if field.lower() in (("tag",) if tag else _FIELDS):
            return cls(field.lower(), tag)
        raise SettingError(f"--by takes project, user, account or tag:NAME, not {text[:60]!r}")

    def __str__(self) -> str:
        return f"tag:{self.tag}" if self.tag else self.field

    @property
    def title(self) -> str:
        return f"Tag {self.tag}" if self.tag else self.field.capitalize()

    def value(self, run: RunLine) -> str | None:
        """A tag without a value goes by its name."""
        tags = run.tags or {}
        value: str | None = tags.get(self.tag) if self.tag else getattr(run, self.field)
        return self.tag if value == "" else value

    def label(self, run: RunLine) -> str:
        """The name of its group."""
        return self.value(run) or f"No {self.tag or self.field}"

    def split(self, runs: Iterable[Member]) -> dict[str, list[Member]]:
        groups: dict[str, list[Member]] = {}
        for run in runs:
            for label, member in self._pieces(run).items():
                groups.setdefault(label, []).append(member)
        return groups

    def notes(self, runs: Sequence[Member]) -> Iterator[str]:
        names = {name for run in runs for name in run.line.tags or ()}
        if self.tag and self.tag not in names:
            yield f"No run has the tag {self.tag!r}.{did_you_mean(self.tag, names)}"
        if divided := [run.line.name for run in runs if len(self._pieces(run)) > 1]:
            yield f"Resumed under another {self.field}, and divided by attempt: {listed(divided)}."

    def _pieces(self, run: Member) -> dict[str, Member]:
        """An attempt counts for the user and the account that ran it, as in an allowance."""
        attempts: dict[str, list[CountedAttempt]] = {}
        for attempt in run.attempts:
            attempts.setdefault(self.label(attempt.line), []).append(attempt)
        if len(attempts) < 2:
            return {self.label(run.line): run}
        loss = {"best_loss": run.line.best_loss, "loss_kind": run.line.loss_kind}
        return {
            label: Member(replace(line_sum([p for one in own for p in one.parts]), **loss), own)
            for label, own in attempts.items()
        }
