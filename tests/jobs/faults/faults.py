"""The faults. Each strikes a `Case`, and notes on it what may follow and what must be said."""

import os
import time
from contextlib import contextmanager, suppress
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSEGV, SIGSTOP, SIGTERM, SIGUSR1

from greentrain.core.processes import is_running
from tests.jobs.faults.jobs import JOB_GPUS, OTHER_GPUS, set_marker
from tests.tools import greentrain, wait_until

NVML_READS = ("TotalEnergyConsumption", "PowerUsage", "Temperature", "PowerManagementLimit")
GPU_IS_LOST = 15
HANG_SECONDS = 30
FAULTS = {}


def fault(*, any_moment=False, needs_store=False):
    """One of `any_moment` may also strike while the job starts or ends."""

    def register(strike):
        strike.any_moment, strike.needs_store = any_moment, needs_store
        FAULTS[strike.__name__] = strike
        return strike

    return register


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def pause(case, pids):
    send(pids, SIGSTOP)
    case.paused_seconds = case.random.uniform(0.2, 5 if case.timed else 0.5)
    time.sleep(case.paused_seconds)
    send(pids, SIGCONT)


@contextmanager
def marked(nodes, name):
    for node in nodes:
        (node.folder / name).touch()
    try:
        yield
    finally:
        for node in nodes:
            (node.folder / name).unlink()


@fault(any_moment=True)
def signal_rank(case):
    number = case.pick("signal", [SIGTERM, SIGKILL, SIGINT, SIGHUP])
    send([case.job.pids["ranks"][case.rank]], number)
    case.expect_exit(1 if number == SIGINT else -number)


@fault(any_moment=True)
def pause_rank(case):
    pause(case, [case.job.pids["ranks"][case.rank]])


@fault()
def raise_in_training(case):
    (case.job.folder / f"raise-{case.rank}").touch()
    case.expect_exit(1)


@fault(any_moment=True)
def signal_agent(case):
    send(case.job.helpers([case.node]), case.pick("signal", [SIGTERM, SIGINT, SIGHUP, SIGUSR1]))
    case.may_refuse_to_start = True  # Python may not have reached the agent's first line


@fault(any_moment=True)
def kill_agent(case):
    send(case.job.helpers([case.node]), case.pick("signal", [SIGKILL, SIGSEGV]))
    case.may_refuse_to_start = case.delays_verdicts = True
    if case.moment == "training":
        case.await_warning("was restarted")


@fault(any_moment=True)
def pause_agent(case):
    pause(case, case.job.helpers([case.node]))
    case.delays_verdicts = True


@fault()
def freeze_agent(case):
    """SIGSTOP, and no SIGCONT."""
    send(case.job.helpers([case.node]), SIGSTOP)
    case.delays_verdicts = case.loses_readings = True
    case.train_on()


@fault(any_moment=True)
def signal_job(case):
    """As a scheduler cancels one."""
    job, number = case.job, case.pick("signal", [SIGTERM, SIGHUP])
    send(job.helpers(job.nodes) + job.pids["ranks"], number)
    case.expect_exit(-number, -SIGTERM, 1)


@fault(any_moment=True)
def suspend_job(case):
    job = case.job
    pids = (*job.pids["ranks"], job.pids["store"], *job.helpers(job.nodes))
    pause(case, [pid for pid in pids if pid])


@fault(any_moment=True)
def kill_everything(case):
    """On one node or on all. The next run or `greentrain restore` must put the caps back."""
    job = case.job
    nodes = job.nodes if case.pick("nodes", ["one", "all"]) == "all" else [case.node]
    send(job.rank_pids(nodes), SIGSTOP)
    while agents := job.helpers(nodes):
        send(agents, SIGKILL)
        wait_until(lambda pids=agents: not any(map(is_running, pids)), "the agents to die")
    send(job.rank_pids(nodes), SIGKILL)
    case.expect_exit(-SIGKILL, -SIGTERM, 1)
    job.wait()
    if case.pick("then", ["restore", "run"]) == "run":
        case.start_another(nodes)
        return
    for node in nodes:
        result = greentrain("restore", env=node.env)
        assert result.returncode == 0, result.stderr


