"""When to look for slack, and when what was found no longer holds.

While a search runs, the controller proper guards the budget but neither learns nor steers.
"""

from __future__ import annotations

import math
from collections import Counter

from msgspec.structs import replace

from greentrain.control import messages as wording
from greentrain.control.cost import Cost
from greentrain.control.estimator.curve import Curve
from greentrain.control.estimator.estimator import Learner
from greentrain.control.estimator.kalman import TIME
from greentrain.control.estimator.sampling import TICK_SECONDS, Window
from greentrain.control.estimator.slack import SharedCurve, Shares, mean_level, members_of
from greentrain.control.outlook import DEADLINE_MARGIN
from greentrain.control.planner import LEVEL_TIMEOUT_SECONDS, Planner
from greentrain.control.policies.balancing.change_detection import Survey, Watch
from greentrain.control.policies.balancing.gpu_power import WAITING_SHARE
from greentrain.control.policies.balancing.gpu_sampler import Gauge
from greentrain.control.policies.balancing.search import Search, Trial
from greentrain.control.policies.pacing import Slowdown
from greentrain.control.policies.power_limit import Ceiling
from greentrain.control.types import Balance, GroupState, Observation, Sharing
from greentrain.core.energy import Lever
from greentrain.settings import Settings

LEAST_WINDOWS = 50  # a search needs this many windows ahead, to pay for itself
SURVEY_ERROR = 0.05  # and draws that are at least this exact
MAX_RETRIES = 2  # of a search that found nothing
SEARCH_SHARE = 0.3  # of the steps ahead, at most
LOSS_SHARE = 0.4  # of the time that max_slowdown or a deadline still allows
LOSS_RATIO = 0.005  # of the steps ahead, under any other goal
LEAST_LOSS = 0.3  # in steps; with less to lose, no move is large enough to tell anything
WORST_DRAG = 1.7  # times that of a typical GPU
LEAST_SLACK = 0.015
FAR = 0.06  # in drag, from where the slack was measured
MAX_REFINEMENTS = 2
WATCH_ERROR = 0.005  # draws are compared once they are this exact
EXACT = 0.001  # a survey is complete
FIRST_LOOK = (0.003, 0.025)  # the error of the first survey, and the most of a run that it may take
NAMED_GPUS = 8


