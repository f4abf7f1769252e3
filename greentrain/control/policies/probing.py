"""Which level to measure next: one whose expected gain over the remaining steps repays the try."""

from __future__ import annotations

import math
from collections.abc import Collection

from msgspec import Struct

from greentrain.control.cost import Cost, Rate
from greentrain.control.estimator.curve import Curve
from greentrain.control.estimator.kalman import Scatter
from greentrain.control.estimator.sampling import Noise
from greentrain.control.mixing import Mix

FIRST_STRIDE = 0.26  # how far below the lowest measured level a probe may go
STRIDE = 0.17
PROBE_RISK = 0.1  # added to its regret: in a short run, a few poor probes lose the budget
BENEFIT_OF_DOUBT = 1.01
PATIENCE_SHARE = 0.1
ROOM_SHARE = 0.2  # the most that one probe may take of the room under a limit
SMALLEST_GAIN = 2e-4  # of the remaining run; a change of cap for less is only noise in the log
EXACT = Scatter(1e-10, 1.0, 1e-10)


class Probe(Struct, frozen=True):
    level: float
    steps: float
    is_new: bool


class Prospect(Struct, frozen=True):
    """What a probe must pay for, in steps."""

    remaining: float
    shortest: float
    settling: float
    run_steps: float
    probed_share: float = 0.0  # of the run, spent on probes so far

    @property
    def is_long(self) -> bool:
        return self.remaining > 100 * self.shortest


def reachable(curve: Curve, exchange: Rate, baseline: float) -> list[int]:
    """Levels are tried a stride at a time, and only while one further down could be better."""
    measured = curve.measured
    lowest = measured[-1]
    floor, step = curve.levels[lowest], curve.cost(lowest)
    slowdown = step.seconds / min(curve.cost(index).seconds for index in measured) - 1
    if slowdown < 0.08 or step.watts > 0.9 * curve.cost(0).watts:
        stride = max(STRIDE if lowest else FIRST_STRIDE, curve.stride * 1.01)
        floor -= stride if slowdown < 0.3 else 0.0
    elif lowest + 1 < len(curve.levels):
        above = max((i for i in measured if curve.levels[i] >= floor + curve.stride / 2), default=0)
        depth = math.log(curve.levels[above] / floor)
        slope = math.log(step.seconds / curve.cost(above).seconds) / depth
        # At best, time goes on growing as it has, and power falls as fast as the lever allows.
        deeper = floor / curve.levels[lowest + 1]
        seconds = step.seconds * deeper ** max(0.0, slope)
        at_best = Cost(seconds, seconds * step.watts / deeper**curve.power_slope)
        if exchange.of(at_best) < BENEFIT_OF_DOUBT * baseline:
            floor -= curve.stride * 1.51
    levels = curve.levels[: lowest + curve.reach + 1]
    return [index for index, level in enumerate(levels) if level >= floor]


def best_probe(
    curve: Curve, mix: Mix, noise: Noise, prospect: Prospect, barred: Collection[float]
) -> Probe | None:
    main = curve.index((mix.spare if mix.spare_share >= 0.5 else mix.keen).level)
    in_mix = (curve.index(mix.keen.level), curve.index(mix.spare.level))
    # Shared levels lie close together, and a limit on time leaves little room beyond their knee.
    is_narrow = curve.is_shared and not any(limit.rate.per_joule for limit in mix.limits)
    rate = _measured_exchange(curve, mix) if is_narrow else mix.exchange
    baseline = min(rate.of(curve.cost(index)) for index in in_mix)
    risk = PROBE_RISK * min(1.0, 50 * prospect.shortest / prospect.run_steps)
    # Where probes go on and on, the noise is not what the filter takes it for.
    best, best_return = None, 1 + (prospect.probed_share / PATIENCE_SHARE) ** 4
    for index in reachable(curve, rate, baseline):
        level = curve.levels[index]
        if index in in_mix or level in barred or baseline <= 0:
            continue
        step = curve.cost(index)
        regret = rate.of(step) / baseline - 1
        weights = rate.per_second * step.seconds / baseline, rate.per_joule * step.joules / baseline
        doubt = curve.belief.shift(index, main, weights, EXACT)
        if doubt <= max(1e-9, regret / 4):
            continue
        # Measuring for less than it takes to match the doubt would not change any choice.
        steps = max(
            prospect.shortest, min((noise.step_ratio / doubt) ** 2, prospect.remaining / 20)
        )
        shift = curve.belief.shift(index, main, weights, noise.scatter(steps, steps * step.seconds))
        gain = _expected_gain(regret, shift + 1e-9)
        if not mix.feasible:  # what goes beyond making the run fit only buys time
            gain -= 0.8 * _expected_gain(regret + mix.excess, shift + 1e-9)
        spent = steps + prospect.settling
        most = _most_share(curve, mix, step) if mix.feasible else math.inf
        if spent / prospect.remaining > ROOM_SHARE * most:
            continue
        gain *= min(1.0, most) if is_narrow else 1.0
        price = spent * (max(regret, 0.0) + risk) + SMALLEST_GAIN * prospect.remaining
        payback = gain * (prospect.remaining - 2 * spent) / price
        if payback > best_return:
            best, best_return = Probe(level, steps, is_new=not curve.steps[index]), payback
    return best


def deeper_probe(curve: Curve, prospect: Prospect, barred: Collection[float]) -> Probe | None:
    """Before a budget is given up: go on down while the caps so far hardly lower the draw."""
    lowest = curve.measured[-1]
    if lowest + 1 == len(curve.levels) or curve.levels[lowest + 1] in barred:
        return None
    if not prospect.is_long or curve.cost(lowest).watts < 0.9 * curve.cost(0).watts:
        return None
    return Probe(curve.levels[lowest + 1], prospect.shortest, is_new=True)


def _measured_exchange(curve: Curve, mix: Mix) -> Rate:
    """Without the margins on its two levels, by which any level between them would look poor."""
    more = curve.cost_at(mix.keen.level) - curve.cost_at(mix.spare.level)
    is_trade = more.seconds * more.joules < 0
    return Rate(abs(more.joules), abs(more.seconds)) if is_trade else mix.exchange


def _most_share(curve: Curve, mix: Mix, step: Cost) -> float:
    """Of the remaining steps, that could cost this much before a limit has no room left."""
    most = math.inf
    for limit in mix.limits:
        least = min(limit.rate.of(curve.cost(index)) for index in curve.measured)
        if (more := limit.rate.of(step) - least) > 0:
            most = min(most, (limit.per_step - least) / more)
    return most


def _expected_gain(regret: float, sigma: float) -> float:
    """The mean of max(0, x) for a normal x around -regret."""
    z = -regret / sigma
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return sigma * (z * math.erfc(-z / math.sqrt(2)) / 2 + density)
