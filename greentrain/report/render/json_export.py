"""A report, or a comparison, as JSON."""

from __future__ import annotations

import msgspec


def render(report: object) -> str:
    return msgspec.json.format(msgspec.json.encode(report)).decode() + "\n"
