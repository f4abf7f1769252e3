"""What all integrations share, without a framework."""

import copy
import pickle
from pkgutil import resolve_name

import pytest
import torch

from greentrain.integrations.batches import sample_count
from greentrain.integrations.hooks import Changes
from greentrain.integrations.monitor import TrainerMonitor
from greentrain.training.flops import model_workload
from tests.jobs.integrations.checks.shared import MEASURE, REFUSE, report_of, tokens
from tests.unit.training.test_flops import language_model


def train(monitor, *batches):
    for batch in batches:
        monitor.add_micro_batch(batch)
    monitor.end_step()


def test_figures_that_the_user_gave_are_not_replaced_by_derived_ones():
    with TrainerMonitor(**MEASURE) as monitor:
        monitor.watch_model(language_model())
        monitor.describe_model(1e9, 123)
        train(monitor, tokens(2))
    throughput = report_of(monitor).throughput
    assert (throughput.flops, throughput.parameters) == (16e9, 123)


def test_rows_of_unequal_length_cost_the_sum_of_their_flops():
    model = language_model()
    with TrainerMonitor(**REFUSE) as monitor:
        monitor.watch_model(model)
        train(monitor, tokens(3, 4), tokens(1, 60))
    short, long = (model_workload(model, length).flops_per_token for length in (4, 60))
    assert report_of(monitor).throughput.flops == pytest.approx(12 * short + 60 * long)


@pytest.mark.parametrize("sensors", [MEASURE["sensors"], "estimate"])
def test_figures_exist_from_the_start_but_none_for_a_gpu_that_is_not_measured(sensors):
    with TrainerMonitor(sensors=sensors, quiet=True) as monitor:
        metrics = monitor.metrics()
    assert 0 < metrics["greentrain/facility_kwh"] <= monitor.metrics()["greentrain/facility_kwh"]
    assert (metrics["greentrain/estimated"], metrics["greentrain/kg_co2e"] > 0) == (1, True)
    assert ("greentrain/gpu_kwh" in metrics) == (sensors != "estimate")


IMAGES, LABELS = torch.zeros(5, 3, 2, 2), torch.zeros(5)


@pytest.mark.parametrize(
    "batch",
    [
        IMAGES,
        (IMAGES, LABELS),
        ([IMAGES, IMAGES], LABELS),  # two views of each
        (list(IMAGES), [{"boxes": torch.zeros(7, 4)}] * 5),
        {"paths": None, "pixel_values": IMAGES},
        {"pixel_values": torch.zeros(99, 4), "input_ids": tokens(5)},  # patches
        {"inputs": {"image": IMAGES}},
        {"prompt": ["why"] * 5},
    ],
)
def test_samples_are_found_in_the_usual_shapes_of_a_batch(batch):
    assert sample_count(batch) == 5


def test_samples_count_once_over_the_parts_of_a_sequence_and_by_the_users_rule():
    with TrainerMonitor(**MEASURE, count_samples=len) as monitor:
        monitor.sequence_parts = 2
        train(monitor, "abc", "de")
        assert pickle.loads(pickle.dumps(monitor)).sample_counter is len
        state = monitor.state_dict()
    assert report_of(monitor).samples == 2.5
    monitor.resume_at(4, state)
    with monitor:
        pass
    assert report_of(monitor).samples == 10


def test_a_resume_stands_at_the_frameworks_step():
    monitor = TrainerMonitor(**MEASURE)
    monitor.resume_at(10, {"steps": 9, "tokens": 900.0})
    assert (monitor.steps, monitor.state_dict()["tokens"]) == (10, 1000)


@pytest.mark.parametrize(("counter", "is_kept"), [(len, True), (lambda batch: 1, False)])
def test_a_running_monitor_pickles_whatever_counts_its_tokens(counter, is_kept):
    with TrainerMonitor(**MEASURE, count_tokens=counter) as monitor:
        assert pickle.loads(pickle.dumps(monitor)).token_counter is (counter if is_kept else None)


@pytest.mark.parametrize(
    "name",
    [
        "training.monitor:_from_given",
        "training.precision:_Autocast",
        "training.precision:_forward",
        "training.precision:_replicate",
        "integrations.monitor:_unstarted",
        "integrations.hooks:_same",
        "integrations.accelerate:_nothing",
    ],
)
def test_what_a_users_pickle_may_name_stays_where_it_is(name):
    assert callable(resolve_name(f"greentrain.{name}"))


class Host:
    def _decorated(self):
        return self

    log = _decorated
    del _decorated


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda host: pickle.loads(pickle.dumps(host))])
def test_a_copy_of_a_hooked_object_has_its_own_plain_method(copied):
    host = Host()
    with Changes() as changes:
        changes.hook(host, "log", lambda inner: "hooked")
        changes.hook(host, "log", lambda inner: f"{inner()} twice")
        twin = copied(host)
        assert (host.log(), twin.log()) == ("hooked twice", twin)
    assert vars(host) == {}
