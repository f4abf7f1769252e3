"""Ray Train, on a cluster of one node that can reach nothing but loopback."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from multiprocessing.util import Finalize
from pathlib import Path
from unittest import mock

import torch

from tests.jobs.integrations.checks import shared
from tests.jobs.integrations.checks.shared import ENDLESS, phases, report_of

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray finds its own address by a route to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray asks Google's metadata server for each of these that is not set.
    "TPU_NAME": "none",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v2-8",
    "TPU_TOPOLOGY": "1x1",
    # Each of these would be one more process to start.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A busy machine is no failure of the cluster.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_health_check_failure_threshold": "100",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # `report` waits for it
}


def running_interfaces():
    listed = subprocess.check_output(["ip", "-json", "link", "show", "up"])
    return {link["ifname"] for link in json.loads(listed) if link}


def use_cluster():
    """The checks share one, which ends with their process. Its workers keep its variables."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        stack = ExitStack()
        Finalize(None, stack.close, exitpriority=0)  # multiprocessing's children skip atexit
        with shared.stopping_settings():
            stack.enter_context(cluster())


@contextmanager
def cluster():
    assert running_interfaces() == {"lo"}, "it needs tests/offline, and the right to a namespace"
    os.environ.update(QUIET, HOME=str(Path.cwd()))
    # Or each of Ray's many processes compiles all of it again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Without this file, Ray asks three clouds' metadata servers, even with its statistics off.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # The tests' copy of AMD's package has no library, and raises what Ray does not expect.
    Path("amdsmi.py").write_text("raise ImportError")
    os.environ["PYTHONPATH"] += os.pathsep + str(Path.cwd())
    sys.modules["amdsmi"] = None
    import ray
    from ray.train.v2._internal.execution.callback import RayTrainCallback
    from ray.train.v2.api import data_parallel_trainer

    # Training needs neither the autoscaler nor the API server, which is what asks the clouds.
    unneeded = dict.fromkeys(["start_api_server", "start_monitor"], mock.DEFAULT)
    with (
        mock.patch.multiple("ray._private.node.Node", **unneeded),
        # It would ask the API server, and hold up the end of each fit for 12 s.
        mock.patch.object(data_parallel_trainer, "PlacementGroupCleanerCallback", RayTrainCallback),
        # A socket's path must be short. Workers may still write their logs as it is removed.
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch,
    ):
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=80 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=scratch,
            _plasma_directory=scratch,  # a container's /dev/shm may be smaller than the store
        )
        try:
            yield
        finally:
            ray.shutdown()


def run_page(budget, steps):
    rates_file = Path("rates").absolute()

    def make_model():  # in a worker
        shared.cooling().start()
        model = torch.nn.Linear(2, 1)
        model.rates, _ = shared.stepped_rates()
        return model

    def train_step(model, optimizer, step):
        optimizer.zero_grad()
        (loss := model(torch.ones(4, 2)).square().mean()).backward()
        optimizer.step()
        if shared.rank() == 1:
            rates_file.write_text(json.dumps(model.module.rates))
        return 4, loss

    names = {"make_model": make_model, "train_step": train_step}
    code = shared.page_sample("ray-train", budget)
    exec(code.replace("10_000", str(steps)).replace("500", str(steps)), names)
    (folder,) = Path("ray_results/gpt/greentrain-runs").iterdir()
    return names["result"], report_of(folder)


def solo_the_sample_stops_both_workers_with_a_checkpoint_and_resumes():
    use_cluster()
    with shared.stopping_settings():
        result, first = run_page("1200 J", ENDLESS)
        assert (first.status, first.gpus, phases(first)) == ("budget_exhausted", 2, {"checkpoint"})
        assert first.tokens == 2 * 4 * first.steps == 2 * 4 * result.metrics["step"] > 0
        shared.check_cooled(json.loads(Path("rates").read_text()), first.steps)
        kept = [metrics["step"] for _, metrics in result.best_checkpoints]
        assert kept == sorted({min(3, first.steps), first.steps})  # before the cooldown, and last
        steps = first.steps + 2
        result, second = run_page("1 kWh", steps)
    assert (second.status, second.steps, second.attempts) == ("completed", steps, 2)
    assert (second.throughput.processed_steps, second.repeated) == (steps, None)
    saved = torch.load(Path(result.checkpoint.path, "state.pt"))
    assert saved["optimizer"]["state"][0]["step"] == steps
    assert Path("ray_results/gpt/greentrain-runs/gpt-1/report.html").exists()
