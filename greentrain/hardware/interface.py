"""What the agent asks of a node's hardware. Ranks import this, so it stays light."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec import Struct

from greentrain.core.energy import Lever, Meter, MeterState


class DeviceRef(Struct, frozen=True, omit_defaults=True):
    """A device as a rank's framework identifies it."""

    kind: str  # "cuda", "hip", "xpu" or "simulated"
    uuid: str | None = None
    pci: str | None = None  # domain:bus:device in hex, as in "0000:c1:00"
    path: str | None = None  # a simulated GPU's state


class RankView(Struct, frozen=True, omit_defaults=True):
    """What one rank of this node can tell about the hardware it holds."""

    pid: int
    environ: dict[str, str] = {}  # its variables that `describes_hardware` picks
    devices: tuple[DeviceRef, ...] = ()  # the devices it is known to use
    will_tell: bool = False  # its framework supports GPUs, and will name them once it uses any
    unmonitored: bool = False  # it has no Monitor, so only the driver can name its devices
    wrapper: bool = False  # it is not a rank but `greentrain run`, around the job's command


class HardwareNotice(Struct, frozen=True):
    key: str
    text: str
    warning: bool = True
    detail: str = ""  # the driver's own words, which only `greentrain doctor` shows


class NodeHardware(Protocol):
    """One node's meters and lever. No method raises, and none waits longer than it is told to."""

    @property
    def meters(self) -> Sequence[Meter]:
        """The job's meters. The list only grows, and keeps its order."""

    @property
    def lever(self) -> Lever | None:
        """What can be set on every one of the job's GPUs, if anything."""

    @property
    def level(self) -> float | None:
        """The mean level as read back, or None while a change is under way."""

    def read(self, wait_seconds: float) -> Sequence[MeterState]:
        """Each meter's total as of now, in the order of `meters`. Totals never fall."""

    def add_devices(self, devices: Sequence[DeviceRef]) -> None:
        """A rank has begun to use these."""

    def keep(self, ids: Collection[str]) -> None:
        """Go on counting these meters, which the previous agent counted."""

    def set_level(self, level: float, each: Sequence[float] = ()) -> None:
        """Ask for a level. It is clamped, applied in the background under a lease, and read back.

        `each` gives the GPUs levels of their own, in the order of their meters.
        """

    def release(self) -> None:
        """Put back what was found, in the background, and change nothing from now on."""

    def take_notices(self) -> list[HardwareNotice]:
        """The notices added since the last call."""

    def close(self, wait_seconds: float) -> None:
        """Release, wait for that to take effect, and stop sampling."""


def describes_hardware(variable: str) -> bool:
    return variable.endswith("_VISIBLE_DEVICES") or variable.startswith(
        ("CUDA_DEVICE_", "GPU_DEVICE_", "ZE_", "ONEAPI_", "SLURM_", "PBS_")
    )
