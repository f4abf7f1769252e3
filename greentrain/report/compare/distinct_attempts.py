"""Counting each attempt once, over reports whose lineages overlap."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from greentrain.report.analysis.summary import RunSummary
from greentrain.report.model import SHARE_FIGURES, S, Share, share_sum

_NOISE_RATIO = 1e-3


def count_once(reports: Sequence[RunSummary]) -> list[list[Share]]:
    """For each report, the shares that count under it. Every attempt is in one of the lists."""
    views: dict[str, list[tuple[int, Share]]] = {}
    for index, report in enumerate(reports):
        for share in report.shares:
            views.setdefault(share.id, []).append((index, share))
    counted: list[list[Share]] = [[] for _ in reports]
    sums = []
    for found in views.values():
        index, best = max(found, key=lambda view: _completeness(view[1], reports[view[0]]))
        if best.id == best.run_id:
            sums.append((index, best))
            continue
        # The steps after a checkpoint are no progress if the job went back to that checkpoint.
        lasting = [share for at, share in found if _lasts(share, reports[at])] or [best]
        most = max(lasting, key=lambda share: share.steps)
        counted[index].append(
            replace(best, steps=most.steps, tokens=most.tokens, samples=most.samples)
        )
    attempts: dict[str, list[Share]] = {}
    for share in chain(*counted):
        attempts.setdefault(share.run_id, []).append(share)
    for index, whole in sums:  # of attempts that may be known one by one from another report
        here = {share.id for share in reports[index].shares}
        known = [item for item in attempts.get(whole.run_id, ()) if item.id not in here]
        rest = without(whole, share_sum(known), SHARE_FIGURES) if known else whole
        if (rest.facility_joules or 0.0) > _NOISE_RATIO * (whole.facility_joules or 0.0):
            counted[index].insert(0, rest)
    return counted


def _completeness(share: Share, report: RunSummary) -> tuple[float, int]:
    """The longest record wins. In a tie, a ledger beats a checkpoint, then the longer lineage."""
    return share.duration_seconds * (1 - _NOISE_RATIO * share.carried), len(report.shares)


def _lasts(share: Share, report: RunSummary) -> bool:
    return share is not report.shares[-1] or report.is_finished or report.status == "running"


def without(whole: S, part: Share, figures: Sequence[str]) -> S:
    """What is left of each of these figures. One that is not known stays so."""
    pairs = {name: (getattr(whole, name), getattr(part, name)) for name in figures}
    return replace(whole, **{name: a and max(0, a - (b or 0)) for name, (a, b) in pairs.items()})
