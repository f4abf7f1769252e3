"""What balancing has found and saved, for the report."""

from __future__ import annotations

from collections import Counter

from greentrain.control.cost import Cost
from greentrain.control.estimator.slack import Slack
from greentrain.control.policies.balancing.change_detection import Survey
from greentrain.control.policies.balancing.gpu_power import WAITING_SHARE
from greentrain.control.policy import Setting
from greentrain.control.types import Balance, GroupState

_NAMED_GPUS = 8


class Recovery:
    """Counts the energy saved against one level for all GPUs."""

    def __init__(self) -> None:
        self.joules = 0.0
        self.gain = 0.0  # as a share of what steps cost with all the slack taken up
        self.changes = 0
        self.steps_under: Counter[Setting] = Counter()

    def add_steps(self, setting: Setting, slack: Slack | None, steps: int, spent: Cost) -> None:
        self.steps_under[setting] += steps
        if slack is not None:
            taken = min(1.0, (1 - setting.level) / max(1e-9, 1 - slack.knee))
            self.joules += spent.joules * self.gain * taken

    def summary(self, survey: Survey) -> Balance | None:
        power, groups = survey.power, survey.groups
        if len(groups) < 2 and not self.joules:
            return None
        usual = max(self.steps_under, key=self.steps_under.__getitem__, default=Setting())
        levels = usual.sharing.levels if usual.sharing else ()
        levels = levels if len(levels) == len(groups) else (usual.level,) * len(groups)
        waits = [power.waiting(group, groups[-1]) for group in groups]
        waiting = sum(len(group) * wait for group, wait in zip(groups, waits, strict=True))
        return Balance(
            groups=tuple(
                GroupState(len(group), round(power.mean(group), 1), round(wait, 3), round(level, 4))
                for group, wait, level in zip(groups, waits, levels, strict=True)
            ),
            busiest=tuple(groups[-1][::-1][:_NAMED_GPUS]) if len(groups) > 1 else (),
            waiting_ratio=waiting * WAITING_SHARE * power.mean(groups[-1]) / sum(power.watts),
            recovered_joules=self.joules,
            changes=self.changes,
        )
