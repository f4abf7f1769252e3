"""The stand-in launch queue behaves as CUDA's does."""

import sys
import time

import pytest

from greentrain.training.gpu.devices import devices_in_use
from tests.standins import StandInNode
from tests.standins.cuda import IDLE_WATTS, QueuedGpu


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # so that the fake is taken away again
    monkeypatch.delitem(sys.modules, "torch")
    return StandInNode(tmp_path, gpus=2)


def test_launches_return_until_the_queue_is_full(node):
    gpu = QueuedGpu(node, 1, depth=3)
    for seconds in (0.5, 3600, 3600):
        gpu.launch(seconds, 250.0)
    assert node.true_watts() == [300.0, 250.0]
    gpu.launch(3600, 250.0)
    assert (gpu.finished, gpu.unfinished) == (1, 3)


def test_work_keeps_its_schedule_and_then_the_gpu_idles(node):
    gpu = QueuedGpu(node, [0, 1], depth=100).install()
    cuda = sys.modules["torch"].cuda
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    began = time.monotonic()
    gpu.launch(0.5, 200.0)
    start.record()
    for _ in range(50):
        gpu.launch(lambda: 0.002, 200.0)
    end.record(cuda.current_stream())
    cuda.synchronize()
    assert time.monotonic() - began >= 0.6
    assert start.elapsed_time(end) == pytest.approx(100.0)
    assert node.true_watts() == [IDLE_WATTS] * 2
    assert gpu.blocking_calls == {"synchronize": 1}


def test_events_refuse_what_torchs_do(node):
    gpu = QueuedGpu(node, 1, depth=1).install()
    cuda = sys.modules["torch"].cuda
    assert [device.pci for device in devices_in_use()] == [node.addresses[1]]
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    assert end.query()
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(cuda.Event())
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    start.record()
    gpu.launch(3600, 200.0)
    end.record()
    assert (start.query(), end.query(), cuda.current_stream().query()) == (True, False, False)
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    with gpu.capture(), pytest.raises(RuntimeError, match="capturing"):
        start.query()
