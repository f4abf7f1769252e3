"""Everything that is learned from observations: curves, phases, noise and what was saved."""

from __future__ import annotations

import math

from msgspec.structs import replace

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.curve import Curve
from greentrain.control.estimator.memory import Memory, known_points, recalled_curve
from greentrain.control.estimator.sampling import Average, Sampler, Window
from greentrain.control.estimator.savings import Savings
from greentrain.control.guard.phases import Phases
from greentrain.control.policies.probing import Prospect
from greentrain.control.types import Observation
from greentrain.core.energy import Lever

SETTLE_SECONDS = 2.0  # of a real cap, counting the driver's averaging
SETTLE_SHARE = 0.01  # of the run: a short one cannot wait that long, and takes the error instead
LEVEL_TOLERANCE = 0.004  # a read-back that moves by less is the same level
DAY_SECONDS = 86400.0
RATE_HOLDS_SECONDS = 7200.0  # about how long a grid's intensity stays what it is


class Learner:
    def __init__(self, phases: Phases) -> None:
        self.sampler = Sampler()
        self.phases = phases
        self.savings = Savings()
        self.lever: Lever | None = None
        self.curves: dict[str | None, Curve] = {None: Curve(None)}
        self.precision: str | None = None  # None: as the run began
        self.level = 1.0  # the latest that was read back
        self.run_steps = 1000.0  # how long the attempt is thought to be; it scales all waiting
        self.is_patient = False  # waits for each cap to settle in full, however short the run
        self.paused = False  # while the levels in force are not the controller's own
        self._anchor: tuple[float, Cost] | None = None
        self._recalled: Memory | None = None
        self._grams_per_joule = Average(0.0, weight=0, memory=DAY_SECONDS)
        self._time: float | None = None

    @property
    def curve(self) -> Curve:
        return self.curves[self.precision]

    @property
    def step(self) -> Cost | None:
        """What a step costs now, as well as that is known."""
        if not any(self.curve.steps):
            return None
        return self.curve.cost_at(self.level)

    @property
    def plain(self) -> Cost:
        """What a step would cost now with nothing changed."""
        first = self.curves[None].cost(0)
        if self.precision is None or self._anchor is None:
            return first
        # The first precision is no longer measured, so it is taken to drift as this one does.
        level, then = self._anchor
        now = self.curve.cost_at(level)
        return Cost(
            first.seconds * now.seconds / then.seconds, first.joules * now.joules / then.joules
        )

    @property
    def saved(self) -> Cost:
        if self.step is None:
            return self.savings.settled
        return self.savings.total(self.curve, self.plain)

    def recall(self, memory: Memory, first: Observation) -> None:
        self.sampler.mark = first.mark  # not zero for an agent that takes over in mid-run
        self.savings = Savings(memory.saved, memory.step_seconds)
        self.savings.held_seconds = memory.doubtful_seconds
        self.phases.checkpoint = memory.checkpoint or self.phases.checkpoint
        self.phases.checkpoint_step = memory.checkpoint_step or self.phases.checkpoint_step
        if memory.describes(first):
            self._recalled, self.lever = memory, first.lever
            self.curves[None] = recalled_curve(memory.points, memory.lever, first.lever)

    def prospect(self, remaining: float) -> Prospect:
        step = self.step or self.sampler.recent_step or Cost(1.0, 0.0)
        run_seconds = self.run_steps * step.seconds
        # Long enough to span several ticks of the counter; in a long run, to see past jitter.
        seconds = max(0.3, min(3.0, 0.03 * run_seconds), min(30.0, 2e-4 * run_seconds))
        settling = self.settle_seconds() / step.seconds + 1
        return Prospect(remaining, max(3.0, seconds / step.seconds), settling, self.run_steps)

    def at_usual_rates(self, seen: Observation, seconds_ahead: float) -> Observation:
        """A plan for days ahead should not swing with this hour's carbon intensity."""
        now, usual = seen.per_joule.grams, self._grams_per_joule.value
        if math.isclose(now, usual) or seconds_ahead <= RATE_HOLDS_SECONDS:
            return seen
        grams = usual + (now - usual) * RATE_HOLDS_SECONDS / seconds_ahead
        return replace(seen, per_joule=replace(seen.per_joule, grams=grams))

    def observe(self, seen: Observation, precision: str | None) -> None:
        if seen.lever != self.lever:
            self._change_lever(seen.lever)
        self._average_rates(seen)
        steps = seen.mark.step - self.sampler.mark.step
        moved = seen.level is not None and abs(seen.level - self.level) > LEVEL_TOLERANCE
        level = seen.level if moved or seen.level is None else self.level
        spent = self.sampler.observe(seen, None if self.paused else level, self.settle_seconds())
        if steps > 0 and self.precision is not None and self.step is None:
            self.savings.add_known(spent, self.plain * steps)
        elif steps > 0:
            self.savings.add(round(self.level, 3), spent)
        if level is not None:
            self.level = level
        if precision != self.precision:
            self._settle_savings()
            self.precision, self._anchor = precision, None
            if precision not in self.curves:
                self.curves[precision] = Curve(self.lever)

    def learn(self, window: Window) -> None:
        curve = self.curve
        if curve.is_changed_by(window):
            self._settle_savings()
        curve.learn(window, self.run_steps)
        while self.sampler.stalls:
            self.phases.add_stall(self.sampler.stalls.pop())
        if self.precision is not None and (self._anchor is None or curve.windows <= 2):
            self._anchor = window.level, curve.cost_at(window.level)

    def start_over(self, lever: Lever | None, curve: Curve) -> None:
        """Levels no longer mean what they did. Other precisions keep their point at level 1."""
        self._settle_savings()
        for name, old in self.curves.items():
            top = [point for point in known_points(old) if point.level == 1]
            self.curves[name] = recalled_curve(top, lever, lever)
        self.curves[self.precision] = curve
        self.lever, self._anchor, self._recalled = lever, None, None

    def _average_rates(self, seen: Observation) -> None:
        seconds = 0.0 if self._time is None else seen.time - self._time
        self._grams_per_joule.add(seen.per_joule.grams, weight=max(seconds, 1e-9))
        self._time = seen.time

    def _settle_savings(self) -> None:
        if self.step is not None:  # the past will not be measured again, so its doubt stays
            self.savings.held_seconds = self.savings.doubtful_seconds(self.curve)
            self.savings.settle(self.curve, self.plain)

    def settle_seconds(self) -> float:
        if self.is_patient:
            return SETTLE_SECONDS
        step = self.sampler.recent_step or NOTHING
        return min(SETTLE_SECONDS, SETTLE_SHARE * self.run_steps * step.seconds)

    def _change_lever(self, lever: Lever | None) -> None:
        self._settle_savings()
        memory = self._recalled
        for name, curve in self.curves.items():
            self.curves[name] = recalled_curve(list(known_points(curve)), self.lever, lever)
        if memory is not None and lever is not None and lever == memory.lever:
            # A lever often appears only after the first steps, once the GPUs are known.
            self.curves[None] = recalled_curve(memory.points, lever, lever)
            self._recalled = None
        self.lever, self._anchor = lever, None
