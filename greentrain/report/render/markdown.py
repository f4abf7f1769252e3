"""The report as Markdown, and the pieces that other Markdown documents are made of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from greentrain.core.formatting import printable
from greentrain.report.model import Report
from greentrain.report.text.figures import ownership, sections
from greentrain.report.text.methods import assumptions, methods_paragraph


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|#&~$@]|:(?=//)|(?<=www)\.)", r"\\\1", printable(text).strip())
    return re.sub(r"^(\d*)([-+=]|(?<=\d)[.)](?= ))", r"\1\\\2", escaped)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A column whose name starts with ">" is aligned to the right."""
    lines = [
        [markdown_text(name.removeprefix(">")) for name in columns],
        ["---:" if name.startswith(">") else "---" for name in columns],
        *([markdown_text(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(item)}" for item in items)


def markdown_document(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def render(report: Report) -> str:
    tables = (
        markdown_table([title, ">Value", "Basis", "Range", "Note"], figures)
        for title, figures in sections(report).items()
    )
    return markdown_document(
        f"## Energy and carbon: {markdown_text(report.name)}",
        f"**{markdown_text(report.verdict)}**",
        markdown_text(" · ".join(ownership(report))),
        markdown_list(report.caveats),
        *tables,
        "### Methods",
        markdown_text(methods_paragraph(report)),
        markdown_list(assumptions(report)),
    )
