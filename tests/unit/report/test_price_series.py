"""How a price file reaches a run, a resume, a simulation and a report, and what it leaves out."""

from pathlib import Path

import pytest
from msgspec.structs import replace
from pytest import approx

from greentrain.agent.lead.spending import RunSpending
from greentrain.carbon.sources import open_intensity
from greentrain.core.energy import Energy, Totals
from greentrain.ledger.lines import encode_line
from greentrain.ledger.records import PriceChanged
from greentrain.report.build import load_run
from greentrain.settings import Settings
from greentrain.training.resume.kept_settings import passed_on, with_kept
from tests.simulated.jobs import run
from tests.unit.ledger.test_ledger import header
from tests.unit.report.ledgers import START, write_attempt

READING = {"price_column": "spot", "price_unit": "EUR/MWh", "intensity_timezone": "Europe/Paris"}


def write_prices(*rows):
    Path("prices.csv").write_text("\n".join(["time,load,spot", *rows]))
    return {"price": "0.25 EUR/kWh", "price_series": str(Path("prices.csv").absolute()), **READING}


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize(
    ("rows", "euros", "said"),
    [
        (["2024-01-01 01:00,7,250", "2024-01-01 02:00,7,100"], 0.35, "on average, by prices.csv"),
        (["2024-01-01 00:00,7,900", "2024-01-01 01:00,7,100"], 0.35, "50% of the energy that it"),
        (["2022-01-01 01:00,7,100", "2022-01-01 02:00,7,100"], 0.5, "covers none of the run"),
    ],
)
def test_the_cost_says_how_much_of_the_run_a_file_covers(rows, euros, said, is_live):
    given, told = write_prices(*rows), []
    run_dir = write_attempt(Path("run"), seconds=7200, **(given if is_live else {}))
    if is_live:
        settings, records = Settings.parse(given), []
        first = replace(header(), time=START)
        grid, warn = open_intensity(settings), lambda key, text: told.append(text)
        spending = RunSpending(settings, first, {}, grid, records.append, Totals(), warn)
        for seconds in range(0, 7200, 1800):
            spending.charge(START + seconds, Energy(), 1, 2)
        with (run_dir / "attempt-0001" / "n0.jsonl").open("ab") as ledger:
            ledger.writelines(encode_line(one) for one in records if isinstance(one, PriceChanged))

    cost = load_run(run_dir, **({} if is_live else given)).cost

    has_gap = "on average" not in said
    assert cost.amount == approx(euros) and said in cost.price and ("(" in cost.price) == has_gap
    assert ["has no price for now" in text for text in told] == [True] * (is_live and has_gap)


@pytest.mark.parametrize(
    ("text", "euros"),
    [
        ("time,FR,DE\n2024-01-01 01:00,100,900\n2024-01-01 02:00,200,900\n", 0.3),
        ("time,zone,price\n2024-01-01 01:00,FR,100\n2024-01-01 01:00,DE,900\n", 0.35),
        # The ledger's prices stand if the file has only one series, or cannot be read any more.
        ("time,price\n2024-01-01 01:00,100\n", 0.5),
        ("", 0.5),
    ],
)
def test_another_region_gets_its_own_prices(text, euros):
    given = write_prices()
    del given["price_column"]
    Path("prices.csv").write_text(text)
    run_dir = write_attempt(Path("run"), seconds=7200, region="DE", **given)
    assert load_run(run_dir, region="FR").cost.amount == approx(euros)


def test_a_report_tells_its_doubts_about_a_file():
    given = write_prices()
    run_dir = write_attempt(Path("run"), seconds=7200, region="DE", **given)
    Path("grid.csv").write_text("time,zone,g/kWh\n2024-01-01T00:00Z,FR,50\n")
    for asked, said in (
        ({"intensity": "grid.csv"}, "of FR, but region is DE"),
        ({"region": "FR"}, "The cost is at the prices that the run had"),
    ):
        assert sum(said in text for text in load_run(run_dir, **asked).caveats) == 1


def test_a_simulation_says_that_the_file_has_no_price():
    outcome = run(write_prices("1999-01-01 01:00,7,100"), steps=20)
    assert [notice.key for notice in outcome.notices if notice.warning] == ["price-gap"]


def test_a_resume_keeps_how_its_files_are_read():
    given = write_prices("2024-01-01 01:00,7,100")
    grid = {"intensity": given["price_series"], "intensity_column": "load"}
    for old in (given, {**given, **grid, "intensity_unit": "g/kWh"}):
        assert with_kept(Settings.parse({}), [passed_on(old)], warns=False).given == old


def test_a_resume_reads_a_file_only_for_the_settings_that_bear_on_it(monkeypatch):
    given, reads = write_prices("2024-01-01 01:00,7,100"), []
    monkeypatch.setattr("greentrain.carbon.prices.open_prices", reads.append)
    old = {**given, "pue": 1.3, "hardware_years": 5, "budget": "1 kWh"}
    assert with_kept(Settings.parse({}), [old], warns=False).given == old
    assert len(reads) == 1
