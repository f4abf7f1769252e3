"""`greentrain export`."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import track

from greentrain.cli.options import parse_flag, setting_options, settings_from
from greentrain.core.errors import SettingError, writing
from greentrain.core.formatting import format_duration, plural, printable
from greentrain.core.units import HOUR, parse_seconds
from greentrain.report.model import Report
from greentrain_exporters import scrape, textfile
from greentrain_exporters.metrics.exposition import OpenMetricsFile
from greentrain_exporters.metrics.replay import Replay
from greentrain_exporters.metrics.samples import node_levels
from greentrain_exporters.transport import files
from greentrain_exporters.transport.gateway import Gateway

_DEFAULT_RETENTION_SECONDS = 15 * 24 * HOUR
_HEAD_BLOCK_SECONDS = 3 * HOUR
_YOUNGEST_TO_CLEAN_SECONDS = 10 * 60  # a live run may leave its discovery file alone for five


@click.group("export")
def command() -> None:
    """Bring recorded runs into Prometheus, and clear away what ended runs left."""


@command.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", default="-", help="The file to write, instead of standard output.")
@setting_options("metrics_detail")
def openmetrics(runs: tuple[Path, ...], output: str, **flags: Any) -> None:
    """Write the history of runs for promtool, to back-fill Prometheus."""
    levels = node_levels(settings_from(flags))
    replays = {replay.report.run_id: replay for replay in map(Replay, runs)}.values()
    nodes = [(r, paths) for r in replays for paths in r.node_files.values() if levels]
    console = Console(stderr=True)
    with writing(output), click.open_file(output, "wb") as target, OpenMetricsFile() as file:
        for replay in replays:
            file.add(replay.run_samples())
        for replay, paths in track(
            nodes, "Nodes", console=console, transient=True, disable=not console.is_terminal
        ):
            file.add(replay.node_samples(paths, levels))
        file.write_to(target)
    name = "FILE" if output == "-" else shlex.quote(output)
    reports = [replay.report for replay in replays]
    span = max(report.end_time for report in reports) - min(report.start_time for report in reports)
    # promtool reads the whole file again for each block, which is two hours unless told otherwise.
    blocks = "--max-block-duration=54h " * (span > 24 * HOUR)
    lines = [
        f"Wrote {plural(file.samples, 'sample')} of {plural(len(replays), 'run')}. Load them with:",
        f"  promtool tsdb create-blocks-from {blocks}openmetrics {name} PROMETHEUS_DATA_DIR",
        *_cautions(reports),
    ]
    click.echo("\n".join(lines), err=True)


def _cautions(reports: Sequence[Report]) -> list[str]:
    oldest = time.time() - min(report.start_time for report in reports)
    newest = time.time() - max(report.end_time for report in reports)
    cautions = []
    if oldest > _DEFAULT_RETENTION_SECONDS:
        cautions.append(
            f"The oldest sample is {format_duration(oldest)} old. Prometheus silently drops what "
            "is past --storage.tsdb.retention.time, which is 15 days by default."
        )
    if newest < _HEAD_BLOCK_SECONDS:
        cautions.append(
            "Some samples are under 3 hours old. A Prometheus that also scrapes is still writing "
            "that stretch, so wait before loading them there."
        )
    return cautions


@command.command()
@setting_options("pushgateway", "textfile_dir", "prometheus_sd_dir")
@click.option("--older-than", default="1h", show_default=True, help="Quiet for at least this long.")
def clean(older_than: str, **flags: Any) -> None:
    """Remove the gateway's groups and the files of runs that have ended or died."""
    settings = settings_from(flags)
    seconds = parse_flag("--older-than", parse_seconds, older_than)
    if seconds < _YOUNGEST_TO_CLEAN_SECONDS:
        raise SettingError(
            f"--older-than: {older_than!r} could remove live runs; give 10min or more"
        )
    folders = {textfile.SUFFIX: settings.textfile_dir, scrape.SUFFIX: settings.prometheus_sd_dir}
    if not settings.pushgateway and not any(folders.values()):
        raise SettingError("Say where: --pushgateway, --textfile-dir or --prometheus-sd-dir")
    for suffix, folder in folders.items():
        if folder and not folder.is_dir():
            raise SettingError(f"{folder} is not a folder")
        if folder:
            removed = files.sweep(folder, suffix, seconds)
            click.echo(f"Removed {plural(len(removed), 'file')} from {printable(str(folder))}")
    if settings.pushgateway:
        gateway = Gateway(settings.pushgateway)
        groups = gateway.delete_quiet_groups(seconds)
        click.echo(f"Removed {plural(len(groups), 'group')} from {gateway.url}")
