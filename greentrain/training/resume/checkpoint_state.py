"""The monitor's part of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from greentrain.control.types import Cooldown
from greentrain.core.energy import Totals
from greentrain.core.errors import SettingError
from greentrain.ledger.lineage import sums_of
from greentrain.ledger.records import Lineage

_LARGEST = 1e30


class Origin(Struct, frozen=True, array_like=True):
    """The run that saved a checkpoint, and all that it had spent by then."""

    run_id: str
    lineage: Lineage
    folders: tuple[str, ...] = ()  # its run directory: from the working folder, and in full
    cooldown: Cooldown | None = None
    samples: float = 0.0  # of `Saved`, since the state can take no further key


class Saved(Struct, frozen=True):
    """A Monitor's state: the whole run's progress, and the run that it belongs to."""

    steps: int
    tokens: float
    origin: Origin | None = None
    samples: float = 0.0

    @property
    def cooldown(self) -> Cooldown | None:
        return self.origin.cooldown if self.origin else None


class _State(Struct):
    """Flat, and always with the same keys: torch.distributed.checkpoint loads only those it has,
    and fails on one that an older checkpoint lacks.
    """

    steps: int
    tokens: float
    runs: str = "{}"


class _Given(_State):
    samples: float | None = None  # an integration's, in place of the origin's


def to_state(saved: Saved) -> dict[str, Any]:
    runs = msgspec.json.encode(saved.origin or {}).decode()
    return asdict(_State(saved.steps, float(saved.tokens), runs))


def from_state(state: Mapping[str, Any]) -> Saved:
    try:
        found = msgspec.convert(state, _Given)
        runs = msgspec.json.decode(found.runs, type=Origin | dict[str, Totals])
    except (msgspec.ValidationError, msgspec.DecodeError) as error:
        raise SettingError(f"this is not the state_dict of a Monitor: {error}") from None
    origin = runs if isinstance(runs, Origin) else _from_sums(runs, found)
    if origin and not all(_is_possible(item.totals) for item in origin.lineage.attempts):
        raise SettingError("this is not the state_dict of a Monitor: its spending is impossible")
    samples = origin.samples if origin and found.samples is None else found.samples
    return Saved(found.steps, found.tokens, origin, samples or 0.0)


def _from_sums(runs: dict[str, Totals], state: _State) -> Origin | None:
    """For a state of the first release, which held each run's totals, its own run's last."""
    if not runs:
        return None
    *others, own = sums_of(runs)
    steps, tokens = state.steps, state.tokens
    own = replace(own, steps=steps, tokens=tokens, done_steps=steps, done_tokens=tokens)
    return Origin(own.run_id, Lineage(time=0.0, attempts=(*others, own)))


def _is_possible(totals: Totals) -> bool:
    """Only what a price series adds can be negative."""
    amounts = {**asdict(totals), **asdict(totals.energy)}
    return all(
        (-_LARGEST if name.endswith("surcharge") else 0) <= value <= _LARGEST
        for name, value in amounts.items()
        if isinstance(value, float)
    )
