"""What `--by` groups runs by."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from greentrain.core.errors import SettingError, did_you_mean
from greentrain.report.model import RunLine

_FIELDS = ("project", "user", "account")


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

    def split(self, runs: Iterable[RunLine]) -> dict[str, list[RunLine]]:
        groups: dict[str, list[RunLine]] = {}
        for run in runs:
            groups.setdefault(self.label(run), []).append(run)
        return groups

    def about_missing_tag(self, runs: Iterable[RunLine]) -> Iterator[str]:
        names = {name for run in runs for name in run.tags or ()}
        if self.tag and self.tag not in names:
            yield f"No run has the tag {self.tag!r}.{did_you_mean(self.tag, names)}"
