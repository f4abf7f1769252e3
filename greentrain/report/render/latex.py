"""The report as LaTeX: a methods paragraph and a table for a paper."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from greentrain.core.formatting import printable
from greentrain.report.model import Report
from greentrain.report.text.figures import sections
from greentrain.report.text.methods import boundary_notes, methods_paragraph, range_assumptions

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


def latex_text(text: str) -> str:
    # pdfLaTeX stops at a character that it has no glyph for, so those are spelt out.
    plain = _BEYOND_LATIN.sub(
        lambda char: f"[U+{ord(char[0]):04X}]", normalize("NFKC", printable(text))
    )
    escaped = plain.translate(_LATEX).replace("CO2e", r"CO\textsubscript{2}e")
    return re.sub(r"(?<![\w.])(\d\.\d+)e(\d+)(?= FLOP)", r"$\1\\times10^{\2}$", escaped)


def latex_paragraph(text: str) -> str:
    return f"\\paragraph{{Energy and carbon.}}\n{latex_text(text)}\n\n" if text else ""


def latex_table(
    columns: Sequence[str], groups: Iterable[Iterable[Sequence[str]]], caption: str, notes: str = ""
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
    lines += [r"\bottomrule", r"\end{tabular}"]
    if notes:
        lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{{latex_text(notes)}}}")
    return "\n".join([*lines, r"\end{table}"]) + "\n"


def _latex_row(cells: Iterable[str]) -> str:
    """A row of one cell is a heading."""
    texts = list(map(latex_text, cells))
    return (rf"\emph{{{texts[0]}}}" if len(texts) == 1 else " & ".join(texts)) + r" \\"


def render(report: Report) -> str:
    groups = (
        [(title,), *((row.label, row.value, row.span, row.basis) for row in figures)]
        for title, figures in sections(report).items()
    )
    caption = " ".join([f"Energy and carbon of {report.name}.", report.verdict, *report.caveats])
    notes = [*boundary_notes(report), *range_assumptions(report)]
    if report.emissions.embodied_grams is not None:
        notes.append(f"Embodied emissions take {report.emissions.embodied_source}.")
    table = latex_table(["Quantity", ">Value", "Range", "Basis"], groups, caption, " ".join(notes))
    return latex_paragraph(methods_paragraph(report)) + table
