"""A stall's price, from ledgers in which a node draws 1 kW."""

import pytest
from msgspec.structs import replace

from greentrain import load_run
from greentrain.ledger.records import Stall
from greentrain.report.render.formats import render
from tests.unit.report.ledgers import KWH, START, write_attempt

BEGUN = Stall(time=START + 960, start=START + 900, step=900, ranks_behind="3", place="<b>.py:7")


def test_a_stall_is_priced_at_the_rates_of_its_time(tmp_path):
    over = replace(BEGUN, time=START + 2705, end=START + 2700)
    rates = {"intensities": ((0, 100.0), (1800, 300.0)), "pue": 1.5, "price": "0.2 EUR/kWh"}
    write_attempt(tmp_path, nodes=("n0", "n1"), events=[BEGUN, over], **rates)

    report = load_run(tmp_path)

    (stall,) = report.stalls
    assert (stall.step, stall.seconds, stall.outcome) == (900, 1800, "resumed")
    assert (stall.it_joules, stall.facility_joules) == pytest.approx((KWH, 1.5 * KWH))
    assert (stall.grams, stall.cost) == pytest.approx((300, 0.3))
    again = load_run(tmp_path, intensity=50, price="2 EUR/GPU-hour").stalls[0]
    assert (again.grams, again.cost) == pytest.approx((75, 4))
    page = render(report, "html")
    assert "Energy stalled" in page
    assert "&lt;b&gt;.py:7" in page


@pytest.mark.parametrize(
    ("aborted", "status", "outcome", "verdict"),
    [(False, None, "ended", "Ended in a stall"), (True, "interrupted", "aborted", "Aborted in")],
)
def test_a_stall_without_an_end_lasts_to_the_last_record(
    tmp_path, aborted, status, outcome, verdict
):
    write_attempt(tmp_path, status=status, events=[replace(BEGUN, step=3600, aborted=aborted)])

    report = load_run(tmp_path)

    assert [(stall.seconds, stall.outcome) for stall in report.stalls] == [(2700, outcome)]
    assert verdict in report.verdict


def test_a_later_step_ends_a_stall_and_a_rhythm_withdraws_it(tmp_path):
    lost = load_run(write_attempt(tmp_path / "lost", events=[replace(BEGUN, step=1200)]))
    withdrawn = replace(BEGUN, time=START + 2000, end=START + 1000, recurs=True)
    regular = load_run(write_attempt(tmp_path / "regular", events=[BEGUN, withdrawn]))

    assert [(stall.seconds, stall.outcome) for stall in lost.stalls] == [(360, "resumed")]
    assert regular.stalls == []
