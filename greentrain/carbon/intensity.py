"""A grid intensity together with what kind of figure it is."""

from __future__ import annotations

from typing import Literal, Protocol

from msgspec import Struct

Basis = Literal["direct", "life-cycle", "unknown"]


class Intensity(Struct, frozen=True, omit_defaults=True):
    """The carbon of a kWh from the grid, with where the figure comes from. Ledgers store it."""

    grams_per_kwh: float
    source: str  # for a person to read; never holds a token
    place: str | None = None
    signal: Literal["average", "marginal", "unknown"] = "unknown"
    basis: Basis = "unknown"
    filled: str = ""  # the rule that supplied it, if the source had no value for this time
    # What the value stands for, which sets the range of the report's figures.
    resolution: Literal["given", "world", "yearly", "series"] = "given"


class IntensitySource(Protocol):
    """Gives the intensity at any time: a constant, a series from a file, or a live service."""

    def at(self, unix_time: float) -> Intensity:
        """The value in force. It never blocks and never raises."""

    def close(self) -> None:
        """Only a live service has something to release."""
        return


class ConstantIntensity(IntensitySource):
    def __init__(self, intensity: Intensity) -> None:
        self._intensity = intensity

    def at(self, unix_time: float) -> Intensity:
        return self._intensity
