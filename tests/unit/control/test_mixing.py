from itertools import combinations_with_replacement

import pytest
from hypothesis import given
from hypothesis import strategies as st

from greentrain.control.cost import ENERGY, Cost, StepLimit
from greentrain.control.mixing import OperatingPoint, best_mix

amounts = st.integers(50, 300).map(float)


@given(st.lists(st.builds(Cost, amounts, amounts), min_size=1, max_size=8), amounts)
def test_the_mix_is_the_fastest_that_any_pair_of_points_gives(costs, joules):
    mix = best_mix(
        [OperatingPoint(1.0, cost) for cost in costs], [StepLimit(ENERGY, joules)], fastest=True
    )
    times = [cost.seconds for cost in costs if cost.joules <= joules]
    for one, other in combinations_with_replacement(costs, 2):
        if (one.joules - joules) * (other.joules - joules) < 0:
            share = (joules - one.joules) / (other.joules - one.joules)
            times.append(one.seconds + share * (other.seconds - one.seconds))
    assert mix.feasible == bool(times)
    if times:
        assert mix.step.seconds == pytest.approx(min(times)) and mix.step.joules <= joules + 1e-9
    else:
        assert mix.step.joules == min(cost.joules for cost in costs)
