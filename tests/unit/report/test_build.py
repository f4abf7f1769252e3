import json
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx

import greentrain
from benchmarks.published_carbon import RUNS, tonnes
from benchmarks.report_ledgers import Run, write_run
from greentrain.carbon.intensity import Intensity
from greentrain.carbon.places import find_place
from greentrain.control.types import CurvePoint
from greentrain.core.energy import Energy, Meter, Totals, add_meters
from greentrain.ledger import reader
from greentrain.ledger.lines import encode_line
from greentrain.ledger.records import Action, Note, PriceChanged, Workload
from greentrain.report.analysis import attempts, curves
from greentrain.report.build import load_run
from greentrain.report.text.figures import describe_source
from tests.unit.report.ledgers import KWH, START, write_attempt, write_full_run

H100_FLOPS = 989e12


def test_totals_apply_pue_once(tmp_path):
    write_attempt(tmp_path, nodes=("a", "b"), pue=1.5)
    run = greentrain.load_run(str(tmp_path))
    assert (run.status, run.attempts, run.steps, run.tokens) == ("completed", 1, 3600, 7.2e6)
    assert run.duration_seconds == approx(3600)
    assert run.energy.gpu_joules == approx(1.6 * KWH)
    assert run.energy.host_joules == approx(0.4 * KWH)
    assert run.energy.it_joules == approx(2 * KWH)
    assert run.energy.facility_joules == approx(3 * KWH)
    assert run.emissions.operational_grams == approx(300)
    assert (run.energy.gpu_basis, run.energy.it_basis) == ("measured", "measured + estimated")
    assert run.energy.it_range.high == approx((1.6 * 1.05 + 0.4 * 1.5) * KWH)
    assert [device.method for device in run.devices] == ["counter"] * 4
    assert json.loads(json.dumps(run.to_dict(), allow_nan=False)) == run.to_dict()


@given(st.dictionaries(st.integers(1, 3599), st.floats(0, 1000), max_size=8), st.integers(1, 99))
def test_each_interval_has_its_own_intensity(tmp_path_factory, changes, rows):
    steps = [(0, 50.0), *sorted(changes.items())]
    ends = [second for second, _ in steps[1:]] + [3600]
    truth = sum((end - at) * grams / 3600 for (at, grams), end in zip(steps, ends, strict=True))
    run = load_run(write_attempt(tmp_path_factory.mktemp("run"), intensities=steps), rows=rows)
    assert run.emissions.operational_grams == approx(truth)
    assert sum(row.grams for row in run.series) == approx(truth)
    assert sum(row.facility_joules for row in run.series) == approx(KWH)


def test_a_resume_from_an_older_checkpoint_counts_its_repeats(tmp_path):
    write_attempt(tmp_path, status=None, pue=1.0)
    write_attempt(tmp_path, 2, start=START + 9000, first_step=3600, restored_step=3090, pue=2.0)
    run = load_run(tmp_path)
    assert (run.attempts, run.steps, run.tokens) == (2, 6690, 6.69e6)
    assert run.duration_seconds == approx(7200)
    assert run.energy.facility_joules == approx(3 * KWH)
    assert (run.repeated.steps, run.repeated.it_joules) == (510, approx(510e3))
    assert [device.joules for device in run.devices] == [approx(0.8 * KWH)] * 2
    assert [attempt.status for attempt in run.attempt_list] == ["interrupted", "completed"]


def test_a_warning_is_listed_once_and_dated_if_it_has_passed(tmp_path):
    notes = [Note(time=START, key=key, text=key, warning=True) for key in ("old", "still")]
    write_attempt(tmp_path, events=notes)
    write_attempt(tmp_path, 2, events=notes[1:])
    assert load_run(tmp_path).warnings == ["In attempt 1: old", "still"]


def test_a_gpu_is_one_entry_even_if_its_host_is_renamed(tmp_path):
    write_attempt(tmp_path, nodes=("pod-1",))
    write_attempt(tmp_path, 2, start=START + 4000, nodes=("pod-2",), method="integrated")
    devices = load_run(tmp_path).devices
    assert [(item.node, item.method) for item in devices] == [("pod-2", "integrated")] * 2
    assert devices[0].mean_watts == approx(400)


