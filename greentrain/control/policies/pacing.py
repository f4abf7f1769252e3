"""Choosing the level: the best mix of those measured, or a probe of another."""

from __future__ import annotations

import math

from msgspec import Struct
from msgspec.structs import replace

from greentrain.control.cost import TIME, Cost, Limit
from greentrain.control.estimator import kalman as belief
from greentrain.control.estimator.curve import Curve
from greentrain.control.estimator.sampling import Noise
from greentrain.control.estimator.savings import SLOWDOWN_SIGMAS, Savings, slowdown_margin
from greentrain.control.mixing import Mix, Point, best_mix
from greentrain.control.outlook import Outlook
from greentrain.control.policies.probing import Probe, Prospect, best_probe, deeper_probe

# The level with room to spare runs first, until it is owed this share of the remaining steps, and
# again once it is owed the larger one. Each round is a sixth of the last, so changes stay few.
LEAVE_SPARE_SHARE = 0.05
RETURN_SPARE_SHARE = 0.25
FINAL_STEPS, FINAL_SECONDS = 18, 0.6  # in which no dearer level is begun


class Slowdown(Struct, frozen=True):
    """The user's limit on lost time, and how much has been lost."""

    ratio: float
    savings: Savings
    plain: Cost

    def limit(self, curve: Curve, remaining: float, step_noise: float) -> Limit:
        saved = self.savings.total(curve, self.plain).seconds
        allowed = self.ratio * (self.savings.step_seconds + saved) + saved
        margin = self.savings.doubtful_seconds(curve)
        # Orders take a step or two to act, during which the wrong level of a mix may still run.
        margin += self.plain.seconds * (0.3 + step_noise)
        return Limit(TIME, self.plain.seconds * (1 + self.ratio) + (allowed - margin) / remaining)


class Pacer:
    def __init__(self) -> None:
        self.level = 1.0
        self.probe: Probe | None = None
        self.barred: set[float] = set()  # levels that were ordered and did not take effect
        self._checked_top = False
        self._probed_steps = 0.0

    def points(self, curve: Curve) -> list[Point]:
        return [
            Point(curve.levels[index], curve.cost(index))
            for index in curve.measured
            if curve.levels[index] not in self.barred
        ] or [Point(1.0, curve.cost(0))]

    def mix(self, curve: Curve, outlook: Outlook, slowdown: Slowdown | None) -> Mix:
        """Under a budget, the fastest mix that fits. Otherwise the most frugal that is in time."""
        points = self.points(curve)
        doubt = min(0.05, outlook.doubt(curve.error(curve.index(self.level))))
        if outlook.budgets:
            if outlook.remaining < FINAL_STEPS + FINAL_SECONDS / outlook.reserve.step.seconds:
                # A dearer step makes the guard keep more back, with no time left to save it.
                most = curve.cost_at(self.level).joules
                points = [point for point in points if point.step.joules <= most] or points
            return best_mix(points, outlook.pacing_limits(doubt), fastest=True)
        limits = outlook.deadline_limits(doubt)
        if slowdown is not None:
            limits.append(slowdown.limit(curve, outlook.remaining, outlook.step_noise))
            points = [cautious(point, curve) for point in points]
        return best_mix(points, limits, fastest=False)

    def follow(self, mix: Mix, curve: Curve, outlook: Outlook) -> None:
        self.probe = None
        if self._is_good_enough(mix, curve, outlook):
            return
        threshold = LEAVE_SPARE_SHARE if self.level == mix.spare.level else RETURN_SPARE_SHARE
        self.level = (mix.spare if mix.spare_share > threshold else mix.keen).level

    def _is_good_enough(self, mix: Mix, curve: Curve, outlook: Outlook) -> bool:
        """Whether the present level fits the budgets, and the mix would win next to no time."""
        step = curve.cost_at(self.level)
        is_alone = mix.feasible and mix.keen == mix.spare and mix.keen.level == 1
        if not outlook.budgets or is_alone or self.level in self.barred:
            return False
        lost_steps = (step.seconds / mix.step.seconds - 1) * outlook.remaining
        fits = all(limit.rate.of(step) <= limit.per_step for limit in mix.limits)
        return fits and lost_steps < 0.2 + 1e-4 * outlook.seen.mark.step

    def explore(
        self, curve: Curve, mix: Mix, noise: Noise, prospect: Prospect, needs_baseline: bool
    ) -> None:
        """Start a probe if one is worth it. `needs_baseline`: a limit is relative to level 1."""
        self.probe = None
        if mix.exchange.per_joule == 0 and (curve.measured == [0] or not mix.feasible):
            return  # only time counts, so nothing is touched
        if prospect.is_long:
            curve.refine_around(mix.keen.level)
            curve.refine_around(mix.spare.level)
        prospect = replace(prospect, probed_share=self._probed_steps / prospect.run_steps)
        self.probe = best_probe(curve, mix, noise, prospect, self.barred)
        if self.probe is None and mix.feasible:
            self.probe = self._probe_of_top(curve, mix, noise, prospect, needs_baseline)
        elif self.probe is None:
            self.probe = deeper_probe(curve, prospect, self.barred)
        if self.probe is not None:
            self.level = self.probe.level
            self._probed_steps += prospect.shortest + prospect.settling

    def _probe_of_top(
        self, curve: Curve, mix: Mix, noise: Noise, prospect: Prospect, needs_baseline: bool
    ) -> Probe | None:
        if not self._checked_top and prospect.is_long:
            # Level 1 was measured first, when a slow warm-up may not have been over.
            self._checked_top = True
            return Probe(1.0, prospect.shortest, is_new=False)
        main = curve.index(mix.keen.level if mix.spare_share < 0.5 else mix.spare.level)
        gap = curve.belief.gap_variance(main, 0, belief.TIME)
        if not needs_baseline or gap <= 0 or mix.exchange.per_second <= 0:
            return None
        # A surer baseline frees some of the margin on the slowdown, which is worth energy.
        steps = max(prospect.shortest, prospect.remaining / 100)
        learned = (
            curve.belief.shift(0, main, (1.0, 0.0), noise.scatter(steps, steps * mix.step.seconds))
            ** 2
        )
        freed = SLOWDOWN_SIGMAS * (math.sqrt(gap) - math.sqrt(max(0.0, gap - learned)))
        gain = freed * mix.step.seconds * mix.exchange.per_second * prospect.remaining
        regret = mix.exchange.of(curve.cost(0)) - mix.exchange.of(mix.step)
        worth_it = gain > (steps + prospect.settling) * max(regret, 0.0) and freed > 1e-4
        return Probe(1.0, steps, is_new=False) if worth_it else None


def cautious(point: Point, curve: Curve) -> Point:
    margin = slowdown_margin(curve, curve.index(point.level))
    return Point(point.level, Cost(point.step.seconds * margin, point.step.joules))
