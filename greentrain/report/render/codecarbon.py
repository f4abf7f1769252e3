"""The run as a row of CodeCarbon's `emissions.csv`."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from greentrain.carbon.places import Place, country_name, country_of, find_place
from greentrain.core.energy import add_known
from greentrain.core.errors import SettingError
from greentrain.core.io.atomic import update_atomically
from greentrain.core.units import JOULES_PER_KWH
from greentrain.report.model import Report, Share, share_sum
from greentrain.report.render.csv_export import Cell, csv_lines, guarded

NEEDED_COLUMNS = ("duration", "emissions", "energy_consumed")
CODECARBON_COLUMNS = (
    "timestamp,project_name,run_id,experiment_id,duration,emissions,emissions_rate,cpu_power,"
    "gpu_power,ram_power,cpu_energy,gpu_energy,ram_energy,energy_consumed,water_consumed,"
    "country_name,country_iso_code,region,cloud_provider,cloud_region,os,python_version,"
    "codecarbon_version,cpu_count,cpu_model,gpu_count,gpu_model,longitude,latitude,ram_total_size,"
    "tracking_mode,cpu_utilization_percent,gpu_utilization_percent,ram_utilization_percent,"
    "ram_used_gb,on_cloud,pue,wue"
)


def render(report: Report) -> str:
    return _with_row([], report)


def add_to_codecarbon(path: Path, report: Report) -> None:
    """Put this run's row into the file, and keep its other runs, whoever else writes to it."""

    def change(content: bytes) -> bytes:
        try:
            text = io.StringIO(content.decode("utf-8-sig", "surrogateescape"), newline="")
            rows = list(filter(None, csv.reader(text)))
        except csv.Error as error:
            raise SettingError(f"{path} is no CSV file ({error}). Name a new file") from None
        if rows and (not {"run_id", *NEEDED_COLUMNS} <= set(rows[0]) or "task_name" in rows[0]):
            raise SettingError(
                f"{path} has other columns than CodeCarbon's emissions.csv. Name a new file"
            )
        return _with_row(rows, report).encode(errors="surrogateescape")

    update_atomically(path.resolve(), change)


def _with_row(rows: list[list[str]], report: Report) -> str:
    """In the file's own columns, which differ between CodeCarbon's releases.

    Readers add the rows up, so each run that a checkpoint came from has a row of its own.
    """
    columns, *others = rows or [CODECARBON_COLUMNS.split(",")]
    lines: list[Sequence[Cell]] = list(others)
    at, amount = columns.index("run_id"), columns.index("energy_consumed")
    carried = dict.fromkeys(s.run_id for s in report.shares if s.run_id != report.run_id)
    for run_id in (*carried, report.run_id):
        share = share_sum([share for share in report.shares if share.run_id == run_id])
        known = (_number(c[amount : amount + 1]) for c in others if c[at : at + 1] == [run_id])
        kwh = (share.facility_joules or 0.0) / JOULES_PER_KWH
        if run_id in carried and max(known, default=-1.0) >= 0.999 * kwh:
            continue
        row = _codecarbon_row(report, share)
        lines = [cells for cells in lines if list(cells[at : at + 1]) != [run_id]]
        lines.append([guarded(row.get(name)) for name in columns])
    return csv_lines([columns, *lines])


def _number(cells: Sequence[str]) -> float:
    with suppress(ValueError, IndexError):
        return float(cells[0])
    return 0.0


def _codecarbon_row(report: Report, share: Share) -> Mapping[str, Cell]:
    """As in CodeCarbon, every power and energy includes the PUE."""
    seconds, grams, host = share.duration_seconds, share.operational_grams, share.host_joules
    it, is_own = add_known((share.gpu_joules, host)), share.run_id == report.run_id
    pue = round((share.facility_joules or 0.0) / it, 9) if it else report.energy.pue
    kwh = share.facility_joules and share.facility_joules / JOULES_PER_KWH
    memory = add_known(m.joules for m in report.host_meters if m.covers == "memory" and is_own)
    basis = report.with_coverage(report.energy.gpu_basis)
    parts = {"gpu": share.gpu_joules, "ram": memory, "cpu": host and host - (memory or 0.0)}
    end = report.end_time if is_own else share.start_time + seconds
    row: dict[str, Cell] = {
        "timestamp": f"{datetime.fromtimestamp(end):%Y-%m-%dT%H:%M:%S}",
        "project_name": report.project or report.name,
        "run_id": share.run_id,
        "experiment_id": report.name,
        "duration": seconds,
        "emissions": grams and grams / 1e3,
        "emissions_rate": grams / 1e3 / seconds if grams is not None and seconds else None,
        "energy_consumed": kwh,
        "water_consumed": kwh and kwh * report.water.litres_per_kwh if report.water else None,
        "cpu_model": next((m.name for m in report.host_meters if m.covers == "cpu"), None),
        "gpu_count": report.gpus,
        "gpu_model": f"{report.hardware} ({basis})" if report.gpus or report.coverage else None,
        "tracking_mode": "machine",
        "pue": pue,
        "wue": report.water.litres_per_kwh if report.water else None,
    }
    for name, joules in parts.items():
        if joules is not None:
            row[f"{name}_energy"] = joules * pue / JOULES_PER_KWH
            row[f"{name}_power"] = joules * pue / seconds if seconds else None
    return {**row, **_location(_place(report))}


def _place(report: Report) -> Place | None:
    named = [use.place for use in report.emissions.sources if use.place]
    for text in filter(None, (report.region, *named, *map(country_of, named))):
        with suppress(SettingError):
            return find_place(text)
    return None


def _location(place: Place | None) -> dict[str, Cell]:
    if place is None or not place.country:
        return {"on_cloud": "N"}
    country = country_name(place.country)
    found: dict[str, Cell] = {"country_name": country, "country_iso_code": place.country}
    if place.provider:
        return found | {
            "on_cloud": "Y",
            "cloud_provider": place.provider,
            "cloud_region": place.code,
        }
    region = None if place.name == country else place.name.partition(",")[0].lower()
    return found | {"on_cloud": "N", "region": region}
