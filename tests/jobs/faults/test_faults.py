"""One case of most faults, in the form that holds on any machine. `make faults` runs hundreds."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.faults.cases import Case
from tests.jobs.faults.jobs import launcher

# A store that fails in the midst of a verdict may split the ranks, so its faults are not here.
SHAPES = {
    "signal_rank": (2, 1),
    "pause_rank": (1, 2),
    "raise_in_training": (1, 2),
    "signal_agent": (2, 1),
    "kill_agent": (2, 2),
    "pause_agent": (1, 1),
    "freeze_agent": (1, 1),
    "signal_job": (2, 1),
    "kill_everything": (2, 1),
    "lose_gpu": (1, 1),
    "reset_counter": (1, 1),
    "return_nonsense": (1, 1),
    "hang_driver": (2, 1),
    "fill_disk": (1, 1),
    "protect_disk": (1, 1),
    "stall_disk": (2, 1),
    "tear_ledger": (1, 1),
    "damage_ledger": (1, 1),
    "step_clock": (2, 1),
    "share_node": (1, 2),
    "share_gpus": (1, 1),
}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The cases mostly sleep, so they run side by side."""
    chosen = [
        item.callspec.params["fault"]
        for item in request.session.items
        if item.module is request.module
    ]
    with launcher() as launch, ThreadPoolExecutor(3) as pool:
        cases = [
            Case(tmp_path_factory.mktemp("fault"), launch, seed, False, fault, SHAPES[fault])
            for seed, fault in enumerate(SHAPES)
            if fault in chosen
        ]
        return {case.fault: pool.submit(case.check) for case in cases}


@pytest.mark.timeout(1200)  # the first one waits for all
@pytest.mark.parametrize("fault", SHAPES)
def test_the_promises_hold(outcomes, fault):
    outcomes[fault].result()
