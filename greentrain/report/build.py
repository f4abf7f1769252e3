"""From a run directory to its report: the analysis, and then its sentences."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from greentrain.core.io.atomic import write_atomically
from greentrain.report.analysis.losses import check_target, with_target
from greentrain.report.analysis.run import RunAnalysis, analyse_run
from greentrain.report.analysis.summary import SummaryFile
from greentrain.report.model import Report
from greentrain.report.render.formats import render
from greentrain.report.text.advice import list_advice
from greentrain.report.text.caveats import list_caveats, list_warnings
from greentrain.report.text.outcome import budget_sentence, work_sentence
from greentrain.report.text.waste import worded

SERIES_ROWS = 360


def load_run(
    path: str | os.PathLike[str],
    *,
    rows: int = SERIES_ROWS,
    progress: Callable[[int, int], None] | None = None,
    target_loss: float | None = None,
    **repricing: object,
) -> Report:
    """The report of the run in `path`, whether it has ended, is live or was killed.

    Settings such as `region`, `intensity` and `pue` price it again. `rows` is about the most rows
    that its series has. `progress` is told how many of how many ledger files have been read.
    With `target_loss`, each curve of the loss says where it first `reached` that.
    """
    check_target(target_loss)
    asked = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in repricing.items()
        if value is not None
    }
    return _worded(analyse_run(Path(path).expanduser(), rows, asked, progress), target_loss)


def load_ended_run(run_dir: Path) -> Report:
    """Its report. This also leaves the summary with which `compare` need not read the ledgers."""
    summary_file = SummaryFile(run_dir)
    run = analyse_run(run_dir, SERIES_ROWS, {}, None)
    summary_file.store(run)
    return _worded(run, None)


def _worded(run: RunAnalysis, target_loss: float | None) -> Report:
    report = replace(run.report, waste=worded(run.report))
    return replace(
        report,
        target_loss=target_loss,
        training_loss=with_target(run.report.training_loss, target_loss),
        eval_loss=with_target(run.report.eval_loss, target_loss),
        verdict=f"{budget_sentence(run.report)} {work_sentence(run.report)}",
        caveats=list_caveats(run),
        warnings=list_warnings(run),
        advice=list_advice(report, run.as_run),
    )


def write_html(run_dir: str | os.PathLike[str], report: Report | None = None) -> Path:
    """Write the run's page into its directory, and return the page's path."""
    path = Path(run_dir) / "report.html"
    write_atomically(path, render(report or load_ended_run(Path(run_dir)), "html").encode())
    return path