class Balancer:
    def __init__(
        self,
        settings: Settings,
        deadline: float | None,
        learner: Learner,
        planner: Planner,
        ceiling: Ceiling | None,
    ) -> None:
        self.shares: Shares | None = None
        self.search: Search | None = None
        self._settings, self._deadline = settings, deadline
        self._learner, self._planner, self._ceiling = learner, planner, ceiling
        self._gauge = Gauge()
        self._window_steps = 3.0
        self._top = 1.0
        self._lever: Lever | None = None
        self._ordered: tuple[float, ...] = (1.0,)  # the mean level, then each group's
        self._setting = 0.0
        self._set_time = 0.0  # when it was last seen in effect
        self._held = 1.0  # the controller's level, as it was last ordered
        self._members = b""
        self._has_draws = False  # under the present setting
        self._survey: Survey | None = None
        self._watch = Watch()
        self._steps_under: Counter[tuple[float, ...]] = Counter()  # by what was ordered
        self._searches = 0  # since the job last changed
        self._not_before = 0.0  # a step
        self._failures = 0
        self._steps, self._saved, self._most = 0, Cost(), (0.0, 0.0)  # of the search under way
        self._gain = self._recovered_joules = 0.0
        self._changes = 0
        self._changed_at = 0  # a step
        self._reason = ""

    @property
    def is_active(self) -> bool:
        return self.shares is not None or self.search is not None

    @property
    def observe_seconds(self) -> float:
        step = self._gauge.step
        if self.search is None or step is None:
            return math.inf
        return max(0.1, self._window_steps * step.seconds / 4)

    def observe(self, seen: Observation, ahead: float) -> bool:
        """Returns whether the controller was made to start over."""
        learner, gauge = self._learner, self._gauge
        gpus = len(self._survey.draws.watts) if self._survey else len(seen.gpus)
        if seen.lever != self._lever or gpus != len(seen.gpus):
            was_active, self._lever = self.is_active, seen.lever
            self._forget("the job's GPUs are no longer those that were measured")
            if was_active:
                return True
        if (step := gauge.step) is not None and ahead and self.search is None:
            least = max(3.0, 3 * TICK_SECONDS / step.seconds)
            self._window_steps = max(least, min(learner.prospect(ahead).shortest, ahead / 150))
        is_set = seen.level is not None and abs(seen.level - self._ordered[0]) < 0.004
        self._set_time = seen.time if is_set else self._set_time
        gauge.observe(seen, self._setting if is_set else None, learner.settle_seconds())
        window = gauge.take_window(self._window_steps)
        if self.search is not None:
            return self._go_on(self.search, seen, window)
        self._steps_under[self._ordered] += gauge.steps
        if self.shares is not None:
            taken = min(1.0, (1 - self._ordered[0]) / max(1e-9, 1 - self.shares.knee))
            self._recovered_joules += gauge.spent.joules * self._gain * taken
        if gauge.steps and (window is not None or not self._has_draws):
            draws = gauge.draws(seen)
            self._has_draws |= draws is not None
            error = self._survey.draws.error if self._survey else math.inf
            if draws and not self._searches and draws.error <= max(error, EXACT):
                self._survey = Survey(draws, draws.groups(), self._ordered[0])
        return window is not None and self._look_for_change(seen, window)

    def consider(self, seen: Observation, ahead: float) -> bool:
        """After the controller has planned. Returns whether a search begins."""
        learner, pacer, lever = self._learner, self._planner.pacer, self._lever
        survey, shortest, step = self._survey, self._window_steps, learner.step
        if self.search or not (lever and step and seen.gpus) or ahead < LEAST_WINDOWS * shortest:
            return False
        if not survey or len(survey.groups) < 2 or survey.draws.error > SURVEY_ERROR:
            if self._awaits_first_survey(seen):
                pacer.level, pacer.probe = 1.0, None
            return False
        if not self._is_due(seen) or (loss := self._steps_to_lose(seen, ahead)) < LEAST_LOSS:
            return False
        longest = max(shortest, min(ahead / 130, 30 * shortest))
        # Even a move on a GPU with no slack must not lose more than that before it is undone.
        trial_steps = shortest + learner.settle_seconds() / step.seconds + 2
        stride = math.log1p(loss / trial_steps) / WORST_DRAG
        self.search = Search(lever, survey.groups, self._group_levels(survey), longest, stride)
        self._steps, self._saved, self._most = 0, Cost(), (SEARCH_SHARE * ahead, loss)
        self._searches += 1
        learner.paused, pacer.level, pacer.probe = True, self._held, None
        return True

    def orders(self, level: float) -> tuple[float, Sharing | None]:
        """The mean level and its sharing, given the level that the controller wants."""
        levels: tuple[float, ...] = ()
        if self.search is not None:
            levels = self.search.levels
            level = mean_level(self.search.groups, levels)
        elif self.shares is not None and level < 1:
            levels = self.shares.levels(level)
        if levels and max(levels) - min(levels) < 1e-6:
            levels = ()
        if abs(level - self._ordered[0]) > 1e-9 or levels != self._ordered[1:]:
            self._ordered, self._has_draws = (level, *levels), False
            self._members = members_of(self._groups)
            self._setting += 1
            self._reason = self._reason if level == self._top else ""
        self._held = self._planner.pacer.level
        return self._ordered[0], Sharing(self._members, levels) if levels else None

    def explain(self, reason: str) -> str:
        """The reason for the level, given the controller's."""
        search, levels = self.search, self._ordered[1:]
        if search is not None:
            reason = "looking for slack in GPUs that wait for others"
        if not levels:
            return self._reason or reason
        counts: Counter[str] = Counter()
        for level, size in sorted(zip(levels, map(len, self._groups), strict=True)):
            counts[wording.name_level(self._lever, level)] += size
        parts = [f"{count} at {name}" for name, count in counts.items()]
        if len(parts) > 3:
            parts[1:-1] = [f"{sum(list(counts.values())[1:-1])} in between"]
        return f"{reason} (GPUs: {', '.join(parts)})"

    def move_top(self, top: float, lever: Lever | None) -> None:
        """The ceiling has moved, and `lever` is what the controller sees under it."""
        self._top, self._reason = top, ""
        if self.search is not None:
            self._end_search()
        self._start_over(lever)

    def summary(self) -> Balance | None:
        if self._survey is None or (len(self._survey.groups) < 2 and not self._recovered_joules):
            return None
        draws, groups = self._survey.draws, self._survey.groups
        usual = max(self._steps_under, key=self._steps_under.__getitem__, default=self._ordered)
        levels = usual[1:] if len(usual) == len(groups) + 1 else usual[:1] * len(groups)
        waits = [draws.waiting(group, groups[-1]) for group in groups]
        waiting = sum(len(group) * wait for group, wait in zip(groups, waits, strict=True))
        return Balance(
            groups=tuple(
                GroupState(len(group), round(draws.mean(group), 1), round(wait, 3), round(level, 4))
                for group, wait, level in zip(groups, waits, levels, strict=True)
            ),
            busiest=tuple(groups[-1][::-1][:NAMED_GPUS]) if len(groups) > 1 else (),
            waiting_ratio=waiting * WAITING_SHARE * draws.mean(groups[-1]) / sum(draws.watts),
            recovered_joules=self._recovered_joules,
            changes=self._changes,
        )

    def _group_levels(self, survey: Survey) -> tuple[float, ...]:
        return self._ordered[1:] or self._ordered * len(survey.groups)

    @property
    def _groups(self) -> list[list[int]]:
        return self.search.groups if self.search else self.shares.groups if self.shares else []

    @property
    def _comes_first(self) -> bool:
        """Time that may be lost buys the most where it is spent on slack."""
        settings = self._settings
        is_paced = self._planner.forecast is not None  # or nothing would hold the limit afterwards
        return settings.max_slowdown is not None and not settings.budget and is_paced

    def _awaits_first_survey(self, seen: Observation) -> bool:
        """Steps at level 1 are not lost: they are the baseline of the slowdown."""
        error = self._survey.draws.error if self._survey else math.inf
        is_early = seen.mark.step - self._changed_at < FIRST_LOOK[1] * self._learner.run_steps
        return self._comes_first and self._held == 1 and is_early and error > FIRST_LOOK[0]

    def _steps_to_lose(self, seen: Observation, ahead: float) -> float:
        """The time that a search may cost, out of what earlier ones and the controller left."""
        learner, ratio, plain = self._learner, self._settings.max_slowdown, self._learner.plain
        steps = LOSS_RATIO * ahead
        if self._comes_first and ratio is not None:
            slowdown = Slowdown(ratio, learner.savings, plain)
            limit = slowdown.limit(learner.curve, ahead, learner.sampler.noise.step_ratio)
            steps = LOSS_SHARE * (limit.per_step / plain.seconds - 1) * ahead
        if self._deadline is not None and not self._settings.budget and self._top == 1:
            seconds = self._deadline - seen.time - learner.phases.within(ahead).seconds
            spare = seconds / plain.seconds - ahead * (1 + DEADLINE_MARGIN)
            steps = min(steps, LOSS_SHARE * spare)
        return steps

    def _is_due(self, seen: Observation) -> bool:
        planner, ceiling, settings = self._planner, self._ceiling, self._settings
        pacer, policy = planner.pacer, planner.precision
        is_busy = policy.trial is not None or policy.ordered != self._learner.precision
        if is_busy or seen.mark.step < self._not_before or (ceiling and not ceiling.is_steady):
            return False
        comes_first = self._comes_first
        if pacer.level * self._top == 1 and not comes_first:
            return False  # a run that needs no cap stays untouched
        is_at_rest = pacer.probe is None and pacer.level == self._held
        if self.shares is not None:
            if comes_first and (settings.max_slowdown or 0.0) < 2 * FAR:
                return False  # starting over would cost more of so small an allowance than it wins
            place = self.shares.place(self._ordered[0])
            is_far = abs(max(0.0, place) - self.shares.found_at) > FAR
            return is_at_rest and is_far and place >= 0 and self._searches <= MAX_REFINEMENTS
        is_wanted = not self._searches or self._failures <= MAX_RETRIES
        return is_wanted and (is_at_rest or (comes_first and self._held == 1))

    def _go_on(self, search: Search, seen: Observation, window: Window | None) -> bool:
        gauge = self._gauge
        self._steps += gauge.steps
        if search.has_base:
            # What goes beyond the worst that the caps can do is a stall, and not their doing.
            usual = search.base.step * gauge.steps
            chance = 0.1 + 4 * gauge.sampler.noise.step_ratio
            worst = usual.seconds * math.exp(chance + WORST_DRAG * search.deepest)
            self._book(usual - gauge.spent.lasting(min(gauge.spent.seconds, worst)))
        if window is not None:
            search.add(window.steps, window.step, gauge.sampler.noise, gauge.draws(seen))
            if search.has_base and not (search.move or search.closing):
                self._begin_moves(search, seen)
        lost_steps = -self._saved.seconds / search.base.step.seconds if search.has_base else 0.0
        if self._steps >= self._most[0] or lost_steps >= self._most[1]:
            search.close()
        is_stuck = seen.time - self._set_time > LEVEL_TIMEOUT_SECONDS + self.observe_seconds
        return (search.is_done or is_stuck) and self._conclude(search, seen)

    def _book(self, saved: Cost) -> None:
        """The controller takes a search's steps to have run at the level that it holds."""
        self._learner.savings.settled += saved
        self._saved += saved
        self._recovered_joules += saved.joules

    def _conclude(self, search: Search, seen: Observation) -> bool:
        noise, savings = self._gauge.sampler.noise.step_ratio, self._learner.savings
        base, is_same = search.base_at_end(noise)
        if search.has_base:
            # If the job got slower by itself, there is no telling when, so all that counts as lost.
            step = base.step if is_same else base.step.at_most(search.base.step)
            steps = self._steps - search.base.steps
            self._book((step - search.base.step) * steps)
            savings.held_seconds += 2.5 * noise / math.sqrt(base.steps) * steps * step.seconds
        if not is_same:
            self._note_change(seen, "the job changed meanwhile")
            return True
        self._end_search()
        if search.kept is search.base or max(search.drags) - min(search.drags) < LEAST_SLACK:
            self._failures += 1
            self._not_before = seen.mark.step + self._steps * 4**self._failures
            return False
        self._adopt(search, base, seen.time)
        return True

    def _begin_moves(self, search: Search, seen: Observation) -> None:
        """By now the draws are known more exactly, so the GPUs are grouped anew."""
        if self.shares is None and (draws := self._gauge.draws(seen)):
            self._survey = Survey(draws, draws.groups(), self._ordered[0])
        search.begin(self._survey if self.shares is None else None)

    def _end_search(self) -> None:
        self.search, self._learner.paused = None, False
        self._watch = Watch()

    def _adopt(self, search: Search, base: Trial, now: float) -> None:
        learner, noise = self._learner, self._gauge.sampler.noise
        was, kept = learner.curve, search.kept
        self.shares = shares = Shares(search.lever, *search.found())
        self._survey = self._survey and replace(self._survey, groups=shares.groups)
        self._gain += base.step.joules / kept.step.joules - 1
        self._failures = 0
        mean = min(shares.stops(), key=lambda stop: abs(stop[0] - shares.found_at))[1]
        if self._ceiling is not None and self._top < 1:
            self._ceiling.hold_at(mean)
            self._ceiling.reason = "what the waiting GPUs can spare is to go to the busiest"
            self._start_over(learner.lever)
            return
        # The new curve begins with level 1, tied to the search's base by the old one.
        held, top = was.cost_at(self._held), was.cost(0)
        plain = Cost(
            base.step.seconds * top.seconds / held.seconds,
            base.step.joules * top.joules / held.joules,
        )
        scatter = noise.scatter(base.steps, base.cost.seconds)
        doubt = was.gap_error(was.index(self._held), 0, TIME) ** 2
        scatter = replace(scatter, time_variance=scatter.time_variance + doubt)
        self._start_over(learner.lever)
        learner.curve.recall(Window(1.0, base.steps, plain, scatter))
        scatter = noise.scatter(kept.steps / 5, kept.cost.seconds)  # it was kept for being fast
        learner.curve.recall(Window(mean, kept.steps, kept.step, scatter))
        self._planner.move_to(mean, "GPUs that wait for others are slowed as far as pays", now)

    def _start_over(self, lever: Lever | None) -> None:
        is_shared = self.shares is not None and self._top == 1
        curve = SharedCurve(self.shares) if self.shares and is_shared else Curve(lever)
        self._learner.start_over(lever, curve)
        pacer = self._planner.pacer
        pacer.level, pacer.probe = 1.0, None
        self._watch = Watch()
        self._steps_under.clear()

    def _look_for_change(self, seen: Observation, window: Window) -> bool:
        draws, survey, lever = self._gauge.draws(seen), self._survey, self._lever
        if draws is None or draws.error > (WATCH_ERROR if self._searches else EXACT):
            return False
        self._gauge.begin_again(seen)
        if not (self._searches and survey and lever):
            return False
        misfit = None
        if self.shares is not None:
            misfit = survey.misfit(draws, self._group_levels(survey), lever.kind == "power_cap")
        lost_seconds = self._watch.change(self._ordered, seen.mark.step, draws, window, misfit)
        if lost_seconds is None:
            return False
        if was_active := self.is_active:
            self._learner.savings.held_seconds += lost_seconds
        self._note_change(seen, "another GPU has become the slowest")
        return was_active

    def _note_change(self, seen: Observation, what: str) -> None:
        self._changes, self._changed_at = self._changes + 1, seen.mark.step
        self._not_before = min(self._not_before, seen.mark.step + self._steps)
        self._forget(f"{what}, so all GPUs get the same setting again")

    def _forget(self, reason: str) -> None:
        was_active = self.is_active
        self._end_search()
        self.shares, self._survey, self._has_draws = None, None, False
        self._searches, self._gain = 0, 0.0
        if was_active:
            self._start_over(self._learner.lever)
            self._reason = reason
