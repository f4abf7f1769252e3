from pathlib import Path

import pytest
from click.testing import CliRunner
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from pytest import approx

from greentrain import load_run
from greentrain.cli.main import main
from tests.jobs.exporters import servers
from tests.jobs.exporters.boards import View
from tests.jobs.exporters.cluster import allowance
from tests.unit.report.ledgers import KWH, START, write_attempt, write_full_run

ODD_TEXT = 'n "1" \\ é'


def export(*arguments):
    return CliRunner().invoke(main, ["export", "openmetrics", *map(str, arguments)])


def exported(*arguments):
    result = export(*arguments, "-o", "history.om")
    assert result.exit_code == 0, result.output
    text = Path("history.om").read_text(encoding="utf-8")
    assert list(text_string_to_metric_families(text))  # this parser is strict about order
    return text, result.output


def test_a_back_filled_run_looks_alive_while_it_ran_and_ends_at_its_report(tmp_path, enter):
    run_dir = write_full_run(tmp_path / "run", name=ODD_TEXT, text=ODD_TEXT)
    text, advice = exported(run_dir, run_dir)
    assert "of 1 run" in advice and "retention" in advice
    server = enter(servers.back_filled(tmp_path / "prometheus", text))

    during = View(server, START, START + 2430, "abc123", ODD_TEXT)
    run = during.read("run")
    assert run["Status"] == {"running": 1}
    assert run["Power against cap"] == approx({"GPUs": 1600, "Cap": 2800, "GPUs and hosts": 2000})
    assert run["Steps"] == {"Done": 2400, "Planned": 7200}
    assert run["Grid intensity"] == approx({"Intensity": 100})
    assert run["Actions taken"]["precision", "Last at step"] == 1800
    assert during.read("gpus")["Power of each GPU"] == {"GPU 0": 400, "GPU 1": 400, "Cap": 700}

    after = View(server, START, START + 7210, "abc123")
    assert after.read("run")["Status"] == {"completed": 1}
    assert after.read("run")["Power against cap"] == {}
    fleet = after.read("fleet")
    assert fleet["Energy by project"] == approx({ODD_TEXT: 4800})
    assert fleet["Carbon by project"] == approx({ODD_TEXT: 0.96})


def test_a_back_filled_run_brings_its_allowance(tmp_path):
    state = allowance(START + 600, 0.25)
    text, _ = exported(write_attempt(tmp_path / "run", seconds=600, job={"allowance": state}))
    terms = 'allowance="/lab/llm",month="2026-09",dimension="joules",budget="100 kWh"'
    assert f'allowance_used_ratio{{run_id="abc123",{terms}}} 0.25 {START + 600:.3f}' in text


def test_a_killed_attempt_and_a_lost_file_still_end_at_the_report(tmp_path, enter):
    run_dir = write_attempt(tmp_path / "run", nodes=("n0", "n1"), seconds=1500, status=None)
    write_attempt(run_dir, 2, start=START + 4000, nodes=("n1", "n2"), seconds=1800, first_step=1500)
    (run_dir / "attempt-0002/n2.jsonl").unlink()
    server = enter(servers.back_filled(tmp_path / "prometheus", exported(run_dir)[0]))
    end = START + 5800
    assert load_run(run_dir).energy.it_joules == approx(6600 / 3600 * KWH)
    assert server.value("greentrain_run_it_energy_joules_total", end) == approx(6600 / 3600 * KWH)
    assert server.value('greentrain_node_gpu_energy_joules_total{node="n1"}', end) == 800 * 3300
    between = View(server, START, START + 1560, "abc123").read("run")
    assert (between["Status"], between["Power against cap"]) == ({"interrupted": 1}, {})


def test_a_long_run_has_no_gaps_and_can_leave_out_its_nodes(tmp_path):
    text, _ = exported(write_attempt(tmp_path / "run", seconds=36_000), "--metrics-detail", "run")
    assert "node=" not in text
    beats = [line for line in text.splitlines() if line.startswith("greentrain_run_updated")]
    assert len(beats) == 600


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["nowhere"], "not a folder"), (["run", "-o", "run/no/file"], "cannot write")],
)
def test_bad_input_is_one_message(tmp_path, arguments, words):
    write_attempt(tmp_path / "run", seconds=600)
    result = export(*arguments)
    assert result.exit_code == 2 and words in result.output
