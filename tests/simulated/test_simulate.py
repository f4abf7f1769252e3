"""`greentrain simulate`, as a user runs it."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from greentrain.cli.main import main
from greentrain.simulation.sweep import read_sweeps
from tests.tools import ROOT, greentrain, need_package

HEADER = "gpu,workload,gpus,power_limit_w,step_seconds,power_w\n"
ROWS = "a,w,4,300,2.0,275\na,w,4,250,2.15,232\na,w,4,200,2.7,190\n"
UNCAPPED_JOULES = 500 * 2.0 * 275 * 4


def simulate(*flags, text=HEADER + ROWS, host=("--host-watts", "0")):
    Path("sweep.csv").write_text(text, encoding="utf-8")
    arguments = ["simulate", "--sweep", "sweep.csv", "--total-steps", "500", *host, *flags]
    return CliRunner().invoke(main, arguments, env={"COLUMNS": "200"}, catch_exceptions=False)


def figures(*flags, **more):
    result = simulate("--json", *flags, **more)
    assert result.exit_code == 0, result.output
    return json.loads(result.output)


def test_with_no_goal_it_gives_the_uncapped_truth():
    result = figures("--noise", "0", "--intensity", "360")
    assert result["steps"] == 500 and result["seconds"] == pytest.approx(1000)
    assert result["joules"] == pytest.approx(UNCAPPED_JOULES)
    assert result["grams"] == pytest.approx(UNCAPPED_JOULES / 1e4)


@pytest.mark.parametrize(("scope", "factor"), [("gpu", 1), ("it", 1.2), ("facility", 1.8)])
def test_scope_host_and_pue(scope, factor):
    result = figures("--noise", "0", "--host-watts", "55 W", "--pue", "1.5", "--scope", scope)
    assert result["joules"] == pytest.approx(factor * UNCAPPED_JOULES)


@pytest.mark.parametrize(
    ("gpu", "flags", "variable", "watts"),
    [
        ("a100", (), None, 1400 / 8),
        ("RTX 4090", (), None, 120),
        ("a100", ("--site", "polaris", "--pue", "1"), None, 400 / 4),
        ("h100", ("--site", "polaris", "--pue", "1"), None, 2100 / 8),
        ("a100", (), "800 W", 800 / 8),
    ],
)
def test_the_host_is_that_of_a_run(monkeypatch, gpu, flags, variable, watts):
    monkeypatch.setenv("GREENTRAIN_HOST_WATTS", variable or "")
    result = figures("--noise", "0", *flags, text=HEADER + ROWS.replace("a,", f"{gpu},"), host=())
    assert result["joules"] == pytest.approx(UNCAPPED_JOULES * (1 + watts / 275))


def test_a_seed_fixes_the_result():
    flags = ("--budget", "290 Wh", "--start", "2027-01-01")
    first = figures(*flags, "--seed", "1")
    assert first == figures(*flags, "--seed", "1")
    assert first["seconds"] != figures(*flags, "--seed", "2")["seconds"]
    assert first["steps"] == 500 and first["joules"] <= 290 * 3600
    assert 1 < first["seconds"] / first["alternatives"]["hindsight"]["seconds"] < 1.02


def test_without_caps_a_budget_is_kept_by_stopping_or_by_precision():
    flags = ("--budget", "200 Wh", "--power-caps", "off")
    assert figures(*flags)["status"] == "budget_exhausted"
    result = figures(*flags, "--precisions", "fp32,bf16", "--speedup", "bf16=2")
    assert (result["status"], result["precision"]) == ("completed", "bf16")
    assert 0.5 < result["joules"] / UNCAPPED_JOULES < 0.53


def test_start_places_the_run_in_a_series():
    rows = [f"2026-03-01T{hour:02}:00Z,{100 * (hour + 1)}" for hour in range(6)]
    Path("grid.csv").write_text("\n".join(["time,gCO2e/kWh", *rows]))
    for flags, intensity in (((), 100), (("--start", "2026-03-01 03:00Z"), 400)):
        result = figures("--intensity", "grid.csv", *flags)
        assert result["grams"] == pytest.approx(result["joules"] / 3.6e6 * intensity)
    assert "outside" in simulate("--intensity", "grid.csv", "--start", "2020-01-01").output


def test_a_file_from_a_spreadsheet_reads_the_same():
    saved = "\ufeffMy sweep\r\n\r\n" + (HEADER.upper() + ROWS).replace(",", ";").replace(".", ",")
    assert figures(text=saved)["joules"] == figures()["joules"]


def test_three_columns_are_enough_and_repeats_are_averaged():
    Path("s.csv").write_text("power_limit_w,step_seconds,power_w\n300,1,200\n300,3,100\n100,4,90\n")
    (sweep,) = read_sweeps(Path("s.csv"))
    assert sweep.gpus == 1 and sweep.at(300) == (300, 2, 150) and sweep.at(200) == (200, 3, 120)


def test_a_workload_is_picked_by_name():
    text = HEADER + ROWS + "a,other,1,300,1.0,100\n"
    assert figures("--workload", "OTHER", "--noise", "0", text=text)["joules"] == pytest.approx(
        50_000
    )
    assert "--workload ('other', 'w')" in simulate(text=text).output


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ((), HEADER, "no rows"),
        ((), "cap,time\n1,2\n", "power_limit_w"),
        ((), HEADER + "a,w,4,300,0,275\n", "line 2: 'step_seconds' is 0"),
        ((), HEADER + "a,w,4,300,1,\n", "line 2: 'power_w' has no value"),
        ((), HEADER + "a,w,1.5,300,1,200\n", "whole number"),
        ((), HEADER + ROWS + "a,w,8,175,3,170\n", "line 5: 'gpus' changes"),
        (("--gpu", "h100"), HEADER + ROWS, "no gpu 'h100'"),
        (("--gpu", "a100"), HEADER + "v100,w,1,9,1,9\na100-pipeline,w,1,9,1,9\n", "a100-pipeline"),
        (("--budget", "5 kW"), HEADER + ROWS, "--budget"),
        (("--total-steps", "1B"), HEADER + ROWS, "at most 5,000,000"),
        (("--host-watts", "-5"), HEADER + ROWS, "--host-watts"),
        (("--speedup", "bf16=2"), HEADER + ROWS, "--precisions"),
        (("--precisions", "bf16,fp8"), HEADER + ROWS.replace("a,", "a100,"), "no FP8 units"),
        (("--start", "soon"), HEADER + ROWS, "--start"),
        (("--deadline", "0s"), HEADER + ROWS, "leaves no time"),
        (("--intensity", "neso"), HEADER + ROWS, "live service"),
        (("--plot", "run.txt"), HEADER + ROWS, ".png"),
        (("--plot", "missing/run.png"), HEADER + ROWS, "no folder"),
    ],
)
def test_bad_input_exits_with_one_message(flags, text, message):
    result = simulate(*flags, text=text)
    assert result.exit_code == 2 and message in result.output


def test_the_summary_and_the_plot_keep_names_as_text():
    need_package("matplotlib")
    text = HEADER + ROWS.replace(",w,", ",[red]$\\x$\x1b[2J,")
    output = simulate("--budget", "200 Wh", "--plot", "run.png", text=text).output
    assert "[red]$\\x$" in output and "\x1b[2J" not in output
    assert "Stopped after" in output and "would do" in output
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_in_the_docs_runs():
    page = (ROOT / "docs/guides/simulating.md").read_text()
    Path("sweep.csv").write_text(page.split("```csv\n")[1].split("```")[0])
    result = greentrain(
        "simulate", "--sweep", "sweep.csv", "--total-steps", 2000, "--budget", "7.5 kWh"
    )
    assert result.returncode == 0 and "All steps done" in result.stdout


FIVE_CAPS = HEADER + "".join(
    f"x,w,4,{cap},{seconds},{watts}\n"
    for cap, seconds, watts in [
        (400, 1, 365),
        (350, 1.0214, 330),
        (300, 1.0857, 288),
        (250, 1.2429, 242),
        (200, 1.6429, 195),
    ]
)


def test_two_budgets_that_pull_opposite_ways_are_both_kept():
    result = figures(
        "--total-steps", "2000", "--budget", "2.6e6 J; 0.59 node-hours", text=FIVE_CAPS
    )

    assert result["steps"] == 2000
    assert result["joules"] <= 2.6e6 and result["seconds"] <= 0.59 * 3600
