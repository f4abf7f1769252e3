"""The report as JSON."""

from __future__ import annotations

import msgspec

from greentrain.report.model import Report


def render(report: Report) -> str:
    return msgspec.json.format(msgspec.json.encode(report)).decode() + "\n"