def test_missing_and_silent_nodes_come_from_the_lead(tmp_path):
    nodes, intensities = ("a", "b", "c"), ((0, 100.0), (1800, 300.0))
    write_attempt(tmp_path, nodes=nodes, ends_early={"b": 1800}, intensities=intensities)
    (tmp_path / "attempt-0001" / "c.jsonl").unlink()
    run = load_run(tmp_path)
    assert run.energy.it_joules == approx(3 * KWH)
    assert run.energy.covered_joules == approx(1.5 * KWH)
    assert run.emissions.operational_grams == approx(600)
    assert run.energy.gpu_basis == "measured + estimated"
    assert [node.state for node in run.nodes] == ["recorded", "silent", "missing"]
    assert sum(node.gpu_joules for node in run.nodes) == approx(run.energy.gpu_joules)
    assert run.throughput.tokens_per_second == approx(3000)
    assert run.hardware == "6 x NVIDIA H100 80GB HBM3 on 3 nodes"
    assert "No ledger was found for 1 node (c)." in run.caveats


@pytest.mark.parametrize("skew", [-7200, 3, 7200])
def test_a_wrong_clock_changes_no_total(tmp_path, skew):
    nodes, intensities = ("a", "b"), ((0, 100.0), (1800, 300.0))
    write_attempt(tmp_path / "run", nodes=nodes, intensities=intensities)
    write_attempt(tmp_path / "skewed", nodes=nodes, start=START + skew)
    (tmp_path / "skewed/attempt-0001/b.jsonl").replace(tmp_path / "run/attempt-0001/b.jsonl")
    run = load_run(tmp_path / "run")
    assert (run.node_hours, run.energy.facility_joules) == (approx(2), approx(2 * KWH))
    # A few seconds cannot be told from a late start, and move that much into the dirtier half.
    assert run.emissions.operational_grams == approx(400 + (skew == 3) * 3 / 3600 * 200)


def test_a_newer_header_brings_its_settings_but_not_its_time(tmp_path):
    path = write_attempt(tmp_path, status=None) / "attempt-0001" / "n0.jsonl"
    newer = replace(reader.read_node(path).header, time=START + 60, settings={"budget": "2 kWh"})
    path.write_bytes(path.read_bytes() + encode_line(newer))
    run = load_run(tmp_path)
    assert (run.duration_seconds, run.budgets[0].used_ratio) == (approx(3600), approx(0.5))


def test_without_the_lead_the_place_still_prices_the_run(tmp_path):
    write_attempt(tmp_path, nodes=("a", "b"), intensity="250")
    (tmp_path / "attempt-0001" / "a.jsonl").unlink()
    run = load_run(tmp_path)
    assert run.emissions.operational_grams == approx(250)
    assert any("too low" in text for text in run.caveats)


def test_carried_spending_counts_in_the_totals_and_the_budget(tmp_path):
    carried = Totals.priced(Energy(2 * KWH), 1.0, 100.0)
    run = load_run(write_attempt(tmp_path, carried=carried, budget="2.5 kWh"))
    assert run.energy.it_joules == approx(3 * KWH)
    assert run.carried.it_joules == approx(2 * KWH)
    assert run.verdict.startswith("Budget exceeded: 3 kWh of 2.5 kWh (120%).")
    assert run.series[-1].spent == [approx(3 * KWH)]


@pytest.mark.parametrize(
    ("settings", "spent"),
    [
        ({"budget": "9 kWh", "scope": "gpu"}, 0.8 * KWH),
        ({"budget": "9 kWh", "scope": "it"}, KWH),
        ({"budget": "9 kWh"}, 2 * KWH),
        ({"budget": "1 kg", "scope": "gpu"}, 80),
        ({"budget": "9 GPU-hours"}, 7200),
        ({"budget": "9 node-hours"}, 3600),
        ({"budget": "9 USD", "price": "0.5 USD/kWh"}, 1),
    ],
)
def test_every_kind_of_budget(tmp_path, settings, spent):
    run = load_run(write_attempt(tmp_path, pue=2.0, **settings))
    assert run.budgets[0].spent == approx(spent)
    assert run.verdict.startswith("Budget kept")