@fault()
def lose_gpu(case):
    gpu = case.pick("gpu", JOB_GPUS)
    for call in NVML_READS:
        case.node.gpus.inject(f"nvmlDeviceGet{call}", "fail", gpu=gpu, code=GPU_IS_LOST)
    case.loses_readings = True
    case.await_warning("gives no readings")
    case.node.gpus.heal()


@fault()
def reset_counter(case):
    case.node.gpus.reset_counter(case.pick("gpu", JOB_GPUS))


@fault()
def return_nonsense(case):
    call, mode = case.pick("call", NVML_READS[:3]), case.pick("mode", ["ones", "zeros"])
    case.node.gpus.inject(f"nvmlDeviceGet{call}", mode)


@fault()
def hang_driver(case):
    """On one node. When timed, it hangs for 30 s, which outlasts the run."""
    reads = [f"Get{call}" for call in NVML_READS]
    calls = {"counter": reads[:1], "caps": ["SetPowerManagementLimit"]}
    calls["all"] = reads + calls["caps"]
    hung, began = case.pick("calls", list(calls)), time.monotonic()
    for call in calls[hung]:
        case.node.gpus.inject(f"nvmlDevice{call}", "hang")
    case.loses_readings = hung == "all"
    case.await_warning("gives no readings") if hung == "all" else case.train_on()
    time.sleep(max(0.0, began + HANG_SECONDS * case.timed - time.monotonic()))
    case.node.gpus.heal()


@fault()
def fill_disk(case):
    ledger, aside, full = case.ledger(), case.folder / "aside", case.folder / "full"
    os.link(ledger, aside)
    full.symlink_to("/dev/full")
    full.replace(ledger)
    case.await_warning("No space left")
    aside.replace(ledger)
    case.disk_worked = case.job.is_training


@fault()
def protect_disk(case):
    case.ledger()
    with marked(case.job.nodes, "disk-read-only"):
        case.await_warning("Read-only file system")
    case.disk_worked = case.job.is_training


@fault()
def stall_disk(case):
    """Under one node, or under all. When timed, it may outlast the run."""
    case.ledger()
    nodes = case.job.nodes if case.pick("nodes", ["one", "all"]) == "all" else [case.node]
    with marked(nodes, "disk-stalled"):
        case.job.wait_for((case.node.folder / "disk-waited-for").exists, "a stalled write")
        case.train_on()
        if case.timed and case.pick("until", ["soon", "the end"]) == "the end":
            case.job.wait()
    case.disk_worked = case.job.is_training


@fault()
def tear_ledger(case):
    """Half a line, as a crash or a full disk leaves it."""
    with case.ledger().open("ab") as file:
        file.write(
            b'{"type":"reading","time":1798208324.5,"joules":[1'[: case.random.randint(1, 48)]
        )
    case.must_say = "damaged"


@fault()
def damage_ledger(case):
    ledger = case.ledger()
    with ledger.open("r+b") as file:
        file.seek(case.random.randrange(ledger.stat().st_size - 2))
        file.write(b"\xff" + case.random.randbytes(case.random.randint(1, 300)))
    case.must_say = "damaged"


@fault()
def step_clock(case):
    set_marker(case.node.folder / "clock-step", case.pick("seconds", [-86400, -5, 5, 3600]))


@fault(needs_store=True)
def lose_store(case):
    send([case.job.pids["store"]], SIGKILL)
    case.await_warning("Lost torch's store")


@fault(needs_store=True)
def stall_store(case):
    case.delays_verdicts = True
    if case.pick("until", ["soon", "the end"]) == "soon":
        pause(case, [case.job.pids["store"]])
    else:
        send([case.job.pids["store"]], SIGSTOP)


@fault()
def share_node(case):
    """A second job, on the node's other GPU."""
    case.start_another([case.node], OTHER_GPUS)


@fault()
def share_gpus(case):
    """A second job, on the same GPUs."""
    case.start_another([case.node])
