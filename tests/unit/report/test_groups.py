"""The view of a group's leader: dates, groups, failed and repeated work, and allowances."""

import json
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx

from greentrain.allowance.account import Account
from greentrain.allowance.status import create
from greentrain.allowance.types import Holder, Terms
from greentrain.cli.main import main
from greentrain.core.energy import Energy, Totals, Usage
from greentrain.core.units import DAY, HOUR, parse_amount
from greentrain.ledger import layout
from greentrain.ledger.lineage import write_earlier
from greentrain.ledger.lines import decode_line, encode_line
from greentrain.ledger.records import Action, AllowanceState, BudgetState, Lineage, Spending
from greentrain.report.analysis import attempts, summary
from greentrain.report.build import load_ended_run, load_run
from greentrain.report.compare import reading
from greentrain.report.compare.period import Period
from greentrain.report.compare.runs import compare_runs
from tests.unit.report.ledgers import KWH, START, write_attempt
from tests.unit.report.test_compare import compare
from tests.unit.report.test_formats import rows_of, run
from tests.unit.report.test_loss import losses


def write_run(name, hour=0.0, attempt=1, **fields):
    """An hour at 1 kW, on GPUs of its own."""
    fields = {"first_gpu": 2 * ord(name[0]), "host_share": 0.0} | fields
    start = START + hour * HOUR
    return write_attempt(Path("runs", name), attempt, name=name, run_id=name, start=start, **fields)


def write_lab():
    """Six kWh: a and b completed, c failed, d repeated a quarter of an hour, e was stopped."""
    write_run("a", user="ana", project="p", tags={"lr": "0.1", "base": ""}, events=losses(3600))
    better = losses(3600, lambda step: 4 - step / 1000, start=START + DAY)
    write_run("b", 24, user="ana", project="p", account="m42", tags={"lr": "0.2"}, events=better)
    write_run("c", 25, user="ben", project="p", tags={"lr": "0.2"}, status=None)
    write_run("d", 47.5, user="ben", status="interrupted")
    write_run("d", 50, 2, user="ben", first_step=3600, restored_step=2700)
    stop = Action(time=START + 73 * HOUR, step=3600, kind="stop", reason="ana asked for it")
    write_run("e", 72, status="interrupted", events=[stop], job={"stop": "request"})


def write_allowance(folder, budget, spent_by_day, run_dirs=(), per_month=False):
    """`spent_by_day` has the kWh of each day up to yesterday."""
    create(folder, Terms(budget=tuple(map(parse_amount, budget.split(";"))), per_month=per_month))
    names = [*(str(path.absolute()) for path in run_dirs), *[""] * len(spent_by_day)]
    for day, kwh in enumerate(spent_by_day):
        when = time.time() - (len(spent_by_day) - day) * DAY
        holder = Holder(id=f"h{day}", run_id=f"r{day}", name="r", user="ana", run_dir=names[day])
        Account(folder, holder, lambda: when).close(Usage(kwh * KWH, kwh * 100), "completed")  # noqa: B023
    return folder


def drawing_on(folder, budget="20 kWh"):
    budgets = (BudgetState(parse_amount(budget), 5 * KWH),)
    return AllowanceState(folder=str(folder.absolute()), time=START, budgets=budgets)


def kwh_by_name(lines):
    return {line["name"]: approx(line["facility_joules"] / KWH) for line in lines}


@pytest.mark.parametrize(
    ("by", "kwh"),
    [
        ("user", {"ben": 3, "ana": 2, "No user": 1}),
        ("project", {"p": 3, "No project": 3}),
        ("account", {"No account": 5, "m42": 1}),
        ("tag:lr", {"No lr": 3, "0.2": 2, "0.1": 1}),
        ("tag:base", {"No base": 5, "base": 1}),
    ],
)
def test_groups_add_up_to_the_total_in_every_format(by, kwh):
    write_lab()
    data = compare("runs", "--by", by)
    assert kwh_by_name(data["groups"]) == kwh and data["by"] == by
    rows = rows_of(run("compare", "runs", "--by", by, "--format", "csv"))
    assert [row["name"] for row in rows] == list(kwh)
    for name in ("table", "markdown", "latex", "html"):
        text = run("compare", "runs", "--by", by, "--format", name)
        assert all(group in text for group in kwh)


def test_tags_and_best_losses_are_shown_on_a_narrow_terminal():
    write_lab()
    groups = compare("runs", "--by", "user")["groups"]
    assert [group["best_loss"] for group in groups] == [None, approx(0.4, abs=0.1), None]
    text = CliRunner().invoke(main, ["compare", "runs"], env={"COLUMNS": "80"}).stdout
    assert "lr=0.1, base" in text and "Best loss" in text
    assert max(map(len, text.splitlines())) <= 80
    assert "Did you mean 'base'?" in run("compare", "runs", "--by", "tag:bass")