def test_a_killed_and_damaged_run_says_so(tmp_path):
    path = (
        write_attempt(tmp_path, status=None, host_covers="node", seconds=660)
        / "attempt-0001"
        / "n0.jsonl"
    )
    path.write_bytes(path.read_bytes()[:-20])
    run = load_run(tmp_path)
    assert (run.status, run.steps, run.energy.it_joules) == ("interrupted", 600, approx(600e3))
    assert "interrupted" in run.caveats[0]
    assert "1 damaged ledger line" in run.caveats[1]


def test_a_ledger_cut_anywhere_still_gives_a_report(tmp_path):
    path = write_attempt(tmp_path, seconds=180, budget="1 kWh") / "attempt-0001" / "n0.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    joules = []
    for end in range(1, len(lines) + 1):
        path.write_bytes(b"".join(lines[:end]))
        joules.append(load_run(tmp_path).energy.it_joules)
    assert list(dict.fromkeys(joules)) == [None, 60e3, 120e3, 180e3]


def test_unmeasured_is_null_and_keeps_no_budget(tmp_path):
    write_attempt(tmp_path, gpu_watts=(None, None), budget="1 kWh", scope="gpu")
    run = load_run(tmp_path)
    assert run.energy.gpu_joules is None
    assert [(item.joules, item.method) for item in run.devices] == [(None, "unmeasured")] * 2
    assert run.verdict.startswith("Budget not checked")


def test_simulated_figures_say_so(tmp_path):
    run = load_run(write_attempt(tmp_path, method="simulated"))
    assert (run.energy.gpu_basis, run.emissions.basis) == ("simulated", "simulated")


def test_figures_that_stand_apart(tmp_path):
    run = load_run(write_full_run(tmp_path))
    assert run.emissions.operational_grams == run.emissions.location_based_grams == approx(960)
    assert run.emissions.market_based_grams == approx(4.8 * 20)
    assert run.emissions.embodied_grams == approx(4 * 164e3 * 2 / (5 * 365.25 * 24))
    assert (run.water.litres, run.cost.amount) == (approx(9.6), approx(1.2))
    assert [phase.it_joules for phase in run.phases] == [approx(3.5 * KWH), approx(0.5 * KWH)]
    assert (run.saving.joules, run.saving.extra_seconds) == (approx(20e6 - 4.8 * KWH), approx(200))
    assert "The intensity was filled in for 25% of the energy: held." in run.caveats


def test_throughput(tmp_path):
    work = load_run(write_full_run(tmp_path)).throughput
    assert (work.tokens_per_second, work.joules_per_token) == (approx(2000), approx(1))
    assert (work.tflops_per_gpu, work.gflops_per_joule) == (approx(150), approx(300))
    assert work.mfu == approx(150e12 / H100_FLOPS)


def test_only_the_odd_gpu_is_an_outlier(tmp_path):
    run = load_run(write_attempt(tmp_path, gpu_watts=(400, 410, 395, 300, 404)))
    assert [item.mean_watts for item in run.outliers] == [approx(300)]


def test_thinning_keeps_the_totals(tmp_path, monkeypatch):
    write_attempt(tmp_path, seconds=36060, status=None, intensities=((0, 1.0), (18030, 3.0)))
    monkeypatch.setattr(attempts, "MAX_READINGS", 1)
    monkeypatch.setattr(attempts, "MIN_READINGS_PER_FILE", 5)
    monkeypatch.setattr(curves, "MAX_SAMPLES", 3)
    run = load_run(tmp_path)
    assert len(run.series) < 20
    assert run.energy.it_joules == approx(36060e3)
    assert run.emissions.grams_per_kwh == approx(2)


@given(st.integers(1, 40), st.integers(1, 60), st.integers(1, 3000))
def test_thinning_keeps_events_order_and_the_end(tmp_path_factory, minutes, most, block_bytes):
    run_dir = write_attempt(tmp_path_factory.mktemp("run"), seconds=60 * minutes, status=None)
    path = run_dir / "attempt-0001" / "n0.jsonl"
    whole = reader.read_node(path)
    with patch.object(reader, "_BLOCK_BYTES", block_bytes):
        thin = reader.read_node(path, most)
    assert (thin.events, thin.readings[-1], thin.damaged_lines) == (whole.events, whole.last, 0)
    assert thin.readings == [reading for reading in whole.readings if reading in thin.readings]
    assert len(whole.readings) == minutes


