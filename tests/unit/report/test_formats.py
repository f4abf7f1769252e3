import csv
import io
import json
import os
import re
from html import unescape

import pytest
import yaml
from click.testing import CliRunner
from markdown_it import MarkdownIt
from pytest import approx

from greentrain.cli.main import main
from greentrain.core.formatting import POWER_UNITS
from greentrain.report.build import load_run
from greentrain.report.render.formats import FORMATS
from greentrain.report.render.html.geometry import Axis
from greentrain.report.render.latex import latex_text
from greentrain.report.text.figures import sections
from tests.unit.report.ledgers import KWH, START, write_attempt, write_full_run

NAMES = [
    '<script>alert(1)</script><img src=x onerror="x">',
    r"\input{secret} 50% $x_1^2$ & #1 ~ [opt]",
    'a: b # c" !!python/object {x: [1]} *ref',
    "=SUM(A1);+cmd|' /C calc'!A0",
    "[red]x[/red] [/nope] `code` **bold** [a](http://b.c) a|b {{ 7*7 }}",
]


def run(*arguments, code=0):
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(main, arguments, env={"COLUMNS": "250"}, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout if code == 0 else result.output


def report(run_dir, name, *more):
    return run("report", run_dir, "--format", name, *more)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def full(tmp_path):
    return write_full_run(tmp_path / "full")


@pytest.mark.parametrize("name", ["table", "html", "markdown", "latex"])
def test_every_format_for_people_has_every_figure(full, name):
    text, built = report(full, name), load_run(full)
    figures = [figure for group in sections(built).values() for figure in group]
    assert len(figures) > 20
    for piece in (piece for item in figures for piece in (item.label, item.value, item.span)):
        assert (latex_text(piece) if name == "latex" else piece) in text
    assert "Budget kept: 4.8 kWh of 5 kWh" in text
    assert all(item.basis for item in figures)


def test_formats_for_machines_agree(full):
    data = json.loads(report(full, "json"))
    assert data == load_run(full).to_dict()
    grams, joules = data["emissions"]["operational_grams"], data["energy"]["facility_joules"]
    series = rows_of(report(full, "csv"))
    assert sum(float(row["operational_grams"]) for row in series) == approx(grams)
    assert sum(float(row["facility_joules"]) for row in series) == approx(joules)
    (row,) = rows_of(report(full, "codecarbon"))
    assert float(row["emissions"]) * 1e3 == approx(grams)
    assert float(row["energy_consumed"]) * KWH == approx(joules)
    assert float(row["gpu_energy"]) + float(row["cpu_energy"]) == approx(joules / KWH)
    assert yaml.safe_load(report(full, "huggingface"))["co2_eq_emissions"]["emissions"] == 960
    assert "| SCI per training run | 989.9 g CO2e |" in report(full, "sci")
    assert "| Energy used for training | 0.004800 MWh" in report(full, "eu")


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_a_name_stays_text(tmp_path, name):
    run_dir = write_full_run(tmp_path / "run", name, name)
    assert json.loads(report(run_dir, "json"))["name"] == name
    assert report(run_dir, "table").count(name) > 5
    assert name in run("compare", run_dir)
    assert name in yaml.safe_load(report(run_dir, "huggingface"))["co2_eq_emissions"]["source"]
    for form in ("markdown", "sci", "eu"):
        page = MarkdownIt().enable("table").render(report(run_dir, form))
        assert name in unescape(page)
        tags = set(re.findall(r"<(\w+)", page))
        assert tags <= {
            "h2",
            "h3",
            "p",
            "strong",
            "ul",
            "li",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
    latex = report(run_dir, "latex")
    bare = re.sub(r"\$[\d.]+\\times10\^\{\d+\}\$|\\[%$#_&{}]", "", latex)
    assert not re.search(r"[%$#_^~]|\\input", bare)
    assert {line.count("&") for line in bare.splitlines()} == {0, 3}
    for text in (report(run_dir, "codecarbon"), run("compare", run_dir, "--format", "csv")):
        for separator in ",;":
            cells = [c for row in csv.reader(io.StringIO(text), delimiter=separator) for c in row]
            assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_latex_spells_out_what_it_has_no_glyph_for():
    assert latex_text("é ₂ 模 ą") == "é 2 {[}U+6A21{]} {[}U+0105{]}"


def test_control_characters_never_reach_a_terminal(tmp_path):
    run_dir = write_full_run(tmp_path / "run", "a\x1b[2Jb", "c\x1b]0;x\x07\nd")
    for name in FORMATS:
        if name != "html":
            assert not re.search("[\x1b\x07]", report(run_dir, name))


@pytest.mark.parametrize(
    "shape",
    [
        {"seconds": 0, "status": None, "budget": "1 kWh"},
        {"seconds": 0, "budget": "1 kWh"},
        {"gpu_watts": ()},
        {"gpu_watts": (None,), "budget": "1 kg", "scope": "gpu"},
        {"intensities": ((0, 0.0),), "budget": "1 kg"},
        {"status": "budget_exhausted", "budget": "0.5 kWh", "total_tokens": 10**9},
    ],
    ids=range(6),
)
def test_every_format_copes_with_an_odd_run(tmp_path, shape):
    run_dir = write_attempt(tmp_path / "run", **shape)
    empty = load_run(run_dir).energy.it_joules is None
    for name in FORMATS:
        code = 2 if empty and name == "huggingface" else 0
        text = run("report", run_dir, "--format", name, code=code)
        assert text and not re.search(r"\b(None|nan|inf)\b", text)
    assert "Total" in run("compare", run_dir)


def test_at_80_columns_each_figure_is_one_line_and_parts_share_a_unit(tmp_path):
    run_dir = write_attempt(tmp_path / "run", gpu_watts=(700, 700), pue=2)
    text = CliRunner().invoke(main, ["report", str(run_dir)], env={"COLUMNS": "80"}).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "Used 3.2 kWh and emitted 320 g CO2e." in lines[3]
    assert "Hosts 0.2 kWh estimated 0.1 to 0.3 kWh" in lines
    assert "Facility 3.2 kWh measured + estimated 2.86 to 3.54 kWh" in lines
    assert max(map(len, text.splitlines())) <= 80


def test_compare_says_what_its_total_rests_on(tmp_path):
    write_attempt(tmp_path / "runs" / "killed", name="killed", status=None)
    (tmp_path / "runs" / "never began" / "attempt-0001").mkdir(parents=True)
    (tmp_path / "theirs.csv").write_text(
        "run_id,duration,emissions,energy_consumed\nr,90,0.1,1\nr,30,0.2,2\n,5,0.1,1\n,9,,\n"
    )
    data = json.loads(run("compare", "runs", "theirs.csv", "--format", "json"))
    assert data["total"]["facility_joules"] == approx(4 * KWH)
    assert data["runs"][-1]["basis"] == "unmeasured"
    assert "Not completed: killed." in data["notes"]
    assert any(note.startswith("2 rows have no run_id") for note in data["notes"])


def test_compare_counts_each_run_once(full, tmp_path):
    (tmp_path / "theirs.csv").write_text(
        "Our runs\n\ntimestamp;project_name;run_id;duration;emissions;energy_consumed\n"
        "2024-05-31T11:09:40;old;r1;60;0,01;0,1\n"
        "2024-05-31T11:10:40;old;r1;120;0,04;0,2\n"
        "2024-05-31T12:00:00;old;;30;;0,5\n"
    )
    run("report", full, "-o", "emissions.csv")
    inputs = ("emissions.csv", full, "theirs.csv", tmp_path)
    data = json.loads(run("compare", *inputs, "--format", "json"))
    assert [item["status"] for item in data["runs"]] == ["completed", "CodeCarbon", "CodeCarbon"]
    assert data["total"]["facility_joules"] == approx(5.5 * KWH)
    assert data["total"]["operational_grams"] == approx(1000)
    assert [item["operational_grams"] for item in data["projects"]] == [approx(960), approx(40)]
    for name in ("table", "markdown", "latex"):
        text = run("compare", *inputs, "--format", name)
        assert "5.5 kWh" in text and "too low" in text
    assert "240 g" in run("compare", full, "--intensity", "50")
    narrow = CliRunner().invoke(main, ["compare", str(full)], env={"COLUMNS": "60"}).stdout
    assert re.search(r"Total .* 4.8 kWh +960 g .*M\+E", narrow) and "Share" not in narrow


def test_a_file_name_that_is_no_text_still_prices_a_run(full, tmp_path):
    grid = tmp_path / os.fsdecode(b"caf\xe9.csv")
    grid.write_text("time,g/kWh\n2024-01-01T00:00Z,50\n")
    for name in ("json", "html"):
        assert "caf?.csv" in report(full, name, "--intensity", grid)


def test_an_axis_has_its_ticks_where_their_values_are():
    axis = Axis.around([1000.4], POWER_UNITS)
    assert (axis.unit, axis.ticks[-1]) == ("kW", (axis.percent(1000.0), "1"))


def test_output_goes_to_a_file_by_its_ending(full, tmp_path):
    run("report", full, "-o", "a.tex")
    run("report", full, "-o", "a.txt")
    assert (tmp_path / "a.tex").read_text().startswith("\\paragraph")
    assert "Budget kept" in (tmp_path / "a.txt").read_text()


def test_bad_input_is_one_message(full, tmp_path):
    write_attempt(tmp_path / "runs" / "a", start=START)
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    for arguments, message in (
        (("report", "nowhere"), "not a folder"),
        (("report", "runs"), "It holds runs"),
        (("report", full, "--region", "Frnace"), "France"),
        (("report", full, "--pue", "0.5"), "not a PUE"),
        (("report", full, "--intensity", "other.csv"), "no row with a time"),
        (("report", full, "-o", "no/folder.html"), "cannot write"),
        (("report", full, "--format", "codecarbon", "-o", "other.csv"), "other columns"),
        (("compare", "nowhere"), "does not exist"),
        (("compare", "other.csv"), "no header row"),
    ):
        assert message in run(*arguments, code=2)


@pytest.mark.parametrize("gpu_watts", [(None,), (400, None)])
@pytest.mark.parametrize("budget", ["5 kWh", "1 kg; 9 GPU-hours"])
def test_no_output_calls_a_budget_kept_without_a_gpus_energy(tmp_path, gpu_watts, budget):
    run_dir = write_attempt(tmp_path / "run", gpu_watts=gpu_watts, budget=budget)
    data = json.loads(report(run_dir, "json"))
    assert [use["kept"] for use in data["budgets"]] == [None, True][: len(data["budgets"])]
    assert data["energy"]["facility_range"] is None
    for name in ("table", "html", "markdown", "latex", "json"):
        assert "Budget not checked: a GPU was not measured" in report(run_dir, name)
    for name in FORMATS:
        text = report(run_dir, name)
        assert "unmeasured" in text and not re.search(
            "Budget kept|used, kept;|What was left of [15]", text
        )
    run("report", run_dir, "-o", "emissions.csv")
    for source in (run_dir, "emissions.csv"):
        assert "The total is too low: a GPU of run" in run("compare", source)


def test_what_needs_no_gpu_meter_is_still_judged(tmp_path):
    def verdict(folder, budget, *later):
        write_attempt(tmp_path / folder, gpu_watts=(None,), budget=budget)
        for attempt in later:
            write_attempt(tmp_path / folder, attempt, start=START + 4000, budget=budget)
        return load_run(tmp_path / folder).verdict.partition(":")[0]

    assert verdict("time", "2 GPU-hours") == "Budget kept"
    assert verdict("host alone", "0.1 kWh") == "Budget exceeded"
    assert verdict("measured later", "5 kWh", 2) == "Budget not checked"
