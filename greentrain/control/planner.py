"""One round of planning: the level, the precision, the forecast, and what the user should hear."""

from __future__ import annotations

import math

from greentrain.control import messages as wording
from greentrain.control.conflicts import (
    UNMEASURED_DOUBT,
    Adviser,
    Assessment,
    assess,
    expected_points,
)
from greentrain.control.cost import NOTHING, TIME, Cost, Limit
from greentrain.control.ending import expected_end, steps_paid_for
from greentrain.control.estimator.curve import Curve
from greentrain.control.estimator.estimator import Learner
from greentrain.control.estimator.savings import uncontrolled
from greentrain.control.forecast import make_forecast
from greentrain.control.guard.guard import Guard
from greentrain.control.guard.reserve import WORST_CASE
from greentrain.control.mixing import Mix, Point, best_mix
from greentrain.control.outlook import Outlook, read_budgets
from greentrain.control.policies.clean_hours.policy import Shifter
from greentrain.control.policies.pacing import Pacer, Slowdown
from greentrain.control.policies.precision import PrecisionPolicy
from greentrain.control.types import Forecast, Notice, Observation
from greentrain.settings import Settings

LEVEL_TIMEOUT_SECONDS = 30.0


class Planner:
    def __init__(
        self, settings: Settings, deadline: float | None, learner: Learner, guard: Guard
    ) -> None:
        self._guard = guard
        self._settings = settings
        self._deadline = deadline
        self._learner = learner
        self._adviser = Adviser(settings)
        self._level_since = 0.0  # when the ordered level was last new, or last seen in effect
        self._notices: list[Notice] = []
        self.pacer = Pacer()
        self.shifter = Shifter(settings)
        self.precision = PrecisionPolicy()
        self.affordable_steps: int | None = None
        self.level_reason = ""
        self.forecast: Forecast | None = None

    def take_notices(self) -> list[Notice]:
        notices = self._notices + self.precision.notices
        self._notices, self.precision.notices = [], []
        return notices

    def dearest_step(self) -> Cost | None:
        """Of the operating point in effect and the one ordered. None during the first warm-up."""
        learner = self._learner
        step = learner.sampler.recent_step if learner.sampler.is_past_warm_up else None
        for name in {learner.precision, self.precision.ordered}:
            curve = learner.curves.get(name)
            if curve is None or not any(curve.steps):
                curve = learner.curves[None]
            if any(curve.steps):
                # If the store is lost, a node may put its caps back.
                step = (curve.cost(0) * (1.05 / WORST_CASE)).at_least(step or NOTHING)
                for level in (learner.level, self.pacer.level):
                    step = step.at_least(curve.cost_at(level))
        return step

    def move_to(self, level: float, reason: str, now: float) -> None:
        self.pacer.level, self.pacer.probe = level, None
        self.level_reason, self._level_since = reason, now

    def watch_level(self, seen: Observation) -> None:
        """Give up on a level that the hardware will not take."""
        pacer, curve = self.pacer, self._learner.curve
        if pacer.level not in curve.levels:  # the lever or the precision has changed
            pacer.level, pacer.probe = curve.levels[curve.index(pacer.level)], None
        if pacer.level == 1 or (seen.level is not None and self._level_is_in_effect()):
            self._level_since = seen.time
        elif seen.time - self._level_since > LEVEL_TIMEOUT_SECONDS:
            self._notices.append(wording.barred_notice(seen.lever, pacer.level))
            pacer.barred.add(pacer.level)
            pacer.level, pacer.probe = 1.0, None
            self.level_reason = "the level that was asked for did not take effect"

    def replan(self, seen: Observation, remaining: float | None, step: Cost, learned: bool) -> None:
        """`step` is what one costs now, and `learned` says that a window has just been measured."""
        learner = self._learner
        seen = learner.at_usual_rates(seen, (remaining or math.inf) * step.seconds)
        self._shift(seen, remaining)
        seen = self.shifter.at_planned_rates(seen, (remaining or math.inf) * step.seconds)
        outlook = self._outlook(seen, remaining or 0.0)
        if remaining:
            self._pace(outlook, step, learned)
            return
        self.pacer.probe = None
        if remaining is None or seen.steps_done > (self._settings.total_steps or math.inf):
            endless = dict.fromkeys(outlook.budgets)
            self.affordable_steps = expected_end(outlook, endless, step, self.affordable_steps)
        if remaining is not None:
            self._forecast(outlook, self._unchanged(step), 0.0, is_cut_off=False)
        elif self._settings.steers and seen.newest_step:  # a Trainer may yet bring a total
            has_total = self._settings.total_tokens is not None
            self._notices.append(wording.NO_TOKENS if has_total else wording.NO_TOTAL)

    def _shift(self, seen: Observation, remaining: float | None) -> None:
        """This comes first, since whether a budget will do depends on the hours that are chosen."""
        if not remaining or seen.ahead is None:
            self.shifter.forget()
        elif self.precision.trial is None and not self._learner.paused:
            outlook = self._outlook(seen, remaining)
            self.shifter.update(outlook, self._learner.curve, self.pacer, self._slowdown())

    def _slowdown(self) -> Slowdown | None:
        """Under a budget, the limit is only warned of."""
        ratio, learner = self._settings.max_slowdown, self._learner
        if ratio is None or self._settings.budget:
            return None
        return Slowdown(ratio, learner.savings, learner.plain)

    def _level_is_in_effect(self) -> bool:
        curve = self._learner.curve
        return curve.levels[curve.index(self._learner.level)] == self.pacer.level

    def _unchanged(self, step: Cost) -> Mix:
        return best_mix([Point(self._learner.level, step)], [], fastest=True)

    def _outlook(self, seen: Observation, remaining: float) -> Outlook:
        sampler, step = self._learner.sampler, self.dearest_step() or NOTHING
        begun_steps = max(0, seen.newest_step - seen.mark.step) + 1
        return Outlook(
            seen=seen,
            remaining=remaining,
            begun=sampler.since_mark.at_most(step * begun_steps),  # any more is a stall
            overhead=self._learner.phases.within(remaining) if remaining else NOTHING,
            budgets=read_budgets(self._settings, seen),
            deadline=self._deadline,
            reserve=self._guard.reserve(seen, step),
            step_noise=sampler.noise.step_ratio,
        )

    def _pace(self, outlook: Outlook, step: Cost, learned: bool) -> None:
        curve = self._learner.curve
        mix = self._steer(outlook, learned) if self._settings.steers else self._unchanged(step)
        doubt = outlook.doubt(curve.error(curve.index(mix.spare.level)))
        exploring = self.pacer.probe is not None and self.pacer.probe.is_new
        state = assess(outlook, curve, self.pacer.points(curve), doubt, exploring)
        if exploring and not mix.feasible:
            mix = best_mix(expected_points(curve), mix.limits, fastest=bool(outlook.budgets))
            doubt += UNMEASURED_DOUBT
        short = outlook.budgets if state.expected and state.expected.budget else []
        self._forecast(outlook, mix, doubt, is_cut_off=bool(short))
        shortfalls = {budget: outlook.shortfall(budget, mix.step) for budget in short}
        self.affordable_steps = expected_end(outlook, shortfalls, mix.step, self.affordable_steps)
        if state.measured is None:
            if not self._guard.recent.is_in_dip:
                self._notices += self._adviser.withdraw(state)
            self._check_slowdown(state, mix)
        elif self.precision.trial is None and curve.windows and not self._learner.paused:
            self._resolve(state)

    def _forecast(self, outlook: Outlook, mix: Mix, doubt: float, is_cut_off: bool) -> None:
        fits = not is_cut_off and all(budget.left >= 0 for budget in outlook.budgets)
        learner = self._learner
        plain = uncontrolled(learner.curve, learner.plain, mix.keen.level)
        self.forecast = make_forecast(outlook, mix, doubt, fits, plain, learner.saved)
        self.forecast = self.shifter.amend(self.forecast, outlook.seen.time)

    def _steer(self, outlook: Outlook, learned: bool) -> Mix:
        learner, pacer, policy = self._learner, self.pacer, self.precision
        if learned and policy.trial is not None and learner.precision == policy.trial.name:
            policy.judge(learner.curves[policy.trial.before], learner.curve, learner.level)
        slowdown = self._slowdown()
        mix = pacer.mix(learner.curve, outlook, slowdown)
        is_probing = pacer.probe is not None and not (learned and self._level_is_in_effect())
        # A trial compares precisions at one level.
        if is_probing or policy.trial is not None or learner.paused:
            return mix
        before = pacer.level
        pacer.follow(mix, learner.curve, outlook)
        if (
            not learned
            and learner.curve.windows
            and _is_bolder(mix, learner.curve, before, pacer.level)
        ):
            pacer.level = before  # only a move to safety cannot wait for the window to close
        if self.shifter.level in learner.curve.levels:
            pacer.level = self.shifter.level or pacer.level
        if learned and learner.lever is not None and policy.ordered == learner.precision:
            ahead = outlook.remaining
            if self._settings.on_exhausted == "stop":
                ahead = min(ahead, steps_paid_for(outlook.budgets, mix.step))
            prospect, aim = learner.prospect(ahead), mix
            if outlook.budgets and self.shifter.counts_on_pauses:  # a better cap would spare some
                aim = best_mix(pacer.points(learner.curve), [], fastest=False)
            pacer.explore(learner.curve, aim, learner.sampler.noise, prospect, slowdown is not None)
        if pacer.level != before:
            self._level_since = outlook.seen.time
            self.level_reason = (
                wording.probe_reason(learner.lever, pacer.level, pacer.probe.is_new)
                if pacer.probe
                else self.shifter.reason
                if pacer.level == self.shifter.level
                else wording.mix_reason(self._settings, learner.lever, mix, pacer.level)
            )
        return mix

    def _resolve(self, state: Assessment) -> None:
        """Lower the precision if caps cannot help, and tell the user if nothing can."""
        seen, policy, pacer = state.outlook.seen, self.precision, self.pacer
        if policy.next_step(seen) is None:
            end_step = seen.steps_done - seen.mark.step + (self.affordable_steps or 0)
            adviser = self._adviser
            self._notices += (
                adviser.announce(state, end_step) if state.is_sure else adviser.hint(state)
            )
        elif state.expected is not None and state.is_sure:
            policy.lower(seen, wording.precision_reason(state.expected, seen.lever))
            if policy.trial is not None and pacer.probe is not None:
                curve = self._learner.curve
                pacer.follow(pacer.mix(curve, state.outlook, None), curve, state.outlook)
                self.level_reason = "the best level so far, held while a precision is tried"

    def _check_slowdown(self, state: Assessment, mix: Mix) -> None:
        limit, learner, outlook = self._settings.max_slowdown, self._learner, state.outlook
        if limit is None or not outlook.budgets or (self.pacer.probe and state.is_early):
            return
        so_far = learner.savings.step_seconds
        actual = so_far + mix.step.seconds * outlook.remaining
        plain = so_far + learner.saved.seconds + learner.plain.seconds * outlook.remaining
        slowdown = actual / max(plain, 1e-9) - 1
        if slowdown > limit + state.doubt:
            allowed = Limit(TIME, (plain * (1 + limit) - so_far) / outlook.remaining)
            within = best_mix(state.points, [allowed], fastest=False).step
            notice = wording.slowdown_notice(outlook, limit, slowdown, within, state.doubt)
            self._notices.append(notice)


def _is_bolder(mix: Mix, curve: Curve, level: float, new_level: float) -> bool:
    more = curve.cost_at(new_level) - curve.cost_at(level)
    return mix.feasible and any(limit.rate.of(more) > 0 for limit in mix.limits)
