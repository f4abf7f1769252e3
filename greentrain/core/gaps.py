"""What is charged for a time in which nothing was read, and how far that may be off.

A gap is never free. Its joules are *filled in*, and are reported as an estimate:

- a sensor that does not answer is charged at its usual power, by its accumulator;
- a node that does not report is charged at its last power, by the lead;
- the time between two agents is read from the GPU's counter, or else is a `RestartGap`.

A report fills in nothing. It takes these charges from the ledger.
"""

from __future__ import annotations

from greentrain.core.energy import MeterState

FILLED_UNCERTAINTY = 0.5  # as a share of the joules that were filled in
NODE_SILENT_SECONDS = 5.0  # a node that is this far behind the lead has stopped reporting
_OVER_CAP = 1.05  # how far a GPU's mean draw can lie above its cap
_READINGS_AFTER_A_GAP = 3  # later ones say nothing of the gap


def shortfall(filled_joules: float, watts: float | None, cap_watts: float | None) -> float:
    """How many more joules GPUs may have drawn than were filled in at `watts`."""
    if not watts or not cap_watts:
        return filled_joules * FILLED_UNCERTAINTY
    return filled_joules * min(FILLED_UNCERTAINTY, max(1.0, cap_watts / watts) * _OVER_CAP - 1)


def counted_across(before: MeterState, after: MeterState | None, seconds: float) -> float | None:
    """The total at the end of a gap, if the GPU's counter has run on plausibly through it."""
    if after is None or after.counter_zero_joules is None or before.counter_zero_joules is None:
        return None
    total = after.counter_zero_joules - before.counter_zero_joules
    most_watts = _OVER_CAP * max(before.found_cap_watts or 0.0, before.watts or 0.0)
    return total if 0 < total - (before.joules or 0.0) <= most_watts * (seconds + 1) else None


class RestartGap:
    """One meter's time between two agents, charged at the highest power known around it.

    The last power before the gap may be from a lull, so the first few after it count too. A meter
    that `is_steady` is charged at the first power known.
    """

    def __init__(self, seconds: float, watts_before: float | None, is_steady: bool) -> None:
        self._seconds = seconds
        self._most_readings = 1 if is_steady else 1 + _READINGS_AFTER_A_GAP
        self._watts = [] if watts_before is None else [watts_before]

    def fill(self, watts: float | None) -> MeterState:
        """The charge for the whole gap, given the meter's newest power."""
        if watts is not None and len(self._watts) < self._most_readings:
            self._watts.append(watts)
        joules = max(self._watts, default=0.0) * self._seconds
        return MeterState("estimated", joules, joules, joules * FILLED_UNCERTAINTY)
