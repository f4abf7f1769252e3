"""What is stored in an allowance's folder. docs/reference/allowance-folder.md has the format."""

from __future__ import annotations

from operator import gt
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import astuple

from greentrain.allowance.types import Holder, Terms
from greentrain.core.energy import Usage
from greentrain.core.units import Amount
from greentrain.ledger.records import Status, UnixTime

FORMAT = 1
MAX_FIGURE = 1e30
Figure = Annotated[float, Meta(ge=0, le=MAX_FIGURE)]
# A `Usage` as a plain row, which is quick to store and to add up.
Vector = Annotated[tuple[Figure, ...], Meta(min_length=5, max_length=5)]
ZERO: Vector = astuple(Usage())
# One record that adds this many times the largest budget ever set is no honest run's.
_ABSURD_FACTOR = 100
_ABSURD_SUM_FACTOR = 1e6  # runs that only warn can go on for long


def vector(usage: Usage) -> Vector:
    """Figures that cannot be stored, such as a cost below zero, become the nearest that can."""
    return tuple(min(max(0.0, float(value)), MAX_FIGURE) for value in astuple(usage))


def place(amount: Amount) -> int:
    """Where the amount's dimension is in a `Vector`."""
    return Usage.__struct_fields__.index(amount.dimension)


class StoredTerms(Struct, frozen=True, kw_only=True):
    format: int
    terms: Terms
    largest: Vector  # of all budgets so far; 0 where there has been none
    lowered: int = 0  # how often the budget was made tighter, which lets runs give up their slices

    def is_absurd(self, claim: Claim, before: Claim | None) -> bool:
        figures = zip(claim.limit, before.limit if before else ZERO, self.largest, strict=True)
        return any(map(gt, claim.spent, claim.limit)) or any(
            0 < _ABSURD_FACTOR * most < new - old for new, old, most in figures
        )

    def is_absurd_sum(self, total: Vector) -> bool:
        figures = zip(total, self.largest, strict=True)
        return any(most and not 0 <= value <= _ABSURD_SUM_FACTOR * most for value, most in figures)


class Process(Struct, frozen=True, array_like=True, gc=False):
    machine: str
    pid: int
    born: float | None


class Claim(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """All that the books know of one attempt. A later claim replaces an earlier one."""

    holder: Holder
    version: int
    time: UnixTime  # by the holder's clock
    spent: Vector
    limit: Vector  # at least `spent`; the difference is reserved, or after its end is an estimate
    good_until: UnixTime = 0.0  # that difference counts against the months up to then
    time_limit: float | None = None  # when the scheduler will end it
    earmark: Vector | None = None  # what it needs from `time` on in order to finish
    per_second: Vector = ZERO
    peak_per_second: Vector = ZERO
    renew_seconds: Figure = 0.0
    status: Status = "running"
    agent: Process | None = None
    rank: Process | None = None  # which would start another agent
    # Set if another run or command wrote this claim, from what it found out about the holder:
    evidence: Literal["agent_gone", "bound", "ledger"] | None = None

    @property
    def is_open(self) -> bool:
        """Whether its ledger could still tell the books anything."""
        return self.status == "running" or self.evidence == "bound"

    @property
    def held(self) -> Vector:
        return tuple(limit - spent for limit, spent in zip(self.limit, self.spent, strict=True))


class Entry(Struct, frozen=True):
    segment: int  # so that a copy of the file in another place is not taken for news
    claim: Claim


class Problem(Struct, frozen=True):
    time: UnixTime
    text: str
