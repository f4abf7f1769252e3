"""What the checks that train have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from greentrain.core.energy import add_meters
from greentrain.hardware.interface import DeviceRef
from greentrain.hardware.node import open_hardware
from greentrain.settings import Settings
from greentrain.training.gpu.devices import rank_view
from greentrain.training.monitor import Monitor

READ_SECONDS = 5.0


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="greentrain-doctor-", ignore_cleanup_errors=True) as name:
        yield Path(name)


class Harness:
    """Opens monitors and meters for the checks, with settings that change no device."""

    def __init__(self, settings: Settings, seconds: float) -> None:
        self.seconds = seconds  # the length of one measurement
        self.given = {key: settings.given[key] for key in ("sensors",) if key in settings.given}
        self.given |= {"power_caps": "off", "scope": "gpu", "standalone": True, "quiet": True}
        self.settings = Settings.parse(self.given)

    @contextmanager
    def monitor(self, **settings: Any) -> Iterator[Monitor]:
        with (
            scratch_folder() as folder,
            Monitor(run_dir=folder / "run", **self.given | settings) as monitor,
        ):
            yield monitor

    @contextmanager
    def meter(self, simulated: DeviceRef | None = None) -> Iterator[Callable[[], float]]:
        """Reads the joules of this process's GPU, apart from any monitor."""
        hardware = open_hardware(self.settings, [rank_view(simulated)])

        def gpu_joules() -> float:
            joules = [state.joules for state in hardware.read(READ_SECONDS)]
            return add_meters(hardware.meters, joules).gpu_joules or 0.0

        try:
            yield gpu_joules
        finally:
            hardware.close(READ_SECONDS)
