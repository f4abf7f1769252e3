"""Every check in checks/, against the real framework. One job serves all of a module's checks."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.jobs.integrations import releases
from tests.tools import ROOT, free_port, need_package, need_program, need_root

JOB_SECONDS = 600
PACKAGES = {
    "torch": ["torch", "optuna", "hydra"],
    "lightning": ["lightning", "optuna"],
    "transformers": ["transformers", "accelerate", "optuna"],
    "fp8": ["transformers", "accelerate", "lightning"],
    "trl": ["transformers", "accelerate"],
    "ray": ["torch"],
    "torchtitan": ["tokenizers"],
    "deepspeed": ["deepspeed", "transformers"],
    "megatron": ["megatron"],
    "axonn": ["axonn", "mpi4py", "lightning"],
}
# The checks that depend on the shape of the Trainer's loop run on its oldest releases too.
OF_THE_LOOP = "^solo_.*(without_budget|an_error|anneals_and|its_evaluations)"
# A job's checks, the pattern of their names, and the releases that come first on its path.
JOBS = {name: (name, "", "") for name in PACKAGES} | {
    "fp8": ("fp8", "", "torchao-0.18.0"),
    "trl": ("trl", "", "trl-1.20.0 peft-0.22.0"),
    "ray": ("ray", "", "ray-2.61.0 trl-1.20.0"),
    "torchtitan": ("torchtitan", "", "torchtitan-0.4.0 trl-1.20.0"),
    "transformers-4.57": ("transformers", OF_THE_LOOP, "transformers-4.57.6"),
    "transformers-5.0": ("transformers", OF_THE_LOOP, "transformers-5.0.0"),
}
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ACCELERATE_USE_CPU": "true",
    "DS_ACCELERATOR": "cpu",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Open MPI, which Lightning also starts if mpi4py is installed, stays off the network.
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_plm_rsh_agent": "false",
}


def checks_of(job):
    framework, pattern, _ = JOBS[job]
    files = sorted(Path(__file__).parent.glob(f"checks/**/in_{framework}.py"))
    source = "".join(path.read_text() for path in files)
    names = re.findall(r"^def ((?:solo|pair)_\w+)", source, re.MULTILINE)
    return [name for name in names if re.search(pattern, name)]


def run_job(framework, pattern, release, folder):
    module = f"tests.jobs.integrations.checks.in_{framework}"
    command = [sys.executable, "-m", "tests.jobs.integrations.job", module, str(folder), pattern]
    if framework == "axonn":
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
        command = [need_program("mpirun"), *options, *command]
    if framework == "ray":
        command = [ROOT / "tests/offline", *command]
    own = {"MASTER_PORT": str(free_port()), "GREENTRAIN_LEASE_DIR": str(folder / "leases")}
    paths = [*map(releases.folder_of, release.split()), ROOT]
    paths += [ROOT / "examples/trainers", ROOT / "examples/sweeps"]
    own["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with (folder / "output").open("w") as output:
        job = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | ENVIRONMENT | own,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            job.wait(JOB_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)


@pytest.mark.timeout(JOB_SECONDS + 30)
@pytest.mark.parametrize(
    ("job", "check"), [(name, check) for name in JOBS for check in checks_of(name)]
)
def test_inside(job, check, tmp_path_factory):
    framework, pattern, release = JOBS[job]
    for name in release.split():
        if not releases.is_installed(name):
            need_program(f"{name} (python -m tests.jobs.integrations.releases)")
    if framework == "ray":
        need_root()  # for a network namespace
    for package in PACKAGES[framework]:
        need_package(package)
    folder = tmp_path_factory.getbasetemp() / f"job-{job}"
    if not folder.exists():
        folder.mkdir()
        run_job(framework, pattern, release, folder)
    failures = [path.read_text() for path in folder.glob(f"{check}.[01]")]
    if any(failures):
        pytest.fail("\n".join(failures), pytrace=False)
    if len(failures) != (2 if check.startswith("pair_") else 1):
        output = (folder / "output").read_text(errors="replace")
        pytest.fail(f"the job ended before this check did:\n{output[-4000:]}", pytrace=False)
