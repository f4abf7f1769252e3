"""One line of a comparison, and how lines add up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from greentrain.report.model import SHARE_FIGURES, add_fields


class RunLine(Struct, frozen=True, kw_only=True):
    """A run, a part of one, or a total."""

    name: str
    project: str | None = None
    run_id: str = ""
    path: str = ""
    status: str = ""
    basis: str = ""
    duration_seconds: float | None = None
    gpu_hours: float | None = None
    steps: float | None = None
    tokens: float | None = None
    facility_joules: float | None = None
    operational_grams: float | None = None
    it_joules_per_token: float | None = None
    covers: str | None = None  # where some of the job's ranks were not measured
    samples: float | None = None
    it_joules_per_sample: float | None = None
    loss_kind: Literal["held-out", "training"] | None = None
    best_loss: float | None = None
    target_loss: float | None = None
    # Up to where the run's whole lineage first reached it; None if it never did:
    target_step: int | None = None
    target_seconds: float | None = None
    target_facility_joules: float | None = None
    target_grams: float | None = None
    user: str | None = None
    account: str | None = None
    tags: dict[str, str] | None = None
    start_time: float | None = None
    end_time: float | None = None
    it_joules: float | None = None
    # Two parts of `facility_joules` that have no joule in common:
    failed_joules: float | None = None
    repeated_joules: float | None = None
    runs: int | None = None  # in a total


LINE_FIGURES = tuple(name for name in SHARE_FIGURES if name not in ("gpu_joules", "host_joules"))
SUMMED_FIGURES = (*LINE_FIGURES, "it_joules", "failed_joules", "repeated_joules")


def line_sum(parts: Sequence[RunLine]) -> RunLine:
    """Under the identity of the last."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        add_fields(parts, *SUMMED_FIGURES),
        start_time=min((p.start_time for p in parts if p.start_time is not None), default=None),
        end_time=max((p.end_time for p in parts if p.end_time is not None), default=None),
    )
