"""Nothing in a job's surroundings costs it its training or its budget.

Oddities that do not get in each other's way share a case, since each case starts real processes.
"""

import re
import shutil
from pathlib import Path

import pytest

from greentrain import Monitor, SettingError, load_run
from tests.jobs.harness.jobs import FOREVER, steady_joules, torchrun, wait_for_agents
from tests.tools import ROOT, need_root, wait_until

TRAINER = '"$PYTHON" -c "$TRAIN"'
FULL = "mkdir -p full; mount -t tmpfs -o size=4k none full; head -c 4096 /dev/zero >full/file"
NOT_UTF_8 = "caf\udce9"
KUBERNETES = {
    "GREENTRAIN_PORT": "tcp://10.0.0.1:80",
    "GREENTRAIN_SERVICE_HOST": "10.0.0.1",
    "GREENTRAIN_PROMETHEUS_PORT": "tcp://10.0.0.2:9090",
    "GREENTRAIN_PROMETHEUS_PORT_9090_TCP_ADDR": "10.0.0.2",
    "GREENTRAIN_PROMETHEUS_SERVICE_PORT_HTTP": "9090",
}
CASES = {
    "closed streams, many files, SIGCHLD ignored, a noisy library": (
        "ulimit -n 2048; train <&- >&- 2>&-",
        "import signal, greentrain.training.monitor as m\n"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]\n"
        "os.closerange(0, 3)\n"
        "step = m.Monitor.step\n"
        "m.Monitor.step = lambda self: [os.write(1, b'x\\n'), os.write(2, b'x\\n'), step(self)]",
    ),
    "Python's variables, the C locale, a sitecustomize with torch": (
        "mkdir é; cd é; echo 'print(1); import torch' >sitecustomize.py\n"
        "echo \"import sys; assert 'greentrain-agent' not in sys.argv or sys.exit(1)\" >torch.py\n"
        "export PYTHONPATH=$PYTHONPATH:$PWD PYTHONINSPECT=1 PYTHONSTARTUP=/none LD_PRELOAD=/none\n"
        "export PYTHONWARNINGS=error PYTHONWARNDEFAULTENCODING=1 PYTHONUTF8=0 LC_ALL=C\n"
        "train",
        "del sys.modules['torch']",
    ),
    "an embedded, isolated Python, on a thread": (
        "PYTHONHOME=/none train -I -W error",
        f"sys.executable = '/bin/false'; sys.path.insert(0, {str(ROOT)!r})\n"
        "import threading, tests.jobs.surroundings.trainer as t\n"
        "t.train = threading.Thread(target=t.train).start",
    ),
    "a frozen program": ("train", "sys.frozen, sys.executable = True, None"),
}


def in_own_mounts(script):
    need_root()
    return f"exec unshare --mount bash -ec '{script}'"


@pytest.mark.parametrize("case", CASES)
def test_a_budget_is_kept(shell, case):
    script, prelude = CASES[case]

    result = shell(script, prelude=prelude, steps=FOREVER, budget="1200 J", scope="gpu").result()

    report = load_run(result["run_dir"])
    assert result["stopped"] and 0 < result["gpu_joules"] <= 1200
    assert report.status == "budget_exhausted" and steady_joules(report) <= 1200


@pytest.mark.parametrize(
    "setup",
    ["mkdir gone; cd gone; rmdir ../gone", f"{FULL}; cd full"],
    ids=["deleted", "full"],
)
def test_an_unusable_working_folder_sends_the_record_home(shell, tmp_path, setup):
    job = shell(in_own_mounts(f"{setup}; {TRAINER}"), budget="1 kWh")

    run_dir = Path(job.result()["run_dir"])

    assert run_dir.parent == tmp_path / "greentrain-runs" and load_run(run_dir).steps == 20
    assert f"recorded in {run_dir.parent}" in job.output


def test_a_requeue_into_a_full_folder_still_knows_what_was_spent(shell):
    need_root()
    script = (
        "mkdir full; mount -t tmpfs -o size=1m none full; cd full; export SLURM_JOB_ID=7\n"
        f"{TRAINER}; cat /dev/zero >file || true\n"
        f"SLURM_RESTART_COUNT=1 {TRAINER}"
    )

    job = shell(in_own_mounts(script), budget="1 kWh", total_steps=100)

    job.result()
    assert "as attempt 2, having spent" in job.output and "No space left" in job.output