def test_curves_add_nested_meters_as_the_totals_do():
    meters = [
        Meter("node", "", "node", "", contains=("module", "dram")),
        Meter("module", "", "module", "", contains=("gpu",)),
        Meter("gpu", "", "gpu", ""),
        Meter("dram", "", "memory", ""),
    ]
    joules = [100.0, 70.0, 50.0, 7.0]
    sums = [
        sum(weight * value for weight, value in zip(weights, joules, strict=True))
        for weights in (attempts._weights(meters, True), attempts._weights(meters, False))
    ]
    assert Energy(*sums) == add_meters(meters, joules)


def test_the_totals_still_count_an_attempt_whose_files_are_lost(tmp_path):
    totals = Totals.priced(Energy(2.4 * KWH, 0.6 * KWH), 1.0, 100.0)
    run = load_run(write_attempt(tmp_path, 2, job={"totals": totals}, budget="4 kWh"))
    assert (run.budgets[0].spent, run.energy.it_joules) == (approx(3 * KWH), approx(3 * KWH))
    assert "1 earlier attempt left no ledger" in run.caveats[-1]


@pytest.mark.parametrize(("capped_seconds", "saved"), [(1.1, approx(200e3)), (0.9, None)])
def test_no_saving_is_claimed_from_noisy_steps(tmp_path, capped_seconds, saved):
    curve = (CurvePoint(1.0, None, 1.0, 1100, 10), CurvePoint(0.7, None, capped_seconds, 900, 1000))
    action = Action(time=START, step=10, kind="power_cap", reason="", value=490.0)
    run = load_run(write_attempt(tmp_path, events=[action], snapshot={"curve": curve}))
    assert (run.saving and run.saving.joules) == saved
    assert any("cheapest" in text for text in run.advice) == (saved is not None)
    assert any("too noisy" in text for text in run.caveats) == (saved is None)


def test_pricing_again(tmp_path):
    run_dir = write_attempt(tmp_path / "run", pue=1.5, budget="1.6 kWh", intensity="100")
    grid = tmp_path / "grid.csv"
    grid.write_text("time;g/kWh\n2024-01-01T00:30Z;600,5\n2024-01-01T00:00Z;199,5\n")

    def grams(**settings):
        return load_run(run_dir, **settings).emissions.operational_grams

    assert grams(pue=2) == approx(200)
    assert grams(intensity=grid) == approx(600)
    assert grams(region="Quebec", pue=1) == approx(find_place("Quebec").intensity.grams_per_kwh)
    assert grams(site="frontier") == approx(376 * 1.05)
    assert grams(wue=1) == grams() == approx(150)
    again = load_run(run_dir, pue=2)
    assert again.budgets[0].spent == approx(1.5 * KWH)
    assert "Priced again with another pue" in again.caveats[-1]
    with pytest.raises(greentrain.SettingError, match="Did you mean 'region'"):
        load_run(run_dir, regoin="FR")


def test_the_saving_follows_the_new_prices(tmp_path):
    run_dir = write_full_run(tmp_path)
    before, after = load_run(run_dir).saving, load_run(run_dir, pue=2.4, intensity=50).saving
    assert (after.joules, after.ratio) == (approx(2 * before.joules), approx(before.ratio))
    assert after.grams == approx(after.joules / KWH * 50)


@pytest.mark.parametrize(
    ("settings", "caveat"),
    [
        ({"region": "FR", "intensity_basis": "direct"}, "The source has no direct intensity"),
        ({"region": "FR", "intensity": "de.csv"}, "The intensity is that of DE, but the region"),
        ({"region": "Germany", "intensity": "de.csv"}, "Priced again"),
        ({"region": "US-CA", "intensity_basis": "direct"}, "Priced again"),
    ],
)
def test_an_intensity_that_may_not_be_the_one_meant_is_pointed_out(tmp_path, settings, caveat):
    (tmp_path / "de.csv").write_text("time,zone,g/kWh\n2024-01-01T00:00Z,DE,300\n")
    run_dir = write_attempt(tmp_path / "run", host_covers="node")
    assert load_run(run_dir, **settings).caveats[0].startswith(caveat)


@pytest.mark.parametrize(("seconds", "text"), [(3000, "10 min 0 s past"), (3690, "90 s before")])
def test_the_verdict_judges_a_deadline(tmp_path, seconds, text):
    run = load_run(write_attempt(tmp_path, job={"deadline": START + seconds}))
    assert run.verdict.endswith(f"Completed 3,600 steps, {text} the deadline.")


