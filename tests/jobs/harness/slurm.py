"""A real Slurm with one node, in a network namespace of its own."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.tools import need_program, need_root, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextmanager
def one_node_slurm(folder):
    """Yields a function that runs one of Slurm's commands and returns what it printed."""
    need_root()
    ip, namespace = need_program("ip"), f"gt{os.getpid()}slurm"
    inside = [ip, "netns", "exec", namespace]
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    configuration, key = folder / "slurm.conf", folder / "munge.key"
    configuration.write_text(
        CONFIGURATION.format(host=socket.gethostname().split(".")[0], folder=folder)
    )
    # Nothing here uses cgroups, but slurmd would fail while looking for them.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    slurm_env = {"SLURM_CONF": str(configuration)}

    def slurm(program, *arguments, env=os.environ):
        command = [*inside, need_program(program), *arguments]
        return subprocess.run(
            command, env={**env, **slurm_env}, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    with ExitStack() as cleanup:

        def serve(program, *arguments):
            log = cleanup.enter_context((folder / f"{program}.log").open("w"))
            command = [*inside, need_program(program), *arguments]
            daemon = subprocess.Popen(
                command, env={**os.environ, **slurm_env}, stdout=log, stderr=log
            )
            cleanup.callback(daemon.wait)
            cleanup.callback(daemon.terminate)

        subprocess.run([ip, "netns", "add", namespace], check=True)
        cleanup.callback(subprocess.run, [ip, "netns", "delete", namespace])
        subprocess.run([ip, "-n", namespace, "link", "set", "lo", "up"], check=True)
        # Slurm only resolves addresses of a family that the host has outside 127.0.0.1.
        subprocess.run(
            [ip, "-n", namespace, "addr", "add", "192.0.2.1/32", "dev", "lo"], check=True
        )
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munge")
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        wait_until(lambda: slurm("sinfo", "-ho%T").strip() == "idle", "the node")
        cleanup.callback(slurm, "scancel", "--me")
        yield slurm
