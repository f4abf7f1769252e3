import copy
import gc
import inspect
import io
import sys
from queue import Empty
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from greentrain.control.verdict import Verdict
from greentrain.training.agreement.verdicts import (
    LATE_VERDICT_SECONDS,
    NEEDED_VERDICT_SECONDS,
    Follower,
)
from greentrain.training.gpu.deferred import Deferred, DeviceSum
from greentrain.training.precision import PrecisionSwitch


class Probe(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, features, scale=1.0):
        hidden = self.layer(features)
        self.computed_in = hidden.dtype
        return {"out": hidden * scale}


@pytest.fixture
def switch():
    switch = PrecisionSwitch()
    switch.begin(("fp32", "bf16"), simulated=False)
    return switch


def test_a_switch_changes_the_compute_type_and_nothing_else(switch):
    model, features = Probe(), torch.randn(2, 4)
    before = model(features)["out"]
    switch.wrap(model)
    assert torch.equal(model(features)["out"], before)
    assert list(inspect.signature(model.forward).parameters) == ["features", "scale"]

    switch.switch("bf16", switch.offer()[0])
    out = model(features)["out"]
    out.sum().backward()
    assert model.computed_in == torch.bfloat16
    assert out.dtype == model.layer.weight.grad.dtype == torch.float32

    switch.switch(None, switch.offer()[0])
    assert torch.equal(model(features)["out"], before) and switch.current == "fp32"


def test_a_copy_of_a_wrapped_model_uses_its_own_weights(switch):
    model = Probe()
    switch.wrap(model)
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)

    for twin in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
        for parameter in twin.parameters():
            torch.nn.init.zeros_(parameter)
        assert not twin(torch.ones(1, 4))["out"].any()


def test_a_forward_that_cannot_take_bf16_falls_back(switch):
    class Experts(Probe):
        def forward(self, features):
            out = torch.zeros_like(features)
            out[features[:, 0] > 0] = self.layer(features[features[:, 0] > 0])
            return out

    model, features = Experts(), torch.ones(2, 4)
    expected = model(features)
    switch.wrap(model)
    switch.switch("bf16", switch.offer()[0])

    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(2, 5))
    assert not switch.has_failed
    assert torch.equal(model(features), expected) and switch.has_failed
    assert "dtypes match" in switch.offer()[1]["bf16"]


def test_a_data_parallel_replica_runs_its_own_forward(switch):
    model = Probe()
    switch.wrap(model)

    replica = model._replicate_for_data_parallel()

    assert replica.forward.__self__ is replica
    assert "DataParallel" in switch.offer()[1]["bf16"]


def test_unsafe_set_ups_are_refused_with_a_reason(switch):
    assert "monitor.wrap" in switch.offer()[1]["bf16"]
    model = Probe()
    switch.wrap(model)
    with torch.autocast("cpu"):
        model(torch.ones(1, 4))
    assert switch.offer() == (("fp32",), {"bf16": "the model already runs under autocast"})
    del model
    gc.collect()
    model = Probe().bfloat16()
    switch.wrap(model)
    assert "not fp32" in switch.offer()[1]["bf16"]
    switch.begin(("fp32", "bf16"), simulated=False, replicas=2)
    assert "exchange activations" in switch.offer()[1]["bf16"]
    switch.begin(("fp32", "tf32"), simulated=False)
    assert "NVIDIA" in switch.offer()[1]["tf32"]


def test_a_users_own_step_comes_last_and_is_dropped_if_it_fails(switch):
    model, calls = Probe(), []
    switch.wrap(model)
    switch.add("fp8", lambda: calls.append("on"), lambda: calls.append("off"))
    offered = switch.offer()[0]
    assert offered == ("fp32", "bf16", "fp8")
    switch.switch("fp8", offered)
    switch.switch("bf16", offered)
    assert calls == ["on", "off"]

    switch.add("fp8", lambda: 1 / 0, print)
    with pytest.raises(ZeroDivisionError):
        switch.switch("fp8", offered)
    assert (switch.current, switch.offer()[0]) == ("bf16", ("fp32", "bf16"))


@pytest.mark.parametrize(
    ("hip", "gpu", "is_fit"),
    [
        (None, {"name": "NVIDIA A100", "major": 8, "minor": 0}, False),
        (None, {"name": "NVIDIA L40S", "major": 8, "minor": 9}, True),
        (None, {"name": "NVIDIA B200", "major": 10, "minor": 0}, True),
        ("6.4", {"name": "AMD MI250X", "major": 9, "minor": 0, "gcnArchName": "gfx90a"}, False),
        ("6.4", {"name": "AMD MI300X", "gcnArchName": "gfx942:sramecc+:xnack-"}, True),
    ],
)
def test_fp8_names_the_gpu_that_lacks_it_or_else_the_missing_package(monkeypatch, hip, gpu, is_fit):
    switch = PrecisionSwitch()
    switch.begin(("bf16", "fp8"), simulated=False)
    monkeypatch.setitem(sys.modules, "torchao", None)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**gpu))

    expected = "pip install torchao" if is_fit else f"the {gpu['name']} has no FP8 units"
    assert expected in switch.fp8_refusal(started=False)
    assert switch.offer()[0] == ("bf16",)


def test_ranks_that_must_switch_together_wait_for_a_late_verdict():
    for in_lockstep, patience in ((False, LATE_VERDICT_SECONDS), (True, NEEDED_VERDICT_SECONDS)):
        arrivals = mock.Mock(get=mock.Mock(return_value=Verdict(1, 4, 8, precision="fp8")))
        follower = Follower(Verdict(0, 0, 4), arrivals, lambda step, gives_up: None)
        follower.advance(4, in_lockstep)
        arrivals.get.assert_called_once_with(timeout=patience)


def test_a_silent_store_holds_up_such_ranks_only_once():
    arrivals = mock.Mock(get=mock.Mock(side_effect=Empty))
    follower = Follower(Verdict(0, 0, 4), arrivals, lambda step, gives_up: None)
    for step in (4, 5):
        follower.advance(step, in_lockstep=True)
    assert [call.kwargs["timeout"] for call in arrivals.get.mock_calls] == [
        NEEDED_VERDICT_SECONDS,
        0,
    ]


def test_counts_on_a_device_are_each_handed_over_once():
    counts, parts = DeviceSum(torch.tensor(1)), []
    for count in (2, 4, 8):
        parts.append(counts.take_arrived())
        counts.add(torch.tensor(count))
    assert [*parts, counts.take_all(), counts.take_all()] == [0, 1, 2, 12, 0]


def test_a_loss_may_be_a_number_or_any_tensor():
    values = (1.5, torch.tensor(1.5, requires_grad=True), torch.tensor([1.0, 2.0]).bfloat16())
    assert [Deferred(value).result() for value in values] == [1.5] * 3
