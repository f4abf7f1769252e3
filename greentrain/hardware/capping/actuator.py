"""Moving one lever on the job's GPUs, together or each by itself, in the background."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from statistics import fmean

from greentrain.core.energy import Lever, LeverKind
from greentrain.core.formatting import format_lever
from greentrain.hardware.capping.leased_knob import LeasedKnob, Unreadable
from greentrain.hardware.capping.restorer import Restorer
from greentrain.hardware.capping.site_command import COMMAND_SECONDS
from greentrain.hardware.notices import NoticeQueue
from greentrain.hardware.selection.gpu_users import Objection, Undecided
from greentrain.hardware.sensor import (
    NotPermitted,
    Sensor,
    SensorError,
    Unsupported,
    attempt,
    explain,
)
from greentrain.hardware.simulated import requested
from greentrain.hardware.threads import NoAnswer, RepeatingThread, run_all
from greentrain.settings import Settings

DRIVER_SECONDS = 5.0
WATCH_SECONDS = 5.0  # between looks for another job on the same GPUs
UNDECIDED_SECONDS = 1.0
Levels = tuple[float, ...]  # one for each GPU, or one for all
_AS_FOUND: Levels = (1.0,)
_TOLD_APART = (NoAnswer, NotPermitted, Unreadable, Unsupported)
_NAMES = {"power_cap": "power caps", "clock": "clock ceilings"}


def capping_advice(site: str | None) -> str:
    """What a user who may not cap can do."""
    from greentrain.sites import load_site

    flag = site and attempt(lambda: load_site(site).cap_flag)
    if flag:
        return f"This site takes a cap at submission, with {flag.replace('{watts}', 'WATTS')}."
    if os.geteuid() == 0:
        return (
            "Even root is refused in a container without CAP_SYS_ADMIN, and in most virtual "
            "machines. A cap_command that your site allows may still work."
        )
    return (
        "Capping needs root, or a cap_command that your site allows, such as 'sudo-nvidia-smi'; "
        "some schedulers take a cap at submission."
    )


class Actuator:
    def __init__(
        self,
        settings: Settings,
        notices: NoticeQueue,
        objection: Callable[[Sequence[Sensor]], Objection | None],
        changed: Callable[[], None],
    ) -> None:
        """`objection` says why some GPUs must not be touched. `changed` follows each change."""
        self._command = () if requested(settings) else settings.cap_command  # it is for real GPUs
        self._site = settings.site
        self._insists = settings.power_caps == "require"
        self._notices = notices
        self._returner = Restorer(notices)
        self._objection = objection
        self._changed = changed
        self._seconds = 3 * COMMAND_SECONDS if self._command else DRIVER_SECONDS
        self._gpus: tuple[Sensor, ...] = ()
        self._holds: list[LeasedKnob] = []
        self._wanted = _AS_FOUND
        self._applied: tuple[tuple[Sensor, ...], Levels] = ((), _AS_FOUND)
        self._watched = time.monotonic()
        self._released = False
        self._covers, self._refused_covers = 0, -1
        self.lever: Lever | None = None
        self.refusal: str | None = None
        self._lane = RepeatingThread(self._work)

    @property
    def level(self) -> float | None:
        gpus, levels = self._applied
        if not self._holds:
            return 1.0
        return fmean(levels) if (gpus, levels) == (self._gpus, self._wanted) else None

    def cover(self, gpus: Sequence[Sensor]) -> None:
        """These are the job's GPUs now. The list only grows."""
        self._gpus = tuple(gpus)
        self._covers += 1
        self._watched = -math.inf
        self._lane.poke()

    def set_level(self, level: float, each: Sequence[float] = ()) -> None:
        """`each` counts only if it has a level for every GPU."""
        lever, asked = self.lever, each if each and len(each) == len(self._gpus) else (level,)
        if lever and not self._released and not any(map(math.isnan, asked)):
            levels = tuple(min(1.0, max(lever.lowest_level, one)) for one in asked)
            if levels != self._wanted:
                self._wanted = levels
                self._lane.poke()

    def release(self) -> None:
        self._released, self._wanted = True, _AS_FOUND
        self._lane.poke()

    def wait(self, seconds: float) -> bool:
        return self._lane.wait(time.monotonic() + seconds, even_if_hung=True)

    def close(self, seconds: float) -> None:
        """May be called again, to wait longer."""
        deadline = time.monotonic() + seconds
        self.release()
        self.wait(seconds)
        if not self._returner.close(deadline) or any(hold.changed for hold in self._holds):
            self._notices.add(
                "restore-late",
                "A GPU's setting may not be back as it was found, because its driver does not "
                "answer. Run `greentrain restore` on this node.",
            )

    def _work(self) -> float | None:
        covers = self._covers
        if self._released:
            self._let_go()
            return None
        try:
            if covers != self._refused_covers:
                self._steer()
        except Undecided as error:
            self._notices.add("lever-waits", f"GPUs are not capped yet: {error}.", warning=False)
            return UNDECIDED_SECONDS
        except Exception as error:
            had_lever = self.lever is not None
            # Another job may leave. The rest is tried again only if the job comes to hold more.
            if had_lever or not isinstance(error, Objection):
                self._refused_covers = covers
            self._let_go()
            self.refusal = f"{explain(error).rstrip('.')}."
            if had_lever:
                self._notices.add("lever-lost", f"GPUs are no longer capped: {self.refusal}")
            else:
                if isinstance(error, NotPermitted):
                    self.refusal += f" {capping_advice(self._site)}"
                self._notices.add("lever", f"GPUs cannot be capped: {self.refusal}")
        return WATCH_SECONDS

    def _let_go(self) -> None:
        self._returner.give_back(self._holds, self._seconds)
        if self._holds:
            self._changed()
        self._holds, self.lever = [], None
        self._wanted, self._applied = _AS_FOUND, ((), _AS_FOUND)

    def _steer(self) -> None:
        gpus, levels = self._gpus, self._wanted
        grown = len(gpus) > len(self._holds)
        if gpus and (grown or time.monotonic() - self._watched >= WATCH_SECONDS):
            self._watched = time.monotonic()
            objection = self._objection(gpus)
            if objection and not (isinstance(objection, Undecided) and self._insists):
                raise objection
        if grown:
            self._take(gpus[len(self._holds) :])
        if levels != self._applied[1] or (grown and min(levels) < 1):
            self._apply(self._applied[1], levels)
            self._changed()
        self._applied = (gpus, levels)

    def _apply(self, before: Levels, levels: Levels) -> None:
        """Those that go down go first, so that the sum never passes a limit on the way."""
        old, new = (dict(zip(self._holds, cycle(each), strict=False)) for each in (before, levels))
        for falls in (True, False):
            if holds := [hold for hold in self._holds if (new[hold] < old[hold]) == falls]:
                self._each(holds, lambda hold: hold.set_level(new[hold]))

    def _take(self, gpus: Sequence[Sensor]) -> None:
        routes: list[tuple[LeverKind, tuple[str, ...]]] = [("power_cap", ()), ("clock", ())]
        if self._holds:
            routes = [(self._holds[0].knob.kind, self._command)]
        elif self._command:
            routes = [("power_cap", self._command)]  # the command decides its own kind
        errors = []
        for kind, command in routes:
            holds: list[LeasedKnob] = []
            try:
                holds = [LeasedKnob(gpu, kind, command) for gpu in gpus]
                self._each(holds, LeasedKnob.take)
            except SensorError as error:
                self._returner.give_back(holds, self._seconds)
                errors.append(error)
                if isinstance(error, NoAnswer):
                    break
            else:
                self._holds += holds
                self._announce()
                return
        first, last = errors[0], errors[-1]
        if isinstance(first, Unsupported) and isinstance(last, Unreadable):
            raise Unsupported(f"{first}; {last.__cause__}")
        raise last if isinstance(first, Unsupported) and isinstance(last, NotPermitted) else first

    def _announce(self) -> None:
        kind = self._holds[0].knob.kind
        found = fmean(hold.found.enforced for hold in self._holds)
        lowest = max(hold.found.lowest / hold.found.enforced for hold in self._holds)
        self.lever = Lever(kind, found, lowest)
        route = self._command[0] if self._command else self._holds[0].sensor.source
        span = f"{format_lever(kind, found * lowest)} to {format_lever(kind, found)}"
        text = f"GPU {_NAMES[kind]} can be set ({route}), from {span}."
        self._notices.add("lever-found" if self.refusal else "lever", text, warning=False)

    def _each(self, holds: Sequence[LeasedKnob], action: Callable[[LeasedKnob], None]) -> None:
        results = run_all([partial(action, hold) for hold in holds], self._seconds)
        for hold, result in zip(holds, results, strict=True):
            if isinstance(result, Exception):
                kind = type(result) if isinstance(result, _TOLD_APART) else SensorError
                raise kind(f"{hold.sensor.name} ({hold.sensor.id}): {explain(result)}") from result
