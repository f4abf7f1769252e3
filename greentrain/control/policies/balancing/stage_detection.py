"""Telling stages from the order of a job's GPUs, where the ranks do not name them.

Trainers number their ranks regularly: some GPUs in a row belong to one stage, the next as many to
the next, and after the last stage it begins again. Meters differ by as much as stages do, but not
in such a pattern, and the mean over a stage's GPUs is far more exact than any one of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

MAX_STAGES = 64  # more than any published pipeline has
LEAST_PEERS = 4  # in a stage; among fewer GPUs, some pattern always seems to fit
LEAST_EVIDENCE = 6.0  # twice the log of the odds against chance


def stages_by_layout(watts: Sequence[float]) -> list[int] | None:
    """Of the pattern that explains the draws best, by the Bayesian information criterion."""
    count, mean = len(watts), fmean(watts)
    apart = [one - mean for one in watts]
    total = sum(one * one for one in apart)
    best, most = None, LEAST_EVIDENCE
    for row in _divisors(count, count // 2) if total > 0 else ():
        sums = [sum(apart[first : first + row]) for first in range(0, count, row)]
        for stages in _divisors(len(sums), min(MAX_STAGES, count // LEAST_PEERS))[1:]:
            explained = sum(sum(sums[one::stages]) ** 2 for one in range(stages)) * stages / count
            left = max(1e-6, 1 - explained / total)
            evidence = -count * math.log(left) - stages * math.log(count)
            if evidence > most:
                best, most = (row, stages), evidence
    return best and [gpu // best[0] % best[1] for gpu in range(count)]


def _divisors(number: int, largest: int) -> list[int]:
    return [one for one in range(1, largest + 1) if number % one == 0]
