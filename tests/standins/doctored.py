"""The doctor's check of a loop that never waits, over a stand-in GPU. It prints the result."""

import sys
from types import SimpleNamespace

import msgspec

from greentrain.doctor.harness import Harness
from greentrain.doctor.queue_checks import QueueCheck, captured
from greentrain.settings import Settings
from tests.standins import StandInNode
from tests.standins.cuda import QueuedGpu

DEPTH = 40


def main(hidden):
    node = StandInNode.attach()
    gpu = QueuedGpu(node, 0, DEPTH).install()
    cuda = SimpleNamespace(**vars(sys.modules["torch"].cuda))
    if hidden:  # the monitor sees a queue that is always empty
        QueuedGpu(node, 0, DEPTH).install()
    step = captured(lambda: gpu.launch(0.02, 300.0), cuda)
    check = QueueCheck(Harness(Settings.parse({}), 1.2), cuda, step, 100).run("queue")
    print(msgspec.json.encode(check).decode())


if __name__ == "__main__":
    main(sys.argv[1] == "hidden")