def test_failed_and_repeated_work_have_no_joule_in_common():
    write_lab()
    write_run("f", 80, status="interrupted")
    write_run("f", 82, 2, first_step=3600, restored_step=1800, status=None)

    data = compare("runs")

    kwh = {name: joules / KWH for name, joules in data["spending"]["joules"].items()}
    assert kwh == approx({"completed": 3.75, "stopped": 1, "repeated": 0.25, "failed": 3})
    assert sum(own[-1] for own in data["spending"]["joules_by_then"].values()) == approx(8 * KWH)
    assert "38% went to runs that failed and 3.1% to repeated work" in data["paragraph"]


@pytest.mark.parametrize("known", [0.75, 1.0])  # from the checkpoint alone, or from a's ledger
def test_a_crashed_run_that_another_went_on_from_lost_only_its_end(known):
    write_run("a", status=None)
    figures = (known * x for x in (KWH, 80, 100, 100, 3600, 3600, 7200))
    saved = Totals(Energy(0.8 * known * KWH, 0.2 * known * KWH), *figures)
    write_run("b", 2, restored_step=2700, carried=saved)
    steps = dict.fromkeys(("steps", "done_steps"), int(known * 3600))
    earlier = Spending(id="a.1", run_id="a", totals=saved, start=START, **steps)
    write_earlier(Path("runs/b"), 1, Lineage(time=START, attempts=(earlier,)))

    joules = compare("runs")["spending"]["joules"]

    assert joules == approx({"completed": KWH, "stopped": 0.75 * KWH, "repeated": 0.25 * KWH})


@pytest.mark.parametrize("by", ["user", "account"])
def test_each_attempt_counts_for_whoever_ran_it(by):
    write_run("a", status="interrupted", **{by: "old"})
    write_run("a", 2, 2, seconds=1800, first_step=3600, **{by: "new"})

    data = compare("runs", "--by", by)

    assert kwh_by_name(data["groups"]) == {"old": 1, "new": 0.5} and data["total"]["runs"] == 1
    assert f"Resumed under another {by}, and divided by attempt: a." in data["notes"]


def test_a_shared_gpu_counts_once_in_groups_and_in_failed_work():
    write_run("a", user="ana")
    write_run("b", 0.5, user="ben", first_gpu=2 * ord("a"), status=None)

    data = compare("runs", "--by", "user")

    assert kwh_by_name(data["groups"]) == {"ana": 1, "ben": 1}
    assert data["total"]["failed_joules"] == approx(0.6 * KWH)
    assert data["spending"]["joules"] == approx({"completed": KWH, "failed": 0.6 * KWH})


def test_a_run_that_straddles_a_date_counts_with_what_it_spent_inside():
    write_run("a", 23.5, intensities=((0, 100.0), (1800, 500.0)))
    write_run("b", 49)

    before, after = (
        compare("runs", "--until", "2024-01-01"),
        compare("runs", "--since", "2024-01-02", "--until", "2 Jan 2024"),
    )

    for data, grams in ((before, 50), (after, 250)):
        (line,) = data["runs"]
        assert (line["facility_joules"], line["operational_grams"]) == approx((KWH / 2, grams))
        assert (line["duration_seconds"], line["gpu_hours"]) == approx((1800, 1))
        assert line["steps"] == approx(1800, rel=0.02)
    assert "Left out 1 run of other times" in " ".join(after["notes"])
    assert "from 2024-01-02 00:00 UTC until 2024-01-03 00:00 UTC" in after["paragraph"]
    for span, days in (("2024-01", 31), ("2024", 366)):
        data = compare("runs", "--since", span, "--until", span)
        assert (data["since"], data["until"], len(data["runs"])) == (START, START + days * DAY, 2)
    for name in ("table", "markdown", "latex", "html"):
        assert "0 runs" in run("compare", "runs", "--since", "30d", "--format", name)


