"""Whether a lower precision harms the loss: by a jump, or on the same batches."""

from __future__ import annotations

import math
from collections import deque
from itertools import pairwise
from statistics import fmean, median

from greentrain.control.types import LossGap, Observation

BASELINE_LOSSES, RECENT_LOSSES = 5, 15  # samples: the fewest and the most that say what is usual
# A loss has jumped if it is above the usual one by this share and so many standard deviations.
JUMP_RATIO, JUMP_SIGMAS = 0.15, 5.0
CREEP_SHARE = 0.01  # of a rise that each sample lets the limit follow, so a creeping loss shows
LARGEST_GAP = 0.01  # share by which a lower precision may raise the loss of the same batches
GAP_SIGMAS = 3.0  # standard errors by which a gap must be above zero: it is tested again and again
FEWEST_GAPS, RECENT_GAPS = 5, 30  # comparisons that are judged together


class LossCheck:
    """Two samples in a row that lie well above the best recent median count as a jump."""

    def __init__(self) -> None:
        self.samples = 0
        self._losses: deque[float] = deque(maxlen=RECENT_LOSSES)
        self._step = -1
        self._limit = math.inf
        self._was_high = False

    def observe(self, seen: Observation, lowered: bool) -> str | None:
        """What went wrong with the loss, if the precision is lowered and something did."""
        loss = seen.loss
        if loss is None or loss.step <= self._step:
            return None
        self._step = loss.step
        self.samples += 1
        watched = lowered and loss.step > seen.precision_step
        if loss.value is None or not math.isfinite(loss.value):
            return "the loss was not finite" if watched else None
        was_high, self._was_high = self._was_high, watched and loss.value > self._limit
        if self._was_high:
            usual = median(self._losses)
            return f"the loss jumped from {usual:.4g} to {loss.value:.4g}" if was_high else None
        self._losses.append(loss.value)
        if len(self._losses) >= BASELINE_LOSSES:
            # Two normal samples lie 2 / sqrt(pi) standard deviations apart on average.
            gap = fmean(abs(after - before) for before, after in pairwise(self._losses))
            usual = median(self._losses)
            limit = usual + max(JUMP_RATIO * abs(usual), JUMP_SIGMAS * gap * math.sqrt(math.pi) / 2)
            rise = CREEP_SHARE * (limit - self._limit)
            self._limit = self._limit + rise if watched and rise > 0 else limit
        return None


class GapCheck:
    """Follows how much the lower precision adds to the loss, where the ranks compare the two."""

    def __init__(self) -> None:
        self._total = LossGap()
        self._recent: deque[LossGap] = deque(maxlen=RECENT_GAPS)

    @property
    def is_awaited(self) -> bool:
        return 0 < len(self._recent) < FEWEST_GAPS

    @property
    def ratio(self) -> float | None:
        if len(self._recent) < FEWEST_GAPS:
            return None
        return sum(one.rise for one in self._recent) / sum(one.loss for one in self._recent)

    def observe(self, seen: Observation) -> str | None:
        """What is wrong with the loss, if something is."""
        was, now = self._total, seen.loss_gap or self._total
        self._total = now
        if now.loss <= was.loss:
            return None
        self._recent.append(
            LossGap(now.rise - was.rise, now.loss - was.loss, now.spoiled - was.spoiled)
        )
        if (ratio := self.ratio) is None:
            return None
        count, size = len(self._recent), sum(one.loss for one in self._recent)
        squares = sum((one.rise - ratio * one.loss) ** 2 for one in self._recent)
        error = math.sqrt(squares * count / (count - 1)) / size
        if ratio > max(LARGEST_GAP, GAP_SIGMAS * error):
            allowed = f"{LARGEST_GAP:.0%} is allowed"
            return (
                f"raised the loss by an estimated {ratio:.1%} on the same batches, where {allowed}"
            )
        if sum(one.spoiled > 0 for one in list(self._recent)[-FEWEST_GAPS:]) > FEWEST_GAPS / 2:
            return "lost most of a layer's output on the same batches, as happens beside an outlier"
        return None
