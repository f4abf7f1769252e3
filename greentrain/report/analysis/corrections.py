"""Later records that correct earlier ones: an attempt's first step, and its grid."""

from __future__ import annotations

import math
from array import array

from msgspec.structs import replace

from greentrain.ledger.reader import NodeLedger
from greentrain.ledger.records import IntensityChanged, Restored
from greentrain.report.analysis import work
from greentrain.report.analysis.curves import AttemptTrack

_TIME_ROUNDING = 1e-3


def recount(track: AttemptTrack) -> None:
    """Put the records as they would be had all been known from the start."""
    _correct_first_step(track)
    if lead := track.attempt.lead:
        _drop_overruled(lead)


def _drop_overruled(lead: NodeLedger) -> None:
    """An agent that learns the job's place prices the attempt anew, from its start."""
    kept, since = [], math.inf
    for event in reversed(lead.events):
        if isinstance(event, IntensityChanged):
            if event.time >= since:
                continue
            since = event.time
        kept.append(event)
    lead.events = kept[::-1]


def _correct_first_step(track: AttemptTrack) -> None:
    """A loop with no state is taken to go on from the last step, until it passes its end."""
    lead, first = track.attempt.lead, track.attempt.header.first_step
    records: list[Restored] = []
    for record in work.restores(track):  # those that hold from before the first step
        if record.from_step != (records[-1].step if records else first):
            break
        records.append(record)
    if lead is None or not records:
        return
    if track.steps.held_at(records[0].time - _TIME_ROUNDING) == first and len(records) == 1:
        return  # a checkpoint that was loaded in time
    times, steps = track.steps.times, list(track.steps.values)
    for record in records:
        for index, time in enumerate(times):
            if time < record.time - _TIME_ROUNDING:
                steps[index] = max(0, steps[index] + record.step - record.from_step)
    track.steps.values = array("d", steps)
    at_start = replace(records[-1], time=track.start, from_step=first)
    lead.events = [at_start, *(event for event in lead.events if event not in records)]