def test_neighbouring_periods_add_up_wherever_they_meet():
    write_run("a", status="interrupted", intensities=((0, 100.0), (1000, 700.0)), pue=1.2)
    write_run("a", 1.5, 2, first_step=3600, restored_step=2000)
    write_run(
        "b", 0.4, first_gpu=2 * ord("a") + 1, status=None, intensities=((0, 9.0), (700, 90.0))
    )
    whole = compare_runs([Path("runs")]).total

    @settings(max_examples=10, derandomize=True, deadline=None, database=None)
    @given(st.floats(-0.1, 2.6))
    def check(hour):
        edge = START + hour * HOUR
        periods = (Period(until=edge), Period(since=edge))
        totals = [compare_runs([Path("runs")], period=period).total for period in periods]
        for name in ("facility_joules", "operational_grams", "gpu_hours", "failed_joules", "steps"):
            assert sum(getattr(one, name) or 0 for one in totals) == approx(getattr(whole, name))

    check()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--by", "colour"), "project, user, account or tag:NAME"),
        (("--by", "tag:"), "tag:NAME"),
        (("--since", "01/02/2024"), "--since: '01/02/2024' should be a time"),
        (("--until", "2024-13"), "--until"),
        (("--since", "2024-02-01", "--until", "2024-01-01"), "--since must be before --until"),
        (("-o", "emissions.csv"), "a file that compare reads"),
    ],
)
def test_bad_flags_get_one_message(flags, cause):
    result = CliRunner().invoke(main, ["compare", str(write_run("a")), *flags])
    assert (result.exit_code, cause in result.output) == (2, True), result.output


def test_the_paragraph_covers_the_whole_project():
    write_lab()
    paragraph = compare("runs", "--pue", "1.5")["paragraph"]
    assert paragraph == (
        "This work took 5 training runs between 2024-01-01 and 2024-01-04, with 12 GPU-hours on "
        "NVIDIA H100 80GB HBM3. We recorded energy with greentrain 0.1.0: GPU energy was measured "
        "with energy counters (NVML), and host energy (CPU only) was estimated. With every restart "
        "and failure, the runs used 6 kWh, or 9 kWh with data-centre overhead (mean PUE 1.5). Of "
        "that energy, 17% went to runs that failed and 4.2% to repeated work. We estimate "
        "location-based operational emissions of 900 g CO2e, at a grid intensity of 100 g CO2e/kWh."
    )
    for name in ("markdown", "latex", "html"):
        assert "This work took 5 training runs" in run("compare", "runs", "--format", name)


def test_an_allowance_brings_its_runs_and_runs_bring_their_allowance():
    write_run("a", job={"allowance": drawing_on(Path("lab"))})
    write_run("b", 2, job={"allowance": drawing_on(Path("gone"))})
    write_allowance(Path("lab"), "20 kWh", [1] * 10, [Path("runs/a"), Path("runs/deleted")])

    of_lab, of_runs = compare("lab", "runs/a"), compare("runs")

    assert [line["name"] for line in of_lab["runs"]] == ["a"]
    assert "could not read" in " ".join(of_lab["notes"]) and "too low" in of_lab["paragraph"]
    assert "gone, which cannot be read from here" in " ".join(of_runs["notes"])
    for (status,) in (of_lab["allowances"], of_runs["allowances"]):
        assert status["spent"]["joules"] == approx(10 * KWH)
        assert (status["runs_out"] - status["time"]) / DAY == approx(10, abs=2)
    for name in ("table", "markdown", "html"):
        text = run("compare", "runs", "--format", name)
        assert "The allowance lab will run out on" in text and "10 kWh of 20 kWh (50%)" in text
    write_allowance(Path("new"), "1 kg CO2e", [], per_month=True)
    assert "not being drawn on" in run("compare", "new", "--format", "html")


def test_users_text_stays_text():
    text = "=1+1|<b>[red]\\x{$_}\x1b[2J"
    write_run("a", user=text, tags={"k": text, text: ""})
    for by in ("user", "tag:k", f"tag:{text}"):
        shown = {
            name: run("compare", "runs", "--by", by, "--format", name)
            for name in ("table", "markdown", "latex", "html", "csv")
        }
        assert not any("\x1b" in shown[name] for name in ("table", "markdown", "latex", "csv"))
        assert "<b>[red]" in shown["table"] and "<b>[red]" not in shown["html"]
        assert r"1\|\<b\>\[red\]" in shown["markdown"] and r"x\{\$\_\}" in shown["latex"]
        assert rows_of(shown["csv"])[0]["name"].startswith("'=1+1")


def test_a_summary_spares_the_ledger_only_while_that_is_unchanged(monkeypatch):
    write_lab()
    write_run("f", 0.5, first_gpu=2 * ord("a"))
    from_ledgers = run("compare", "runs", "--by", "user")
    for run_dir in Path("runs").iterdir():
        load_ended_run(run_dir)
    read, real = [], attempts.read_node
    monkeypatch.setattr(attempts, "read_node", lambda *args: read.append(args) or real(*args))

    assert run("compare", "runs", "--by", "user") == from_ledgers and not read

    ledger = layout.node_file(Path("runs/c"), 1, "n0", layout.LEDGER_SUFFIX)
    ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[:38]))
    stored = Path("runs/b/attempt-0001/summary.json")
    stored.write_bytes(stored.read_bytes().replace(b"3600000", b"9600000"))
    write_run("e", 90, 2, first_step=3600)
    kwh = kwh_by_name(compare("runs")["runs"])
    assert (kwh["b"], kwh["c"], kwh["e"]) == (1, 0.5, 2)


