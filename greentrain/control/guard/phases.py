"""What a run spends besides its steps: evaluation, checkpoints, and stalls that have no name."""

from __future__ import annotations

import math

from greentrain.control.cost import NOTHING, Cost
from greentrain.control.types import CHECKPOINT_PHASE, ExpectedPhase, Observation, PhaseCost

MAX_PHASES = 32  # names; a loop that makes up a new one in each step must not fill the memory
PHASE_MARGIN = 1.25  # times a phase's usual cost, for a visit that is dearer
UNMEASURED_MARGIN = (
    2.0  # times its announced cost, for a visit at a stop, which nothing makes up for
)
OVERDUE_RATIO = 1.25  # of a phase's period; after that it is no longer counted on
MOST_JITTER = 0.25  # of its period, by which a visit is expected to be early or late
START_STEPS = 10  # a lone visit in these is a sanity check, and sets no rhythm
LONG_STALL_SECONDS = 2.0  # shorter ones are jitter, which the margin on each step covers


class Recurring:
    """One named phase: what a visit costs, and when the next is due."""

    def __init__(self, before_training: PhaseCost) -> None:
        self._ignored = before_training
        self._count = before_training.count
        self.visit = _cost(before_training) * (1 / max(1, before_training.count))
        self.visits = 0  # since training began
        self.extra_visits = 0  # besides those. They show a visit's cost, but are off the beat.
        self._first_step = self._first_visits = self.last_step = 0
        self._slack = 1.0  # the most steps by which a visit has been early or late

    def update(self, total: PhaseCost, step: int, is_open: bool, is_extra: bool = False) -> None:
        if is_extra and total.count > self._count:
            self._count, self.extra_visits = self._count + 1, self.extra_visits + 1
        if total.count > self._count:
            if self.visits:
                due = self.last_step + self.period * (total.count - self._count)
                self._slack = max(self._slack, min(abs(step - due), MOST_JITTER * self.period))
            self._first_step = self._first_step or step
            self.visits += total.count - self._count
            if step == self._first_step:
                self._first_visits = self.visits
            self._count, self.last_step = total.count, step
        if timed := self.visits + self.extra_visits:
            mean = (_cost(total) - _cost(self._ignored)) * (1 / timed)
            self.visit = mean.at_least(self.visit) if is_open else mean

    @property
    def period(self) -> float:
        """In steps. One observation can bring several visits, as of a phase in every step."""
        if self.visits == self._first_visits:
            return self.last_step / self.visits
        return (self.last_step - self._first_step) / (self.visits - self._first_visits)

    def keeps_rhythm(self, step: int) -> bool:
        """Not if it is long overdue, or was one visit at the start, as a sanity check is."""
        if not self.visits or (self.visits == 1 and self.last_step < START_STEPS):
            return False
        return step - self.last_step <= OVERDUE_RATIO * self.period + self._slack

    def visits_within(self, step: int, steps: float, surely: bool) -> float:
        if not self.keeps_rhythm(step):  # it may come again, but ever more rarely
            is_over = surely or self.visits < 2
            return 0.0 if is_over else math.floor(steps / max(1, step - self.last_step))
        due = max(0.0, self.last_step + self.period + (1 if surely else -1) * self._slack - step)
        if steps < due:
            return 0.0
        visits = 1.0 + math.floor((steps - due) / max(self.period, 1e-6))
        return min(visits, 1.0) if surely and self.visits == 1 else visits


