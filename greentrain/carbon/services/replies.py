"""What the intensity services answer, as points in grams per kWh."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import timezone
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from greentrain.carbon.intensity import Basis, Intensity
from greentrain.carbon.series import IntensitySeries, RatePoint
from greentrain.core.errors import SettingError
from greentrain.core.io.http import RemoteError
from greentrain.core.io.text_files import read_text
from greentrain.core.times import parse_time
from greentrain.settings.carbon import MAX_GRAMS_PER_KWH, find_intensity_unit

_GRANULARITY_SECONDS = {"5_minutes": 300.0, "15_minutes": 900.0}


class BadReply(RemoteError):
    """The reply is not the intensity that was asked for."""


class Reply(NamedTuple):
    """A service's values, and what kind of figure they are. The cache on disk holds one."""

    kind: Intensity
    period_seconds: float
    points: list[RatePoint]

    def series(self) -> IntensitySeries:
        points = {point.time: point for point in self.points}
        return IntensitySeries(points.values(), self.kind, self.period_seconds)


def parse_reply(parser: Callable[[Any], Reply], body: bytes | str) -> Reply:
    try:
        reply = parser(msgspec.json.decode(body))
    except msgspec.DecodeError as error:  # it gives a position, and quotes nothing
        raise BadReply(f"the reply is not JSON of the documented shape: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise BadReply("the reply does not have the documented shape") from None
    points = [point for point in reply.points if (point.actual, point.forecast) != (None, None)]
    return reply._replace(points=points)


def read_saved_reply(path: Path) -> IntensitySeries:
    text = read_text(path)
    markers = {"carbonIntensity": electricity_maps, "point_time": watttime, '"intensity"': neso}
    parser = next((parser for marker, parser in markers.items() if marker in text), None)
    try:
        reply = parse_reply(parser, text) if parser else None
    except BadReply as error:
        raise SettingError(f"{path}: {error}") from None
    if reply is None or not reply.points:
        raise SettingError(f"{path} holds no intensity from Electricity Maps, WattTime or NESO")
    source = f"{reply.kind.source}, {path.name}"
    return reply._replace(kind=msgspec.structs.replace(reply.kind, source=source)).series()


def electricity_maps(data: Any) -> Reply:
    rows = next((data[key] for key in ("data", "history", "forecast") if key in data), [data])
    about = {**(rows[0] if rows else {}), **data}
    points = [RatePoint(_time(row["datetime"]), _grams(row["carbonIntensity"])) for row in rows]
    if "forecast" in data:
        points = [RatePoint(point.time, None, point.actual) for point in points]
    direct = about.get("emissionFactorType") == "direct"
    basis: Basis = "direct" if direct else "life-cycle"
    kind = Intensity(0.0, "Electricity Maps", _name(about["zone"]), "average", basis)
    return Reply(kind, _GRANULARITY_SECONDS.get(about.get("temporalGranularity", ""), 3600), points)


def watttime(data: Any) -> Reply:
    meta = data["meta"]
    # The signal index has the same shape, and percentiles for values.
    if (scale := find_intensity_unit(meta["units"])) is None:
        raise BadReply(f"its unit is {_name(meta['units'])!r}, which is not an intensity")
    rows = [inner for row in data["data"] for inner in row.get("forecast", [row])]
    points = [RatePoint(_time(row["point_time"]), _grams(row["value"], scale)) for row in rows]
    if "generated_at" in meta:  # a forecast, whose first point is the present value
        points[1:] = [RatePoint(point.time, None, point.actual) for point in points[1:]]
    signal: Any = "average" if meta.get("signal_type") == "co2_aoer" else "marginal"
    kind = Intensity(0.0, "WattTime", _name(meta["region"]), signal, "direct")
    return Reply(kind, max(1.0, float(meta.get("data_point_period_seconds") or 300)), points)


def neso(data: Any) -> Reply:
    rows, place = data["data"], "Great Britain"
    region = rows if isinstance(rows, dict) else rows[0] if rows and "data" in rows[0] else None
    if region:
        rows, place = region["data"], _name(region.get("shortname", place))
    points = [
        RatePoint(
            _time(row["from"]),
            # Regions have no actual values: the model's is all there is.
            _grams(row["intensity"].get("forecast" if region else "actual")),
            _grams(row["intensity"].get("forecast")),
        )
        for row in rows
    ]
    return Reply(Intensity(0.0, "NESO", place, "average", "direct"), 1800.0, points)


def _time(text: str) -> float:
    return parse_time(text, timezone.utc) // 1


def _grams(value: float | None, scale: float = 1.0) -> float | None:
    """An impossible value is a gap."""
    if value is None or not 0 <= value * scale <= MAX_GRAMS_PER_KWH:
        return None
    return round(float(value * scale), 6)


def _name(text: str) -> str:
    return re.sub(r"[^\w &.-]", "", text)[:60]
