"""Finding each group's slack: lower it a little, watch the step, and go back if that is slower."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.estimator.noise import Noise
from greentrain.control.estimator.savings import SLOWDOWN_SIGMAS
from greentrain.control.estimator.slack import GroupLevels, drag_at, level_at
from greentrain.control.policies.balancing.change_detection import Survey
from greentrain.control.policies.balancing.gpu_power import CHANGE_SHARE, WAITING_SHARE, GpuPower
from greentrain.core.energy import Lever

# A move is kept if it trades time for power at a better rate than one cap for all would. Near the
# top, that makes the step longer by about this share of the fall in power.
WORTH = 0.45
SLOPE_SHARE = 0.01  # further down, that rate is the drag gained by lowering the level this much
TOLERANCE = (0.003, 0.016)  # the least and the most that a move may add to a step
SHARPNESS = 0.003  # the standard error at which a trial is judged, however close it is
REJECT_SIGMAS = 2.2  # before that, a trial is given up once it is this much too slow
BENEFIT_SIGMAS = 0.5  # slack that is missed costs more than a move too many
BASE_TRIALS = 2  # the base is measured for as long as this many trials, and again at the end
CHANGE_SIGMAS, LEAST_CHANGE = 4.0, 0.02  # between the two, that shows another workload
SMALLEST_STRIDE = 0.025  # in drag; less cannot be told from noise
SMALLEST_STRIDE_SHARE = 0.35  # of that, for a move of nearly all GPUs, which gains more
FIRST_STRIDE, GUESS_SHARE = 0.0375, 0.3  # in drag, or this share of the guessed slack if larger
STRIDE_GROWTH = 0.25  # share, after a move that was kept
WORST_DRAG = 1.7  # times that of a typical GPU
STALL_MARGIN = (0.1, 4)  # in logs and standard deviations; a step slower still holds a stall
KEPT_COST = (0.3, 0.4)  # of the tolerance: the mean and the doubt of what a kept move has cost
UNEVEN_SHARE = 0.4  # of a slowdown, by which the waiting of other groups may differ
WAITING_DOUBT = 0.15  # share by which a slowdown that is told from power may be off
MILD = 0.006  # a move that costs less held nobody up, so less of it would pay no better
FINE = 0.35  # times SHARPNESS and the least tolerance, where the draws tell of the slowdown
DISTRUST_SIGMAS = 3.5  # power is no longer asked once it has disagreed with time by this much
BUSIEST_STRIDE = 0.07  # large enough to be plainly slower, which it is expected to be


class Measurement(Struct):
    """The clean steps under one setting."""

    steps: int = 0
    cost: Cost = NOTHING
    power: GpuPower | None = None

    @property
    def step(self) -> Cost:
        return self.cost * (1 / self.steps)


class Slowdown(Struct, frozen=True):
    """Of a step, in logs."""

    value: float
    variance: float


class Move(Struct, frozen=True):
    strides: dict[int, float]  # by group
    may_grow: bool = True
    is_joint: bool = False  # of all groups at once


class Search:
    """Measures the setting in force, moves all groups at once, then each, and measures it again."""

    def __init__(
        self,
        lever: Lever,
        groups: list[list[int]],
        levels: Sequence[float],
        trial_steps: float,
        undo_steps: float,
        most_steps: float,
        most_lost_steps: float,
    ) -> None:
        """A trial takes up to `trial_steps`, and a bad move `undo_steps` to see and take back."""
        self.lever = lever
        self.groups = groups  # once it has begun, their parts
        self._homes = list(range(len(groups)))  # each part's group
        self.drags = [drag_at(lever, level) for level in levels]  # as kept so far
        self.base = self.kept = self.trial = Measurement()
        self.closing: Measurement | None = None  # the base again
        self.move: Move | None = None  # None while the base is measured
        self.is_done = False
        self.steps = 0
        self._lost_seconds = 0.0
        self._most = most_steps, most_lost_steps
        self._deepest = 0.0  # the most drag that any trial has added to a group
        self._first_drags = self.drags
        self._trial_steps = trial_steps
        # Even a move on a GPU with no slack must not lose too much before it is undone.
        self._longest_stride = math.log1p(most_lost_steps / undo_steps) / WORST_DRAG
        self._log_seconds = self._variance = 0.0  # of a step under `drags`
        self._moves: deque[Move] = deque()
        self._trusts_power = True
        top = max(levels)
        slope = (drag_at(lever, top * (1 - SLOPE_SHARE)) - drag_at(lever, top)) / SLOPE_SHARE
        self._worth = max(WORTH, slope if lever.kind == "power_cap" else slope / 2)

    @property
    def has_base(self) -> bool:
        return self._variance > 0

    @property
    def awaits_moves(self) -> bool:
        return self.has_base and not (self.move or self.closing)

    def charge(self, steps: int, spent: Cost, noise: Noise) -> Cost:
        """Count steps that have run. Returns what they saved against the base."""
        self.steps += steps
        if not self.has_base:
            return NOTHING
        usual = self.base.step * steps
        chance = STALL_MARGIN[0] + STALL_MARGIN[1] * noise.step_ratio
        worst = usual.seconds * math.exp(chance + WORST_DRAG * self._deepest)
        saved = usual - spent.lasting(min(spent.seconds, worst))
        self._lost_seconds -= saved.seconds
        return saved

    def keep_limits(self) -> None:
        lost_steps = self._lost_seconds / self.base.step.seconds if self.has_base else 0.0
        if self.steps >= self._most[0] or lost_steps >= self._most[1]:
            self._close()

    def finish(self, noise: Noise) -> tuple[Measurement, bool, Cost, float]:
        """The base, whether it held, and a correction to `charge` with its doubt in seconds."""
        base, is_same = self._base_at_end(noise.step_ratio)
        if not self.has_base:
            return base, is_same, NOTHING, 0.0
        # If the job got slower by itself, there is no telling when, so all that counts as lost.
        step = base.step if is_same else base.step.at_most(self.base.step)
        steps = self.steps - self.base.steps
        doubt = SLOWDOWN_SIGMAS * noise.step_ratio / math.sqrt(base.steps) * steps * step.seconds
        return base, is_same, (step - self.base.step) * steps, doubt

    def begin(self, survey: Survey | None) -> None:
        """Once the base is measured. Draws under one level for all tell of the groups' slack."""
        guesses, busiest = [0.0] * len(self.groups), self.drags.index(min(self.drags))
        if survey is not None:
            power, groups = survey.power, survey.groups
            self.groups, busiest = power.parts(groups), len(groups) - 1
            self.drags = self._first_drags = self.drags[:1] * len(self.groups)
            home = {gpu: index for index, group in enumerate(groups) for gpu in group}
            self._homes = [home[part[0]] for part in self.groups]
            guesses = [-math.log(1 - power.waiting(one, groups[-1])) for one in groups]
            strides = {part: guesses[index] for part, index in enumerate(self._homes)}
            self._moves.append(Move(strides, is_joint=True))
        for index in sorted(range(len(guesses)), key=busiest.__eq__) if len(guesses) > 1 else ():
            parts = [part for part, home in enumerate(self._homes) if home == index]
            stride = max(FIRST_STRIDE, GUESS_SHARE * (guesses[index] or self.drags[parts[0]]))
            stride = BUSIEST_STRIDE if index == busiest else stride
            self._moves.append(Move(dict.fromkeys(parts, stride)))
        self._next()

    def _close(self) -> None:
        """Try nothing more, and see whether the base still holds."""
        if self.closing is None:
            self.closing = self.trial = Measurement()
            self.move, self.is_done = None, not self.has_base

    def _base_at_end(self, noise: float) -> tuple[Measurement, bool]:
        """Both measurements of it as one, and whether they show the same workload."""
        first, last = self.base, self.closing
        if not (last and last.steps and first.steps):
            return first, True
        faster = math.log(first.step.seconds / last.step.seconds)
        error = noise * math.sqrt(1 / first.steps + 1 / last.steps)
        is_same = abs(faster) < max(LEAST_CHANGE, CHANGE_SIGMAS * error)
        if first.power and last.power:
            is_same &= last.power.shift(first.power, range(len(first.power.watts))) < CHANGE_SHARE
        # What chance does not explain is a run that still warms up, and its end counts.
        steps = first.steps + last.steps
        scale = math.exp(-max(0.0, faster - error) * first.steps / steps)
        return Measurement(steps, (first.cost + last.cost) * scale), is_same

    def found(self) -> tuple[list[list[int]], list[float]]:
        """The groups and their drags. The parts of one are joined again, unless they differ."""
        joined: dict[tuple[int, float], list[int]] = {}
        for part, home, drag in zip(self.groups, self._homes, self.drags, strict=True):
            joined.setdefault((home, round(drag, 6)), []).extend(part)
        return list(joined.values()), [drag for _, drag in joined]

    @property
    def levels(self) -> GroupLevels:
        """Those to run now."""
        strides = self.move.strides if self.move else {}
        drags = enumerate(self._first_drags if self.closing else self.drags)
        levels = (level_at(self.lever, drag + strides.get(index, 0.0)) for index, drag in drags)
        return GroupLevels(self.groups, tuple(levels))

    def add(self, steps: int, step: Cost, noise: Noise, power: GpuPower | None) -> None:
        """Take in clean steps under `levels`, and the draws since those were set."""
        trial = self.trial
        trial.steps += steps
        trial.cost += step * steps
        trial.power = power
        variance = noise.step_ratio**2 / trial.steps
        log_seconds = math.log(trial.step.seconds)
        if self.move is None:
            is_sharp = BASE_TRIALS * variance <= SHARPNESS**2
            if is_sharp or trial.steps >= BASE_TRIALS * self._trial_steps:
                self.is_done = self.closing is not None
                self._log_seconds, self._variance = log_seconds, max(variance, 1e-12)
            return
        slowdown = Slowdown(log_seconds - self._log_seconds, variance + self._variance)
        fall = math.log(self.kept.step.watts / trial.step.watts)
        alone = [one for index, one in enumerate(self.groups) if not self.move.strides.get(index)]
        if self._shows_a_change(alone, max(0.0, slowdown.value) + 2 * math.sqrt(variance)):
            self._close()
            return
        others = [gpu for group in alone for gpu in group]
        fine, is_sharp = 1.0, variance <= SHARPNESS**2
        if (by_power := self._by_power(others, noise, slowdown)) is not None:
            slowdown, fine = by_power, FINE
            is_sharp = slowdown.variance <= (FINE * SHARPNESS) ** 2
        tolerance = min(TOLERANCE[1], max(fine * TOLERANCE[0], self._worth * fall))
        excess, error = slowdown.value - tolerance, math.sqrt(slowdown.variance)
        is_over = is_sharp or trial.steps >= self._trial_steps
        if excess > (BENEFIT_SIGMAS if is_over else REJECT_SIGMAS) * error:
            self._go_back(self.move, slowdown.value)
        elif excess < -error or is_over:
            # A move that is kept has probably cost a little, so the two are weighed together.
            cost = by_power or Slowdown(KEPT_COST[0] * tolerance, (KEPT_COST[1] * tolerance) ** 2)
            doubt = self._variance + cost.variance
            expected = self._log_seconds + cost.value
            self._log_seconds = expected + (log_seconds - expected) * doubt / (doubt + variance)
            self._variance = doubt * variance / (doubt + variance)
            self._keep(self.move)

    def _shows_a_change(self, alone: list[list[int]], slowdown: float) -> bool:
        """Groups that were left alone all wait more by just as much as the step got longer."""
        was, now = self.kept.power, self.trial.power
        if not (was and now and alone):
            return False
        falls = [math.log(was.mean(group) / now.mean(group)) for group in alone]
        unexplained = max(falls) - min(slowdown, *falls) - 2 * (was.error + now.error)
        return unexplained > CHANGE_SHARE + UNEVEN_SHARE * slowdown

    def _by_power(self, others: list[int], noise: Noise, by_time: Slowdown) -> Slowdown | None:
        """The slowdown, from how much more the GPUs that were left alone now wait.

        Where steps differ in their work, the draw is far steadier than the time. None where it is
        not, or where the two have disagreed, as they do if a waiting GPU draws no less.
        """
        was, now = self.kept.power, self.trial.power
        if not (self._trusts_power and was and now and others):
            return None
        value = math.log(was.mean(others) / now.mean(others)) / (1 - WAITING_SHARE)
        variance = (was.error**2 + now.error**2) / 6 / len(others)  # of two stale ends each
        for trial in (self.kept, self.trial):
            variance += noise.scatter(trial.steps, trial.cost.seconds).power_variance
        variance /= (1 - WAITING_SHARE) ** 2
        doubt = math.sqrt(variance + by_time.variance + (WAITING_DOUBT * value) ** 2)
        self._trusts_power = abs(value - by_time.value) < DISTRUST_SIGMAS * doubt
        is_better = self._trusts_power and variance < by_time.variance / 2
        return Slowdown(value, variance) if is_better else None

    def _keep(self, move: Move) -> None:
        self.drags = [drag_at(self.lever, level) for level in self.levels.levels]
        self.kept = self.trial
        if not move.is_joint and move.may_grow:
            self._moves.append(
                Move({index: (1 + STRIDE_GROWTH) * by for index, by in move.strides.items()})
            )
        elif not move.is_joint:
            self._try_a_part(move)
        self._next()

    def _go_back(self, move: Move, slowdown: float) -> None:
        halves = {index: stride / 2 for index, stride in move.strides.items()}
        is_busiest = all(self.drags[index] <= min(self.drags) for index in halves)
        share = sum(len(self.groups[index]) for index in halves) / sum(map(len, self.groups))
        smallest = SMALLEST_STRIDE * max(SMALLEST_STRIDE_SHARE, 1 - share)
        if move.is_joint and move.may_grow:
            self._moves.appendleft(Move(halves, may_grow=False, is_joint=True))
        elif not move.is_joint and slowdown > MILD:
            if max(halves.values()) + 1e-9 >= smallest and not is_busiest:
                self._moves.append(Move(halves, may_grow=False))
            else:
                self._try_a_part(move)
        self._next()

    def _try_a_part(self, move: Move) -> None:
        """The group can go no lower, but its lighter half might."""
        if parts := list(move.strides)[: len(move.strides) // 2]:
            self._moves.append(Move(dict.fromkeys(parts, FIRST_STRIDE)))

    def _next(self) -> None:
        self.trial = Measurement()
        floor = drag_at(self.lever, self.lever.lowest_level) - 1e-6
        while self._moves:
            move = self._moves.popleft()
            strides = {index: min(by, self._longest_stride) for index, by in move.strides.items()}
            self.move = Move(strides, move.may_grow, move.is_joint)
            if any(by > 0 and self.drags[index] < floor for index, by in strides.items()):
                added = (self.drags[at] + by - self._first_drags[at] for at, by in strides.items())
                self._deepest = max(self._deepest, *added)
                return
        self._close()