def test_with_no_folder_to_write_to_and_no_proc_the_budget_still_holds(shell, gpus):
    script = (
        "mkdir empty; mount -t tmpfs -o ro none empty; cd empty; export HOME=/none; unset TMPDIR\n"
        "for top in /tmp /var/tmp /dev/shm; do mount --rbind $top $top; done\n"
        'mount --rbind "$OLDPWD" "$OLDPWD"\n'
        "for top in /tmp /var/tmp /dev/shm; do mount -o remount,bind,ro $top; done\n"
        f"mount -t tmpfs none /proc; {TRAINER}"
    )
    job = shell(in_own_mounts(script), steps=FOREVER, budget="300 J", scope="gpu")

    result = job.result()

    assert result["stopped"] and result["gpu_joules"] > 0 and gpus.writes == 0
    assert "Read-only file system" in job.output
    assert re.search(r"host [\d.]+ \w+ estimated", job.output)  # a server's figure needs no /proc


@pytest.mark.parametrize(
    "prelude",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (10, 10))",
        # Root has no limit on processes, so the last of the threads is refused by hand.
        "import threading\n"
        "def start(thread, start=threading.Thread.start):\n"
        "    if thread.name == 'greentrain-link': raise RuntimeError('no more threads')\n"
        "    start(thread)\n"
        "threading.Thread.start = start",
    ],
    ids=["files", "threads"],
)
def test_a_job_at_its_limits_trains_unmeasured(shell, prelude):
    job = shell(prelude=prelude)

    assert job.result()["steps"] == 20
    assert "will not be measured" in job.output


def test_a_zipped_package_has_its_sites_and_its_page(shell):
    shutil.make_archive("zipped", "zip", ROOT, "greentrain")
    prelude = "sys.path.insert(0, 'zipped.zip'); import greentrain; print(greentrain.__file__)"

    job = shell(prelude=prelude, site="frontier", run_dir="run")

    assert job.result()["gpu_joules"] > 0 and "zipped.zip/greentrain" in job.output
    wait_until(Path("run/report.html").exists, "the page")


def test_two_ranks_record_to_a_path_that_is_not_utf_8():
    Path("train.py").write_text(
        "import greentrain\n"
        f"with greentrain.Monitor(run_dir={NOT_UTF_8!r}, budget='1 kWh') as monitor:\n"
        "    monitor.step()\n"
    )

    result = torchrun("train.py", env={"SLURM_SUBMIT_DIR": NOT_UTF_8})

    wait_for_agents(NOT_UTF_8)
    assert result.returncode == 0, result.stderr
    assert (load_run(NOT_UTF_8).status, load_run(NOT_UTF_8).steps) == ("completed", 1)


def test_the_wrapper_passes_on_an_exit_code_though_sigchld_is_ignored(shell):
    job = shell('exec env --ignore-signal=CHLD "$PYTHON" -m greentrain run -- sh -c "exit 3"')

    assert job.process.wait(60) == 3, job.output


def test_empty_variables_and_those_of_kubernetes_pass_in_silence(monkeypatch, caplog):
    empty = dict.fromkeys(("GREENTRAIN_BUDGET", "GREENTRAIN_BUGDET", "GREENTRAIN_CONFIG"), " ")
    for name, value in (KUBERNETES | empty).items():
        monkeypatch.setenv(name, value)

    assert (Monitor().settings.given, caplog.text) == ({}, "")
    monkeypatch.setenv("GREENTRAIN_PROMETHEUS_PORT", "9477")
    with pytest.raises(SettingError, match="Did you mean GREENTRAIN_PROMETHEUS"):
        Monitor()


def test_settings_that_were_meant_for_codecarbon_stop_nothing(caplog):
    config = "[codecarbon]\npue=high\nwue=2\ncountry_iso_code=USA\nregion=us-east-1"
    Path(".codecarbon.config").write_text(config)

    assert Monitor().settings.given == {"wue": "2", "region": "us-east-1, USA"}
    assert "pue in .codecarbon.config" in caplog.text
    Path(".codecarbon.config").write_bytes(b"\0")
    assert Monitor().settings.given == {}
