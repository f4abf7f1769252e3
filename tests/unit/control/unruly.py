"""A small job around the lead's core, in which anything that an agent can meet may be changed."""

import random
from contextlib import contextmanager, suppress

from greentrain.control.core import Core
from greentrain.control.types import Goal, GpuMark, LossSample, Observation, Orders, StepMark
from greentrain.core.energy import Lever, Usage
from greentrain.settings import Settings

START = 1e9
CAP = Lever("power_cap", 400.0, 0.25)
SPEEDS = {"fp32": 1.0, "bf16": 1.3, "fp8": 1.3}
UNEVEN = (0.6, 0.6, 1.0, 1.0)


class Sabotage(Exception):
    pass


class Job:
    """Uncapped, a step takes 1 s, and a GPU that is always busy draws 400 W."""

    def __init__(self, memory=None, loads=(1.0,), precisions=(), seed=0, **goal):
        self.core = Core(memory, catch=lambda _: suppress(Sabotage))
        self.random = random.Random(seed)
        self.aim(**goal)
        self.lever, self.precisions, self.ahead = CAP, precisions, None
        self.precision, self.precision_step = next(iter(precisions), None), 0
        self.read_back = lambda level: level
        self.loss = 2.0
        self.shows_gpus = self.switches = True
        self.earlier_joules = 0.0
        self.mark, self.orders, self.said = StepMark(), Orders(), set()
        self.set_loads(loads)

    def aim(self, **goal):
        self.goal = Goal.of(Settings.parse(goal), START)

    def set_loads(self, loads):
        self.loads, self.gpus = loads, [GpuMark(0.0, 0.0)] * len(loads)

    @property
    def state(self):
        return self.core.controller._state

    @property
    def holder(self):
        holder = self.state and self.state.choice.holder
        return type(holder).__name__ if holder else None

    def look(self):
        mark = self.mark
        self.plan = self.core.plan(
            Observation(
                goal=self.goal,
                time=START + mark.seconds,
                spent=Usage(self.earlier_joules + mark.joules, mark.joules * 1e-4),
                mark=mark,
                newest_step=mark.step,
                steps_done=mark.step,
                tokens_done=0,
                per_joule=Usage(1.0, 1e-4),
                per_second=Usage(0, 0, 1, len(self.loads)),
                lever=self.lever,
                level=self.read_back(self.orders.level if self.lever else 1.0),
                gpus=tuple(self.gpus) if self.shows_gpus else (),
                precisions=self.precisions,
                precision=self.precision,
                precision_step=self.precision_step,
                loss=LossSample(mark.step, self.loss),
                ahead=self.ahead,
            )
        )
        self.orders = self.plan.orders
        self.said |= {notice.key for notice in self.plan.notices}
        return self.orders

    def step(self):
        orders, mark = self.look(), self.mark
        if self.switches and orders.precision not in (None, self.precision):
            self.precision, self.precision_step = orders.precision, mark.step
        levels = [orders.level if self.lever else 1.0] * len(self.loads)
        if self.lever and orders.sharing and len(orders.sharing.members) == len(levels):
            levels = [orders.sharing.levels[group] for group in orders.sharing.members]
        work = self.random.gauss(1, 0.002) / SPEEDS.get(self.precision, 1.0)
        busy = [
            work * load * (1 + 0.25 * (1 - level) + 4 * (1 - level) ** 3)
            for load, level in zip(self.loads, levels, strict=True)
        ]
        seconds = max(busy)
        joules = [
            400 * level * own + 90 * (seconds - own)
            for level, own in zip(levels, busy, strict=True)
        ]
        self.gpus = [
            GpuMark(gpu.seconds + seconds, gpu.joules + more)
            for gpu, more in zip(self.gpus, joules, strict=True)
        ]
        self.mark = StepMark(mark.step + 1, 0, mark.seconds + seconds, mark.joules + sum(joules))

    def until(self, condition, most=600):
        for _ in range(most):
            self.step()
            if condition():
                return self
        raise AssertionError(f"not in {most} steps; held by {self.holder}, with {self.orders}")

    @contextmanager
    def failing(self, at="is_news"):
        """The controller fails half-way: unless told, once the policies have observed."""

        def fail(*_, **__):
            raise Sabotage

        cadence = self.core.controller._cadence
        setattr(cadence, at, fail)
        yield
        delattr(cadence, at)
