"""The report as Markdown and as LaTeX, to paste into a card or a paper."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from greentrain.core.formatting import printable
from greentrain.report.model import Report
from greentrain.report.text.figures import sections
from greentrain.report.text.methods import assumptions, methods_paragraph, range_assumptions

_BEYOND_LATIN = re.compile(
    r"[^\x00-\u017f\u2013\u2014\u2018\u2019\u201c\u201d]"
    r"|[«»ÐðÞþĐđĄąĘęĦħĮįĸŊŋŦŧŲų]"  # these need another font encoding than the default
)
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
    }
)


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


def render_markdown(report: Report) -> str:
    tables = (
        markdown_table([title, ">Value", "Basis", "Range", "Note"], figures)
        for title, figures in sections(report).items()
    )
    return markdown_document(
        f"## Energy and carbon: {markdown_text(report.name)}",
        f"**{markdown_text(report.verdict)}**",
        markdown_list(report.caveats),
        *tables,
        "### Methods",
        markdown_text(methods_paragraph(report)),
        markdown_list(assumptions(report)),
    )


def latex_text(text: str) -> str:
    # pdfLaTeX stops at a character that it has no glyph for, so those are spelt out.
    plain = _BEYOND_LATIN.sub(
        lambda char: f"[U+{ord(char[0]):04X}]", normalize("NFKC", printable(text))
    )
    escaped = plain.translate(_LATEX).replace("CO2e", r"CO\textsubscript{2}e")
    return re.sub(r"(?<![\w.])(\d\.\d+)e(\d+)(?= FLOP)", r"$\1\\times10^{\2}$", escaped)


def latex_table(
    columns: Sequence[str], groups: Iterable[Iterable[Sequence[str]]], caption: str
) -> str:
    """It needs no package, and takes booktabs' rules where that is loaded."""
    alignment = "".join("r" if name.startswith(">") else "l" for name in columns)
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize",
        *(rf"\providecommand{{\{name}rule}}{{\hline}}" for name in ("top", "mid", "bottom")),
        rf"\caption{{{latex_text(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _latex_row(name.removeprefix(">") for name in columns),
    ]
    for rows in groups:
        lines += [r"\midrule", *map(_latex_row, rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"]) + "\n"


def _latex_row(cells: Iterable[str]) -> str:
    """A row of one cell is a heading."""
    texts = list(map(latex_text, cells))
    return (rf"\emph{{{texts[0]}}}" if len(texts) == 1 else " & ".join(texts)) + r" \\"


def render_latex(report: Report) -> str:
    groups = (
        [(title,), *((row.label, row.value, row.span, row.basis) for row in figures)]
        for title, figures in sections(report).items()
    )
    caption = " ".join([f"Energy and carbon of {report.name}.", report.verdict, *report.caveats])
    table = latex_table(["Quantity", ">Value", "Range", "Basis"], groups, caption)
    text = " ".join([methods_paragraph(report), *range_assumptions(report)])
    return f"\\paragraph{{Energy and carbon.}}\n{latex_text(text)}\n\n{table}"