class Phases:
    """Predicts what phases and stalls will add to the steps ahead."""

    def __init__(self) -> None:
        self.checkpoint: Cost | None = None  # the dearest mean that a checkpoint has had
        self.checkpoint_step: int | None = None  # of the latest, over all attempts
        self.extra_checkpoint_step: int | None = None  # of one that annealing has asked for
        self._extra_step: int | None = None  # of the latest such that has come
        self._phases: dict[str, Recurring] = {}
        self._expected: dict[str, ExpectedPhase] = {}
        self._at_stop: tuple[str, ...] = ()
        self._step_cost = NOTHING
        self._step = 0
        self._earlier_steps = 0  # of the run, before this attempt's
        self._stalls = NOTHING
        self._longest_stall = NOTHING
        self._long_stalls = 0

    def observe(self, seen: Observation, step_cost: Cost) -> None:
        self._step, self._earlier_steps = seen.finished_step, seen.steps_done - seen.mark.step
        self._expected = {phase.name: phase for phase in seen.expected}
        self._step_cost, self._at_stop = step_cost, seen.at_stop
        for name in self._phases.keys() - seen.phases.keys():  # it has turned out to be training
            del self._phases[name]
        for name, total in seen.phases.items():
            if self._step == 0 or name not in self._phases:
                if name not in self._phases and len(self._phases) >= MAX_PHASES:
                    continue
                self._phases[name] = Recurring(PhaseCost(0, 0.0, 0.0) if self._step else total)
            phase = self._phases[name]
            visits, extra, asked = phase.visits, phase.extra_visits, self.extra_checkpoint_step
            is_due = asked is not None and asked <= self._earlier_steps + seen.newest_step
            is_extra = name == CHECKPOINT_PHASE and is_due and asked != self._extra_step
            phase.update(total, self._step, seen.phase == name, is_extra)
            if phase.extra_visits > extra:
                self._extra_step = asked
            if name == CHECKPOINT_PHASE and (phase.visits or phase.extra_visits):
                self.checkpoint = phase.visit.at_least(self.checkpoint or NOTHING)
                if phase.visits > visits:
                    self.checkpoint_step = self._earlier_steps + self._step

    def add_stall(self, excess: Cost) -> None:
        self._stalls += excess
        self._longest_stall = self._longest_stall.at_least(excess)
        self._long_stalls += excess.seconds >= LONG_STALL_SECONDS

    @property
    def margin(self) -> Cost:
        """For a visit that is dearer than usual, or for one of a phase that keeps no rhythm."""
        margin = (self.checkpoint or NOTHING) * (PHASE_MARGIN - 1)
        for name in self._phases.keys() | self._expected.keys():
            is_foreseen = name in self._expected or self._phases[name].keeps_rhythm(self._step)
            margin = margin.at_least(self._visit(name) * (PHASE_MARGIN - 1 if is_foreseen else 1))
        return margin

    @property
    def at_stop(self) -> Cost:
        """Of the phases that a stop sets off, apart from checkpoints."""
        visits = (self._visit(name) for name in self._at_stop if name != CHECKPOINT_PHASE)
        return sum(visits, NOTHING) * (1.0 if self.is_at_stop_measured else UNMEASURED_MARGIN)

    @property
    def is_at_stop_measured(self) -> bool:
        measured = {name for name, phase in self._phases.items() if phase.visits}
        return measured >= set(self._at_stop) - {CHECKPOINT_PHASE}

    @property
    def has_just_saved(self) -> bool:
        """Whether no step has ended since the latest checkpoint."""
        return self.checkpoint_step == self._earlier_steps + self._step

    @property
    def saves_twice(self) -> bool:
        """At a stop: the best model, and then the checkpoint to go on from."""
        return CHECKPOINT_PHASE in self._at_stop

    def within(self, steps: float, surely: bool = False) -> Cost:
        """What phases and stalls may add to the next `steps` steps, or else `surely` will."""
        # The longest stall is left out of the rate, so that a single one predicts nothing.
        share = 1.0 if self._long_stalls > 2 else 0.0
        cost = (self._stalls - self._longest_stall * (1 - share)) * (steps / max(1, self._step))
        for name, phase in self._phases.items():
            if name not in self._expected:
                cost += phase.visit * phase.visits_within(self._step, steps, surely)
        for name, expected in self._expected.items():
            cost += self._visit(name) * self._announced_visits(expected, steps - surely)
        return cost

    def _visit(self, name: str) -> Cost:
        """As measured since training began, or else as announced."""
        if (phase := self._phases.get(name)) and phase.visits:
            return phase.visit
        if expected := self._expected.get(name):
            return self._step_cost * expected.steps + self._step_cost.lasting(expected.seconds)
        return NOTHING

    def _announced_visits(self, expected: ExpectedPhase, steps: float) -> float:
        """The one that follows the latest step counts until it has begun."""
        phase = self._phases.get(expected.name)
        has_begun = self._step == (phase.last_step if phase else 0)
        now, every = self._earlier_steps + self._step, expected.every_steps
        return max(0.0, (now + steps) // every - (now - (not has_begun)) // every)


def _cost(total: PhaseCost) -> Cost:
    return Cost(total.seconds, total.joules)
