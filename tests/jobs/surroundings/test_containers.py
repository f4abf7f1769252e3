"""A container takes the agent with it, so a GPU is changed only if something outside watches."""

import json
from pathlib import Path

import pytest

from greentrain import load_run
from greentrain.hardware.capping.leases import ARRANGED_VARIABLE, Lease, lease_folder
from tests.jobs.harness.jobs import FOREVER, snapshots
from tests.tools import need_root, wait_until

CONTAINER = "unshare --pid --fork --mount-proc --kill-child"
TRAINER = '"$PYTHON" -c "$TRAIN"'
WATCHER = '"$PYTHON" -m greentrain restore --watch'
# A root of its own and a runtime's mark, but the host's pids.
HOST_PIDS = """exec unshare --mount bash -ec '
mkdir root; mount -t tmpfs none root
for top in /*/; do mkdir root$top; mount --rbind $top root$top; done
container=podman exec chroot root env -C "$PWD" "$PYTHON" -c "$TRAIN"'"""
CAPS_AT_ONCE = {"power_limit": "400 W", "scope": "gpu", "run_dir": "run"}
FOUND = [350, 350]


@pytest.fixture(autouse=True)
def _namespaces():
    need_root()


def start_watcher(shell):
    watcher = shell(f"exec {WATCHER}")
    watcher.wait_for(lambda: "Watching" in watcher.output, "the watcher")
    return watcher


@pytest.mark.parametrize(
    "script",
    [
        f"{CONTAINER} {TRAINER}",
        f'{CONTAINER} "$PYTHON" -m greentrain run --power-limit 400W -- {TRAINER}',
        f"mkfifo up; {CONTAINER} sh -c '{WATCHER} >up & read line <up; {TRAINER}'",
        HOST_PIDS,
    ],
    ids=["trainer", "greentrain run", "a shell that also runs the watcher", "host's pids"],
)
def test_a_container_that_nothing_outlives_changes_no_gpu(shell, gpus, script):
    job = shell(script, **CAPS_AT_ONCE)

    assert job.result()["gpu_joules"] > 0
    assert gpus.writes == 0
    assert "greentrain restore --watch" in job.output


def test_a_watcher_puts_back_what_a_crash_leaves_and_the_restart_resumes(shell, gpus):
    watcher = start_watcher(shell)
    job = shell(f"{CONTAINER} {TRAINER}", steps=FOREVER, **CAPS_AT_ONCE)
    job.wait_for(lambda: max(gpus.caps()) < 350 and snapshots("run"), "a cap")

    job.crash()

    watcher.wait_for(lambda: watcher.output.count("is back at 350 W") == 2, "the caps")
    assert gpus.caps() == FOUND and snapshots("run")[0].status == "running"
    # The kernel may give it another namespace number, and then only silence shows the end.
    impatient = "import greentrain.training.startup.attempt as r; r._PREVIOUS_JOB_SECONDS = 0.3"
    shell(f"{CONTAINER} {TRAINER}", prelude=impatient, **CAPS_AT_ONCE).result()
    assert load_run("run").attempts == 2
    watcher.process.terminate()
    assert (watcher.process.wait(60), gpus.caps()) == (0, FOUND)


def test_a_watcher_runs_no_command_that_a_lease_names(shell, gpus):
    gpus.set_cap(0, 200)
    lease = Lease.take(gpus.uuids[0], "power_cap", 350, ("touch", "written", "{watts}"))
    lease.note(200)
    lease.abandon()

    start_watcher(shell)

    wait_until(lambda: not list(lease_folder().glob("*.lease")), "the lease to end")
    assert gpus.caps() == FOUND and not Path("written").exists()


def test_the_hosts_word_that_it_restores_is_taken(shell, gpus):
    job = shell(f"{ARRANGED_VARIABLE}=1 {CONTAINER} {TRAINER}", steps=FOREVER, **CAPS_AT_ONCE)
    job.wait_for(lambda: max(gpus.caps()) < 350, "a cap")
    job.crash()

    assert shell('"$PYTHON" -m greentrain restore').process.wait(60) == 0
    assert gpus.caps() == FOUND


def test_doctor_says_what_to_arrange(shell):
    doctor = shell(f'{CONTAINER} "$PYTHON" -m greentrain doctor --json >findings')

    assert doctor.process.wait(60) == 0, doctor.output
    assert "restore --watch" in json.loads(Path("findings").read_text())["control"]
