"""What passes between a run and an allowance. Amounts are within the allowance's scope."""

from __future__ import annotations

from msgspec import Struct

from greentrain.core.energy import Scope, Usage
from greentrain.core.units import Amount
from greentrain.ledger.records import AllowanceState


class Terms(Struct, frozen=True, kw_only=True):
    budget: tuple[Amount, ...]
    scope: Scope = "facility"
    per_month: bool = False


class Holder(Struct, frozen=True, kw_only=True):
    """The attempt that draws on the allowance."""

    id: str  # the attempt's; an agent that replaces another goes on under the same id
    run_id: str
    name: str
    user: str
    project: str | None = None
    run_dir: str = ""


class Need(Struct, frozen=True, kw_only=True):
    """What a run says each time that it renews its slice."""

    spent: Usage  # by this attempt so far
    per_second: Usage  # at its present draw
    least: Usage  # that it must hold unspent to go on: its reserve, and a few steps
    to_finish: Usage | None = None  # for the rest of its work, with `least`; None if unknown


class Slice(Struct, frozen=True, kw_only=True):
    """The allowance's answer. Figures count from the attempt's start, like `Need.spent`."""

    terms: Terms
    limit: Usage  # the attempt may spend this much, even if it never reaches the folder again
    expected: Usage  # at least `limit`: what it can count on in all, for pacing and annealing
    is_last: bool  # it is short of `least`, and nothing more is to be had
    good_for_seconds: float  # from the call; after that, others may have been given the rest
    renew_seconds: float  # until the next renewal, unless the run needs more sooner
    state: AllowanceState
    used_by: str = ""  # if `is_last`: who has spent or holds the allowance, as a sentence
    problems: tuple[str, ...] = ()  # such as a damaged file, as sentences for the user
