"""What goes into the controller and what comes out.

Steps here count from the start of this attempt, unless a name ends in `_done`. Joules are within
the budget's scope. Times are Unix seconds that never step back.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from greentrain.core.energy import Lever, RatesAhead, Usage

ActionKind = Literal["power_cap", "clock", "precision", "pause", "stop"]
# "no_answer": the ranks reached the last step known to be affordable, and could not ask for more.
StopReason = Literal["budget", "time_limit", "pause", "no_answer"]
CHECKPOINT_PHASE = "checkpoint"


class StepMark(Struct, frozen=True):
    """The job's totals at the end of one step, leaving out every named phase."""

    step: int = 0
    tokens: float = 0.0
    seconds: float = 0.0
    joules: float = 0.0


class PhaseCost(Struct, frozen=True):
    """A named phase's totals in this attempt, including a visit that is still open."""

    count: int
    seconds: float
    joules: float


class ExpectedPhase(Struct, frozen=True):
    """A phase that the loop has announced, and what one visit is thought to cost."""

    name: str
    every_steps: int  # it follows each step whose number, over all attempts, is a multiple of this
    steps: float = 0.0  # as much as this many training steps
    seconds: float = 0.0  # and this long at their draw


class Work(Struct, frozen=True, array_like=True):
    """How long a rank says it has computed, as opposed to waited, in so many steps."""

    steps: int
    seconds: float


class GpuMark(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One GPU's totals at the end of a recent step, leaving out every named phase."""

    seconds: float
    joules: float  # its own, whatever the scope
    stage: int | None = None  # of a pipeline, if its rank says so
    work: Work | None = None  # likewise; it may be a few steps old


class LossSample(Struct, frozen=True):
    step: int
    value: float | None  # None if it was not finite


class Observation(Struct, frozen=True, kw_only=True):
    time: float
    spent: Usage  # by the whole run, over all attempts, up to `time`
    mark: StepMark  # the latest step that every node has ended and measured
    newest_step: int  # the latest step that any rank is known to have ended
    queued_steps: int = 0  # those of them that the GPUs are not known to have finished
    is_waiting: bool = False  # ranks stand at `newest_step` with nothing queued, and ask for more
    watts: float = 0.0  # over the last few seconds
    steps_done: int  # progress towards total_steps at `mark`
    tokens_done: float
    per_joule: Usage  # what one more joule costs now
    per_second: Usage  # what one more second costs, apart from its joules
    lag_seconds: float = 0.0  # how much of `spent` is extrapolated for the slowest node
    lever: Lever | None = None  # None while nothing can be set, which may change
    level: float | None = 1.0  # as read back on every node; None while a change is under way
    gpus: tuple[GpuMark, ...] = ()  # all of the job's in a fixed order, or none
    precisions: tuple[str, ...] = ()  # those that every rank can switch between, highest first
    precision: str | None = None
    precision_step: int = 0  # steps after this one ran in `precision`
    loss: LossSample | None = None  # the latest; it repeats until the next check
    phase: str | None = None
    phases: dict[str, PhaseCost] = {}
    expected: tuple[ExpectedPhase, ...] = ()
    parameters: int | None = None  # of the model
    grace_seconds: float | None = None  # that the user says a command needs to save and exit
    ahead: RatesAhead | None = None  # None where no rate is known to change

    @property
    def finished_step(self) -> int:
        return self.newest_step - self.queued_steps


class Range(Struct, frozen=True):
    low: float
    mid: float
    high: float


class Forecast(Struct, frozen=True):
    """Where the run would end if it did all its work under the current plan."""

    spent: dict[str, Range]  # by dimension, for the whole run; always holds "joules"
    end_time: Range
    fits: bool  # whether all the work fits every budget
    uncontrolled_joules: float | None = None  # the same work with nothing changed
    uncontrolled_seconds: float | None = None


class CurvePoint(Struct, frozen=True):
    """What a step was measured to cost at one operating point."""

    level: float
    precision: str | None
    seconds: float
    joules: float
    steps: int


class GroupState(Struct, frozen=True):
    """GPUs that draw alike."""

    gpus: int
    watts: float  # of one, while all GPUs had the same setting
    waiting_ratio: float  # of a step, in which it waited for the busiest group; an estimate
    level: float  # in most steps, since the slack was last measured


class Balance(Struct, frozen=True):
    """How unevenly the GPUs are loaded, and what was made of that in this attempt."""

    groups: tuple[GroupState, ...]  # the lightest first
    busiest: tuple[int, ...]  # the first few GPUs of the last group, by their place in the job
    waiting_ratio: float  # of the GPUs' energy in steps; an estimate
    recovered_joules: float  # against one setting for all; an estimate
    changes: int  # how often another GPU became the slowest, or the job changed under a search


class Sharing(Struct, frozen=True):
    """A level for each group of GPUs."""

    members: bytes  # each GPU's group, in the order of `Observation.gpus`
    levels: tuple[float, ...]


class Orders(Struct, frozen=True, omit_defaults=True):
    """The part of a plan that nodes and ranks act on."""

    level: float = 1.0  # the mean over the GPUs
    sharing: Sharing | None = None  # None: every GPU has that level
    precision: str | None = None  # None: as the run began
    last_step: int | None = None  # after which ranks wait for newer orders; None: they never do
    stop: StopReason | None = None
    seconds_left: float = 1e9  # until a stop, at the present draw
    affordable_steps: int | None = None  # the step at which the run is expected to end
    resume_time: float | None = None  # set if the stop is a pause
    check_steps: int = 1  # steps between two verdicts
    observe_seconds: float = 0.1  # how soon the controller wants its next observation


class Pause(Struct, frozen=True):
    resume_time: float
    reason: str


class Notice(Struct, frozen=True):
    """Something that the user should hear. A key is logged once, however often it is raised."""

    key: str
    text: str
    warning: bool = True


class Plan(Struct, frozen=True, kw_only=True):
    orders: Orders
    # Why each order is what it is. An action is recorded with its reason once it takes effect.
    level_reason: str = ""
    precision_reason: str = ""
    stop_reason: str = ""
    forecast: Forecast | None = None
    notices: tuple[Notice, ...] = ()
