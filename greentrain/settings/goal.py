"""Settings that say what the controller must achieve, and what it may change."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from greentrain.core.energy import Scope
from greentrain.core.errors import SettingError
from greentrain.core.times import is_time, parse_time
from greentrain.core.units import Amount, parse_amount, parse_ratio, parse_seconds, parse_watts
from greentrain.settings.declare import one_of, parse_path, parse_switch, setting, split_items

PRECISIONS = ("fp32", "tf32", "bf16", "fp8")


class Deadline(Struct, frozen=True):
    """A Unix time, or if `relative`, a duration from the run's first start."""

    seconds: float
    relative: bool

    def unix_time(self, run_started: float) -> float:
        return run_started + self.seconds if self.relative else self.seconds


def parse_amounts(value: object) -> tuple[Amount, ...]:
    amounts = tuple(parse_amount(item) for item in split_items(value, ";"))
    if not amounts:
        raise SettingError("it is empty; give an amount such as '50 kWh', or leave it out")
    if len({amount.dimension for amount in amounts}) < len(amounts):
        raise SettingError(f"{value!r} gives the same kind of amount twice; keep one")
    return amounts


def parse_budgets(value: object) -> tuple[Amount, ...]:
    budgets = parse_amounts(value)
    if any(budget.value == 0 for budget in budgets):
        raise SettingError(f"{value!r} allows nothing; a budget must be above zero")
    return budgets


def parse_deadline(value: object) -> Deadline:
    text = str(value).strip()
    if is_time(text):
        return Deadline(parse_time(text), relative=False)
    seconds = parse_seconds(text)
    if seconds == 0:
        raise SettingError(f"{text!r} leaves no time; give a duration such as '36h', or a time")
    return Deadline(seconds, relative=True)


def short_precision(name: str) -> str:
    """Such as bf16 for torch.bfloat16."""
    word = name.lower().removeprefix("torch.")
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(word, word)


def parse_precisions(value: object) -> tuple[str, ...]:
    names = set(map(short_precision, split_items(value)))
    if "fp16" in names:
        raise SettingError("fp16 needs a loss scaler, so it is never switched to; use bf16")
    return tuple(sorted(map(one_of(*PRECISIONS), names), key=PRECISIONS.index))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class GoalSettings:
    """The part of `Settings` about the budget, the deadline and what may be changed for them."""

    budget: tuple[Amount, ...] = setting(
        (), parse_budgets, "One or more limits joined by ';', such as '50 kWh; 10 kg CO2e'."
    )
    allowance: Path | None = setting(
        None, parse_path, "The folder of a budget that runs share; see `greentrain allowance`."
    )
    reserve: tuple[Amount, ...] = setting(
        (), parse_amounts, "Kept back for the last checkpoint; learned if not given."
    )
    scope: Scope = setting(
        "facility",
        one_of("gpu", "it", "facility"),
        "What a budget counts: gpu, it (with the host) or facility (times PUE).",
    )
    deadline: Deadline | None = setting(
        None, parse_deadline, "A time, or a duration from the run's first start, such as '36h'."
    )
    max_slowdown: float | None = setting(
        None, parse_ratio, "How much longer the run may take, such as '5%'."
    )
    power_limit: float | None = setting(
        None, parse_watts, "A ceiling on the whole job's power within its scope, such as '40 kW'."
    )
    precisions: tuple[str, ...] = setting(
        (),
        parse_precisions,
        "Those allowed, from fp32, tf32, bf16 and fp8. The run starts in the first.",
    )
    anneal: bool = setting(
        False, parse_switch, "If the budget ends the run early, end the learning rate with it."
    )
    pause: bool = setting(
        False, parse_switch, "Allow a checkpoint and exit, to resume in cleaner or cheaper hours."
    )
    restart_time: float = setting(
        600.0,
        parse_seconds,
        "What a pause costs: checkpoint, queue and start-up; 10min by default.",
    )
    on_exhausted: Literal["stop", "warn"] = setting(
        "stop", one_of("stop", "warn"), "At the budget's end: stop, or warn and go on."
    )

    @property
    def steers(self) -> bool:
        """Whether anything may be changed at all."""
        return self.may_cap or self.tries_fp8

    @property
    def may_cap(self) -> bool:
        return self.has_goal or self.power_limit is not None

    @property
    def tries_fp8(self) -> bool:
        """Whoever allows FP8 wants it for what it saves, so it needs no goal."""
        return "fp8" in self.precisions[1:]

    @property
    def has_goal(self) -> bool:
        """Whether there is something to pace the work by."""
        limits = (self.allowance, self.deadline, self.max_slowdown)
        return bool(self.budget) or any(limit is not None for limit in limits)