def test_runs_that_left_no_summary_are_read_once_for_each_state_and_version(monkeypatch):
    write_lab()
    files, from_ledgers = set(Path("runs").rglob("*")), compare("runs")
    monkeypatch.setattr(reading, "RUNS_FOR_CACHE", 5)
    read, real = [], attempts.read_node
    monkeypatch.setattr(attempts, "read_node", lambda *args: read.append(args[0]) or real(*args))

    def runs_read(*flags):
        read.clear()
        data = compare("runs", *flags)
        return "".join(sorted({path.parts[1] for path in read})), data

    assert runs_read("--pue", "2")[0] == "abcde"
    assert runs_read() == ("abcde", from_ledgers)
    assert runs_read() == ("", from_ledgers) and set(Path("runs").rglob("*")) == files

    write_run("c", 30, 2, first_step=3600)
    with layout.node_file(Path("runs/a"), 1, "n0", layout.LEDGER_SUFFIX).open("a") as ledger:
        ledger.write("torn")
    names, data = runs_read()
    assert (names, kwh_by_name(data["runs"])["c"]) == ("ac", 2)
    assert runs_read()[0] == "a"

    monkeypatch.setattr(summary, "__version__", "9.0")
    assert runs_read()[0] == "abcde"


def test_many_runs_are_read_by_several_processes_and_shortened_for_a_terminal(monkeypatch):
    for number in range(60):
        write_run(f"r{number}", number, seconds=60 * (1 + number % 2))
    alone, told = compare_runs([Path("runs")]), []
    monkeypatch.setattr(reading, "TASKS_FOR_PROCESSES", 10)

    assert compare_runs([Path("runs")], progress=lambda *news: told.append(news)) == alone
    assert told[-1] == ("Reading runs", 60, 60)
    assert "11 smaller runs" in (text := run("compare", "runs")) and "1.5 kWh" in text


def test_a_report_says_whose_run_it_is_and_what_cut_it_off():
    stop = Action(time=START + HOUR, step=3600, kind="stop", reason="ben has used the allowance")
    job = {"allowance": drawing_on(Path("lab")), "stop": "allowance"}
    about = {"user": "ana", "account": "m42", "tags": {"lr": "0.1"}}
    run_dir = write_run("a", status="budget_exhausted", events=[stop], job=job, **about)

    data = json.loads(run("report", run_dir, "--format", "json"))

    assert {name: data[name] for name in about} == about and data["stop"]["cause"] == "allowance"
    assert (
        data["verdict"]
        == "Drew on an allowance of 20 kWh. Stopped for the allowance after 3,600 steps."
    )
    for name in ("table", "markdown", "html"):
        text = run("report", run_dir, "--format", name)
        for words in ("User: ana", "Account: m42", "lr=0.1", "25% used by all its runs", "ben has"):
            assert words in text


def test_a_report_says_who_stopped_the_run():
    write_lab()
    report = load_run("runs/e")
    assert report.verdict.endswith("Stopped on request after 3,600 steps.")
    assert "The run was stopped before its work was done: ana asked for it." in report.caveats


@pytest.mark.parametrize(
    ("budget", "verdict"),
    [
        ("2 kWh", "Budget kept, as set in mid-run: 1 kWh of 2 kWh (50%)."),
        ("0.6 kWh", "Budget exceeded, as set in mid-run: 1 kWh of 0.6 kWh (167%)."),
        ("0.4 kWh", "Budget set in mid-run below what was already spent: 1 kWh of 0.4 kWh (250%)."),
    ],
)
def test_a_run_is_judged_by_the_budget_that_it_was_last_given(budget, verdict):
    change = Action(time=START + 1800, step=1800, kind="goal", reason="ana set the budget")
    run_dir = write_run("a", budget="0.8 kWh", events=[change])
    ledger = layout.node_file(run_dir, 1, "n0", layout.LEDGER_SUFFIX)
    *lines, last = ledger.read_bytes().splitlines(keepends=True)
    end = decode_line(last)
    end = replace(end, header=replace(end.header, settings={"budget": budget}))
    ledger.write_bytes(b"".join([*lines, encode_line(end)]))

    report = load_run(run_dir)

    assert report.verdict.startswith(verdict) and report.saving is None
    assert report.budgets[0].spent_when_set == approx(KWH / 2)


def test_a_run_without_gpus_shares_its_host_with_a_run_that_has_some():
    write_run("a", host_covers="node", host_share=1.0)
    write_run("b", 0.5, gpu_watts=(), host_covers="node", host_share=1.0)

    assert compare("runs")["shared"]["facility_joules"] == approx(-0.1 * KWH)
