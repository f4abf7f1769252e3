"""`greentrain dashboards`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from greentrain.cli.options import parse_flag, settings_from
from greentrain.core.errors import SettingError, writing
from greentrain.settings.declare import parse_text
from greentrain.settings.export import check_folder, grafana_token
from greentrain.version import __version__
from greentrain_exporters import bundled
from greentrain_exporters.transport.grafana import Grafana


@click.group("dashboards")
def command() -> None:
    """Install the Run, GPUs and Fleet dashboards in Grafana."""


@command.command()
@click.argument("url", required=False)
@click.option("--url", "--grafana", "url_option", metavar="URL", help="Instead of the argument.")
@click.option(
    "--folder",
    default="greentrain",
    show_default=True,
    help="A title, or a path such as ML/energy.",
)
@click.option("--datasource", help="The Prometheus to select, by name or uid, if not the default.")
def push(url: str | None, url_option: str | None, folder: str, datasource: str | None) -> None:
    """Create or update the dashboards in the Grafana at URL. Safe to repeat.

    URL defaults to the grafana setting. The token of a service account with the Editor role is
    read from GREENTRAIN_GRAFANA_TOKEN.
    """
    address = settings_from({"grafana": url or url_option}).grafana
    if address is None:
        raise SettingError("Give Grafana's URL, as in: greentrain dashboards push https://HOST")
    path = [parse_flag("--folder", parse_text, part) for part in folder.split("/") if part.strip()]
    grafana = Grafana(address, grafana_token())
    chosen = grafana.find_prometheus(datasource) if datasource else None
    folder_uid = grafana.ensure_folder([] if [*map(str.lower, path)] == ["general"] else path)
    for name in bundled.NAMES:
        dashboard = bundled.load_dashboard(name, chosen)
        link = grafana.save_dashboard(dashboard, folder_uid, f"greentrain {__version__}")
        click.echo(f"{dashboard['title']:<20}{link}")


@command.command()
@click.argument("folder", type=click.Path(path_type=Path), default="greentrain-dashboards")
def export(folder: Path) -> None:
    """Write the dashboards to FOLDER, to import by hand or to provision."""
    check_folder("FOLDER", folder)
    contents = {
        bundled.dashboard_file(name).name: json.dumps(bundled.load_dashboard(name), indent=2) + "\n"
        for name in bundled.NAMES
    }
    contents["provider.yaml"] = bundled.provider_config(folder.resolve())
    for name, text in contents.items():
        with writing(folder / name):
            (folder / name).write_text(text, encoding="utf-8")
        click.echo(folder / name)
    click.echo(
        "Import the JSON files, or copy provider.yaml to Grafana's provisioning/dashboards/.",
        err=True,
    )
