"""An agent that is killed during its probe has no successor, so its rank sees to the lease."""

import subprocess
import sys

import psutil

from greentrain.hardware.capping import leases
from tests.jobs.hardware.remote import child_env
from tests.standins import StandInNode
from tests.tools import wait_until

START = "import greentrain; greentrain.Monitor(run_dir='run', budget='1 kWh').start()"


def test_it_leaves_no_lease(tmp_path):
    node = StandInNode(tmp_path, gpus=1)
    node.inject("nvmlDeviceSetPowerManagementLimit", "hang")
    options = {"env": child_env() | node.env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", START], **options) as rank:
        wait_until(node.hanging, "the probe")
        for process in psutil.process_iter(["environ"]):
            state = (process.info["environ"] or {}).get("STANDIN_STATE")
            if state == node.env["STANDIN_STATE"] and process.pid != rank.pid:
                process.kill()  # the agent, which is nobody's child
        assert "its agent ended at the start" in rank.communicate()[1]
    assert (list(leases.lease_folder().glob("*")), node.caps()) == ([], [350])