def test_a_site_is_cited_without_saying_anything_twice(tmp_path):
    (use,) = load_run(write_attempt(tmp_path), site="perlmutter").emissions.sources
    text = describe_source(use)
    assert (text.count("US-CAL-CISO"), text.count("life-cycle"), text.count("average")) == (1, 1, 1)


def test_a_marginal_signal_gives_no_location_based_figure(tmp_path):
    marginal = Intensity(500.0, "WattTime", signal="marginal")
    emissions = load_run(write_attempt(tmp_path, intensities=((0, marginal),))).emissions
    assert (emissions.operational_grams, emissions.location_based_grams) == (approx(500), None)


@pytest.mark.parametrize("run", [run for run in RUNS if not run.note], ids=lambda run: run.model)
def test_published_tonnes_follow_from_published_inputs(run):
    assert tonnes(run) == approx(run.tonnes, rel=0.01)


def test_a_long_run_matches_its_simulated_truth(tmp_path):
    true_grams = write_run(tmp_path, Run(nodes=6, days=0.6, attempts=2), distinct_nodes=6)
    run = load_run(tmp_path)
    assert run.emissions.operational_grams == approx(true_grams, rel=1e-6)
    assert (run.repeated.steps, [item.node for item in run.outliers]) == (3000, ["node0005"])


def test_a_price_recorded_anew_from_the_start_overrules_the_earlier_ones(tmp_path):
    path = write_attempt(tmp_path, price="1 EUR/kWh") / "attempt-0001" / "n0.jsonl"
    prices = ((0, 5.0), (1800, 9.0), (0, 2.0))
    records = (PriceChanged(time=START + at, surcharge_per_joule=x / KWH) for at, x in prices)
    path.write_bytes(path.read_bytes() + b"".join(map(encode_line, records)))
    assert load_run(tmp_path).cost.amount == approx(3)


def test_rows_are_shared_out_by_duration_whichever_attempt_comes_first(tmp_path):
    for number, seconds in enumerate((600, 60, 7200, 60, 2400), start=1):
        write_attempt(tmp_path, number, start=START + 9000 * number, seconds=seconds)
    rows = [row.attempt for row in load_run(tmp_path, rows=17).series]
    assert rows == [1, 2, *[3] * 12, 4, *[5] * 4]


def test_an_impossible_mfu_is_pointed_out(tmp_path):
    run = load_run(write_attempt(tmp_path, host_covers="node", flops_per_token=4e12))
    assert run.throughput.mfu == approx(2000e12 / H100_FLOPS)
    assert run.caveats[0].startswith("An MFU over 100% is impossible")


@pytest.mark.parametrize("first", ["bf16", "original"])
def test_a_precision_of_the_users_is_no_baseline(tmp_path, first):
    curve = (
        CurvePoint(0.8, first, 1.05, 1120, 0),
        CurvePoint(1.0, first, 1.0, 1120, 100),
        CurvePoint(1.0, "fp8", 0.9, 1000, 900),
    )
    action = Action(time=START, step=100, kind="precision", reason="", value="fp8")
    job = {"precision": first, "workload": Workload(3e11)}
    run = load_run(write_attempt(tmp_path, events=[action], snapshot={"curve": curve}, job=job))
    assert [point.precision for point in run.curve] == [first, first, "fp8"]
    assert (run.saving.joules, run.saving.extra_seconds) == (approx(108e3), approx(-90))
    assert any("cheapest in fp8: " in text for text in run.advice)
    assert run.throughput.mfu_precision == "bf16"


def test_a_stored_run_keeps_a_number_that_is_now_refused(tmp_path):
    run = load_run(write_attempt(tmp_path, budget="1.500 kWh; 1.234 EUR", price="1.250 EUR/kWh"))
    assert [use.budget.value for use in run.budgets] == [1.5 * KWH, 1.234]
    assert run.cost.amount == approx(1.25)


def test_a_stored_run_says_what_it_left_out_of_the_node(tmp_path):
    stored = load_run(Path(__file__).parents[2] / "fixtures" / "format-1")
    assert any(text.startswith("Fans, switch chips") for text in stored.caveats)
    assert load_run(write_attempt(tmp_path, host_covers="node")).caveats == []
