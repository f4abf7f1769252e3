"""One way to run the job, and the interface of whatever predicts its pace."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from greentrain.control.types import Range
from greentrain.core.energy import Energy
from greentrain.core.errors import SettingError, naming
from greentrain.core.gpus import Gpu, gpu_named
from greentrain.core.servers import site_with
from greentrain.planning.grid import GridIntensity
from greentrain.planning.model.layout import ParallelLayout
from greentrain.planning.model.shape import Shape
from greentrain.planning.result import Setup
from greentrain.settings import Settings
from greentrain.sites import Site

MAX_GPUS = 10**6
# Real time over the model's time: from the model's own error up to untuned code with restarts.
TUNED = Range(0.95, 1.0, 2.37)


@dataclass(frozen=True, eq=False)
class Placement:
    """Where and when the job runs, and under which settings."""

    settings: Settings
    site: Site | None
    grid: GridIntensity
    start: float
    deadline: float | None  # Unix time, like `start`

    @property
    def seconds_allowed(self) -> float | None:
        return None if self.deadline is None else self.deadline - self.start

    @property
    def may_cap(self) -> bool:
        if self.settings.power_caps == "off":
            return False
        return self.site is None or bool(self.site.cap_flag or self.settings.cap_command)

    def site_gpu(self) -> Gpu | None:
        if self.site is None or self.site.gpu is None:
            return None
        with naming(f"{self.site.path}: gpu"):
            return gpu_named(self.site.gpu)

    def check_size(self, gpus: int, nodes: int) -> None:
        if gpus > MAX_GPUS:
            raise SettingError(f"{gpus:,} GPUs are too many; the limit is {MAX_GPUS:,}")
        if self.site and self.site.nodes and nodes > self.site.nodes:
            raise SettingError(
                f"{gpus:,} GPUs take {nodes:,} nodes, but {self.site.name} has {self.site.nodes:,}"
            )

    def other_gpu_warnings(self, gpu_name: str) -> Iterator[str]:
        if (site := self.site) and not site_with(site, gpu_name):
            yield f"{site.name} has {site.gpu}, not {gpu_name}; only its PUE and grid are used."


@dataclass(frozen=True)
class RunChoice:
    """One way to run the job."""

    place: Placement
    gpu: Gpu | None  # None for a pilot's GPU that is not in the table
    gpus: int
    precision: str | None
    level: float = 1.0  # the cap over the default limit
    layout: ParallelLayout | None = None  # None: as the request describes it


@dataclass(frozen=True)
class Pace:
    """What a predictor expects of a choice, before it is priced."""

    setup: Setup
    seconds: Range
    watts: Energy  # what the whole job uses in a second
    low_power_ratio: float  # the low estimate's power over the middle one's


class Predictor(Protocol):
    """The analytic model, or a pilot run. An impossible choice raises SettingError."""

    basis: str
    shape: Shape | None
    place_settings: dict[str, object]  # where the job runs, unless the user says otherwise

    def asked(self, place: Placement) -> list[RunChoice]:
        """Every combination of the values that the request lists."""

    def pace(self, choice: RunChoice) -> Pace: ...

    def levels(self, choice: RunChoice) -> list[float]:
        """Caps worth a look."""

    def precisions(self, choice: RunChoice) -> list[str]:
        """Other precisions worth a look."""

    def layouts(self, choice: RunChoice) -> list[ParallelLayout]:
        """Other layouts worth a look."""

    def assumptions(self, choice: RunChoice) -> Iterator[str]: ...

    def warnings(self, choice: RunChoice) -> Iterator[str]: ...
