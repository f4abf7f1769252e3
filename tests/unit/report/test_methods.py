"""The paragraph for a paper is short, and true without the rest of the report."""

import pytest
from msgspec.structs import replace

from greentrain.report.build import load_run
from greentrain.report.coverage import Coverage
from greentrain.report.render.formats import render
from greentrain.report.text.methods import methods_paragraph
from tests.unit.report.ledgers import START, write_attempt, write_full_run


def test_the_paragraph_of_an_ordinary_run(tmp_path):
    write_attempt(tmp_path, host_covers="node", pue=1.2, budget="1 kWh")
    assert methods_paragraph(load_run(tmp_path)) == (
        "We trained for 3,600 steps (3.6 million tokens) in 1 h 0 min (2 GPU-hours), using "
        "2 x NVIDIA H100 80GB HBM3 on 1 node. We recorded energy with greentrain 0.1.0: GPU energy "
        "was measured with energy counters (NVML), and the energy of the rest of each node was "
        "estimated. The run used 1 kWh, or 1.2 kWh with data-centre overhead (PUE 1.2). We "
        "estimate location-based operational emissions of 120 g CO2e, at a grid intensity of "
        "100 g CO2e/kWh."
    )


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ({"method": "simulated"}, "GPU energy was simulated, not measured"),
        ({"method": "estimated"}, "GPU energy was estimated"),
        ({}, "host energy (CPU only)"),
        ({"gpu_watts": (), "host_covers": "node"}, ": each node's energy was estimated"),
        ({}, "used 1 kWh, not counting data-centre overhead"),
        ({"status": None}, "had not finished"),
        ({"gpu_watts": (400, None)}, "leave out 1 GPU that could not be read"),
        ({"nodes": ("a", "b"), "ends_early": {"b": 1800}}, "25% of the energy, were filled"),
    ],
)
def test_it_says_what_was_not_measured(tmp_path, shape, text):
    assert text in methods_paragraph(load_run(write_attempt(tmp_path, **shape)))


def test_it_gives_no_tokens_if_some_ranks_counted_none(tmp_path):
    part = Coverage(ranks=2, monitored_ranks=1, covered_ranks=2, gpus=2, nodes=1, wrapper=False)
    run = replace(load_run(write_attempt(tmp_path)), coverage=part)
    assert methods_paragraph(run).startswith("We trained for 3,600 steps in 1 h 0 min")


def test_it_names_the_source_of_the_intensity_in_a_sentence_of_its_own(tmp_path):
    run = load_run(write_attempt(tmp_path), region="FR")
    assert "g CO2e/kWh. The intensity is from Ember" in methods_paragraph(run)


def test_it_says_if_a_gpu_went_unread_in_an_earlier_attempt(tmp_path):
    write_attempt(tmp_path, gpu_watts=(400, None))
    write_attempt(tmp_path, 2, start=START + 4000)
    assert "the totals are too low. Including 1 restart" in methods_paragraph(load_run(tmp_path))


@pytest.mark.parametrize("name", ["html", "markdown", "latex"])
def test_details_are_in_the_report_but_not_in_the_paragraph(tmp_path, name):
    run = load_run(write_full_run(tmp_path))
    for detail in ("Fans, switch chips", "Network switches", "confidence intervals", "per GPU"):
        assert detail in render(run, name) and detail not in methods_paragraph(run)
