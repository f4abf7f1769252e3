"""A script that destroys its process group and starts another."""

import os

import pytest

from greentrain import Monitor, load_run
from tests.jobs.harness.jobs import wait_for_agents
from tests.jobs.harness.scripted import hear, init, run_ranks, tell, train
from tests.tools import free_port


def groups(rank, stop, count=2, new_port=None, new_monitor=False, ranks=(0, 1), **settings):
    import torch.distributed as dist

    os.environ["GREENTRAIN_NODE_NAME"] = f"node{rank}"
    monitor = None
    for number in range(1, count + 1):
        init(20)
        if rank in ranks and (new_monitor or not monitor):
            monitor = Monitor(run_dir="run", **settings)
        train(monitor and monitor.start())
        dist.barrier()
        if monitor and (stop == "before destroy" or number == count):
            monitor.stop()
        dist.destroy_process_group()
        tell(f"destroyed-{number}-{rank}")
        if monitor and stop == "after destroy":
            monitor.stop()
        # torch itself needs the old store to have ended before a rank looks for the new one.
        for other in () if "TORCHELASTIC_USE_AGENT_STORE" in os.environ else range(2):
            hear(f"destroyed-{number}-{other}")
        os.environ["MASTER_PORT"] = str(new_port or os.environ["MASTER_PORT"])
    return monitor and [monitor.steps, monitor.should_stop]


@pytest.mark.parametrize(
    ("plan", "attempts"),
    [
        ({"stop": "before destroy", "budget": "1 kWh"}, 2),
        ({"stop": "after destroy", "new_monitor": True}, 2),
        ({"stop": "never", "budget": "1 kWh", "count": 3}, 1),
        ({"stop": "never", "budget": "1 kWh", "new_port": True}, 1),
        ({"stop": "never", "ranks": [0]}, 1),
        ({"stop": "never", "new_monitor": True, "torchrun_store": True}, 2),
        ({"stop": "before destroy", "torchrun_store": True}, 2),
    ],
    ids=str,
)
def test_the_next_group_starts_and_the_run_goes_on(plan, attempts):
    results, output = run_ranks(groups, **plan | {"new_port": "new_port" in plan and free_port()})

    wait_for_agents("run")
    report, ranks, steps = load_run("run"), len(plan.get("ranks", (0, 1))), 5 * plan.get("count", 2)
    assert results[:ranks] == [[steps, False]] * ranks
    assert (report.attempts, report.steps, report.tokens) == (attempts, steps, 10 * steps * ranks)
    assert report.status == "completed"
    assert "Lost" not in output and "No word" not in output
