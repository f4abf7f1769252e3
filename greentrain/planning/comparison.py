"""Choices side by side, and the best of them under the user's limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from greentrain.control.policies.power_limit import HEADROOM
from greentrain.core.errors import SettingError
from greentrain.core.formatting import format_time
from greentrain.core.units import DAY
from greentrain.planning.choice import Predictor, RunChoice
from greentrain.planning.model.layout import ParallelLayout
from greentrain.planning.pricing import price
from greentrain.planning.request import MAX_CHOICES, Request
from greentrain.planning.result import FITS, RunEstimate, Setup
from greentrain.settings import Settings

AS_ASKED = "as asked"
SHOWN_FACTORS = (0.5, 2.0)
TRIED_FACTORS = ((0.5, 2.0), (0.25, 4.0), (0.125, 8.0))


class ChoiceComparison:
    """`estimates` holds what was asked for, and then variations of the first, one change each."""

    def __init__(self, request: Request, predictor: Predictor, asked: Sequence[RunChoice]) -> None:
        if len(asked) > MAX_CHOICES:
            raise SettingError(f"the lists make {len(asked)} choices; the limit is {MAX_CHOICES}")
        self._request, self._predictor = request, predictor
        self.estimates: dict[RunChoice, RunEstimate] = {}
        self.refusals: list[str] = []
        self._asked = self._possible(asked)
        self.first = self._asked[0]
        self._first_setup = predictor.pace(self.first).setup
        self.estimates |= self._priced([*self._asked, *self._variations()])

    def best(self) -> RunChoice | None:
        """Ranked by surest fit, then nearest GPU count, then earliest end or least energy."""
        settings = self.first.place.settings
        if not settings.may_cap:
            return None
        found = self._priced(self._tunings(self._asked))
        for factors in TRIED_FACTORS:
            if any(self._rank(*item)[0] == 0 for item in found.items()):
                break
            found |= self._priced(self._tunings(_resized(self.first, factors)))
        best = min(found, key=lambda choice: self._rank(choice, found[choice]))
        if self._rank(best, found[best])[0] == FITS.index("no"):
            return None
        self.estimates.setdefault(best, found[best])
        return best

    def delayed(self, choice: RunChoice, start: float) -> tuple[RunChoice, bool]:
        """Add `choice` with a later, cleaner start, and say whether the wait is advisable."""
        later = replace(choice, place=replace(choice.place, start=start))
        now = self.estimates[choice]
        label = f"{now.label}, start {format_time(start)}".removeprefix(f"{AS_ASKED}, ")
        self.estimates[later] = price(self._predictor.pace(choice), later.place, label)
        before, after = self._rank(choice, now)[0], self._rank(later, self.estimates[later])[0]
        # Under a budget the aim is to end early, so waiting has to make the fit surer.
        surer = after < before or (after == before and _saves_energy(choice.place.settings))
        return later, surer and after < FITS.index("no")

    def _possible(self, asked: Sequence[RunChoice]) -> list[RunChoice]:
        possible, errors = [], []
        for choice in asked:
            try:
                self._predictor.pace(choice)
                possible.append(choice)
            except SettingError as error:
                errors.append(error)
        if not possible:
            raise errors[0]
        self.refusals = list(dict.fromkeys(f"Left out: {error}." for error in errors))
        return possible

    def _variations(self) -> Iterator[RunChoice]:
        first, predictor = self.first, self._predictor
        yield from (replace(first, layout=layout) for layout in self._other_layouts(first))
        if len(self._asked) == 1:
            yield from _resized(first, SHOWN_FACTORS)
            others = predictor.precisions(first)
            yield from (replace(first, precision=precision) for precision in others)
            yield from self._capped(first)

    def _other_layouts(self, choice: RunChoice) -> Iterator[ParallelLayout]:
        if len(self._asked) == 1 or not self._first_setup.fits_memory:
            with suppress(SettingError):
                layouts = self._predictor.layouts(choice)
                yield from (layout for layout in layouts if layout != self._first_setup.layout)

    def _capped(self, choice: RunChoice) -> Iterator[RunChoice]:
        if choice.place.may_cap and not self._request.cap:
            with suppress(SettingError):
                levels = self._predictor.levels(choice)
                if (top := self._top_level(choice)) < 1:  # greentrain would not go above it
                    levels = [top, *(level for level in levels if level < top)]
                yield from (replace(choice, level=level) for level in levels)

    def _top_level(self, choice: RunChoice) -> float:
        """The highest cap that keeps the power limit; 1 if none is needed, or none does."""
        settings = choice.place.settings
        if settings.power_limit is None or not choice.place.may_cap:
            return 1.0
        for percent in range(100, 0, -1):
            with suppress(SettingError):  # outside what the predictor knows
                pace = self._predictor.pace(replace(choice, level=percent / 100))
                watts = pace.watts.in_scope(settings.scope, settings.pue)
                if watts <= settings.power_limit * (1 - HEADROOM if percent < 100 else 1):
                    return percent / 100
        return 1.0

    def _tunings(self, choices: Iterable[RunChoice]) -> Iterator[RunChoice]:
        """Each choice under every layout, cap and precision that the user left open or allowed."""
        for choice in choices:
            allowed = () if self._request.precision else choice.place.settings.precisions
            layouts: list[ParallelLayout | None] = [None]
            if not self._first_setup.fits_memory:
                layouts += list(self._other_layouts(choice))
            for precision, layout in product((choice.precision, *allowed), layouts):
                tuned = replace(choice, precision=precision, layout=layout)
                yield from (tuned, *self._capped(tuned))

    def _priced(self, choices: Iterable[RunChoice]) -> dict[RunChoice, RunEstimate]:
        estimates = {}
        for choice in dict.fromkeys(choices):
            with suppress(SettingError):  # a variation that nobody asked for may be impossible
                pace = self._predictor.pace(choice)
                estimates[choice] = price(pace, choice.place, self._label(choice, pace.setup))
        return estimates

    def _rank(self, choice: RunChoice, estimate: RunEstimate) -> tuple[int, float, float]:
        settings = choice.place.settings
        fits = estimate.fits or ("yes" if estimate.fits_memory else "no")
        if settings.max_slowdown is not None and choice.level < 1:
            with suppress(SettingError):  # a pilot may have run capped throughout
                top = self._predictor.pace(replace(choice, level=self._top_level(choice)))
                if estimate.days.mid * DAY > top.seconds.mid * (1 + settings.max_slowdown + 1e-9):
                    fits = "no"
        distance = min(abs(math.log(choice.gpus / asked.gpus)) for asked in self._asked)
        aim = getattr(estimate, f"{settings.scope}_kwh" if _saves_energy(settings) else "days")
        return FITS.index(fits), distance, aim.mid

    def _label(self, choice: RunChoice, setup: Setup) -> str:
        """What sets this choice apart from the others."""

        def differs(name: str) -> bool:
            return any(getattr(choice, name) != getattr(other, name) for other in self._asked)

        site = choice.place.site
        parts = {
            site.name if site else "": differs("place"),
            setup.gpu: differs("gpu"),
            f"{setup.gpus} GPU{'s' * (setup.gpus > 1)}": differs("gpus"),
            f"batch {setup.global_batch}": setup.global_batch != self._first_setup.global_batch,
            setup.precision or "": differs("precision"),
            f"cap {setup.cap or 'as found'}": differs("level"),
            str(setup.layout): choice.layout is not None,
        }
        return ", ".join(text for text, shown in parts.items() if shown and text) or AS_ASKED


def _resized(choice: RunChoice, factors: Iterable[float]) -> list[RunChoice]:
    counts = (choice.gpus * factor for factor in factors)
    return [replace(choice, gpus=round(gpus)) for gpus in counts if gpus.is_integer()]


def _saves_energy(settings: Settings) -> bool:
    """Whether the aim is the least energy. Under a budget or a lone power limit it is speed."""
    return not settings.budget and (settings.has_goal or settings.power_limit is None)
