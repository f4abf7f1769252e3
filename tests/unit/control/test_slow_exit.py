"""What is kept back for a command's exit follows how long it took to start."""

import pytest
from msgspec.structs import replace

from greentrain.control.cost import Cost
from greentrain.control.guard.guard import Allocation, Guard
from greentrain.control.types import Goal, Observation, StepMark
from greentrain.core.energy import Usage
from greentrain.settings import Settings

STEP = Cost(0.25, 75.0)
KINDS = pytest.mark.parametrize("kind", ["is_command", "in_command"])


def train(kind, start_up, budget_joules, step=STEP, **given):
    """The steps that the guard lets it take, and the joules that are left then."""
    guard = Guard(Allocation(**{kind: True}))
    goal = Goal.of(Settings.parse({"budget": f"{budget_joules} J", **given}), 0.0)
    seen = Observation(
        goal=goal,
        time=start_up.seconds,
        spent=Usage(start_up.joules, node_seconds=start_up.seconds),
        mark=StepMark(),
        newest_step=0,
        is_waiting=True,
        watts=start_up.watts if kind == "is_command" else 0.0,  # a new agent knows none yet
        steps_done=0,
        tokens_done=0,
        per_joule=Usage(1.0),
        per_second=Usage(node_seconds=1.0),
    )
    while True:
        guard.observe(seen)
        if seen.newest_step == goal.total_steps or guard.rule(seen, None, None).stop:
            return seen.newest_step, budget_joules - seen.spent.joules
        steps = seen.newest_step + 1
        done = step * steps
        seen = replace(
            seen,
            time=start_up.seconds + done.seconds,
            spent=Usage(start_up.joules + done.joules),
            mark=StepMark(steps, 0, done.seconds, done.joules),
            newest_step=steps,
            steps_done=steps,
            watts=step.watts,
        )


@KINDS
@pytest.mark.parametrize("given", [{}, {"total_steps": 1000}], ids=["open", "total"])
@pytest.mark.parametrize("idle_watts", [60, STEP.watts], ids=["gpu", "host"])
def test_a_busy_machine_keeps_back_its_slow_exit(kind, given, idle_watts):
    """Beside two busy loops, a Trainer's script took 50 s to start and 9.5 s to exit."""
    start_up = Cost(50, 50 * idle_watts)
    exit_joules = 1.5 * STEP.watts + 8 * idle_watts

    _, left = train(kind, start_up, start_up.joules + 6000, **given)

    assert exit_joules < left < 2 * exit_joules


@KINDS
def test_a_run_that_can_finish_is_not_stopped_for_a_slow_start(kind):
    assert train(kind, Cost(50, 3000), 3000 + 100 * STEP.joules + 900, total_steps=100)[0] == 100


@KINDS
def test_a_long_run_loses_no_step_to_a_long_download(kind):
    quick, _ = train(kind, Cost(), 3_000_000, STEP * 40)

    assert train(kind, Cost(600, 36_000), 3_036_000, STEP * 40)[0] >= quick - 1


@KINDS
def test_a_given_reserve_is_all_that_is_kept(kind):
    assert train(kind, Cost(50, 3000), 9000, reserve="0 J")[1] < 500


def test_a_command_that_takes_no_steps_keeps_nothing_back_for_its_start():
    assert train("is_command", Cost(50, 3000), 3200)[0] > 0
