"""What a run is given, and what comes back."""

import os
import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from greentrain.allowance import account as accounts
from greentrain.allowance import books, evidence, files, layout, log, status
from greentrain.allowance.records import Process
from greentrain.allowance.status import read_status, run_dirs, set_budget
from greentrain.core.energy import Usage
from greentrain.core.errors import SettingError
from greentrain.core.processes import machine_id
from greentrain.settings.goal import parse_budgets
from tests.unit.allowance.made_up import FEBRUARY, account, allowance, need, write_side_file

NO_PID = 2**22 + 1


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(accounts, "_EVIDENCE_SECONDS", None)
    monkeypatch.setattr(status, "_EVIDENCE_SECONDS", None)


def vanished(monkeypatch, folder, clock, machine, to_finish=None, **options):
    """A run that renewed at 1,000 J, and whose processes are gone. Returns its limit."""
    with monkeypatch.context() as patch:
        patch.setattr(accounts, "_process", lambda pid: Process(machine, NO_PID, 0.0))
        gone = account(folder, "gone", "bob", clock=clock, **options)
    gone.renew(need())
    return gone.renew(need(1000, to_finish=to_finish)).limit.joules


def test_a_run_holds_minutes_of_draw_and_returns_the_rest(lab):
    run = account(lab, "a", project="llama")

    assert run.renew(need()).limit.joules == 200 + 30 * 100
    given = run.renew(need(1000))
    assert given.limit.joules == 1000 + 200 + 600 * 100
    assert (given.state.budgets[0].spent, given.state.reserved) == (1000, (60_200,))
    assert given.expected.joules == 1e6 and not given.is_last
    assert [one.holder.run_dir for one in read_status(lab).live] == [str(lab.parent / "a")]

    run.close(Usage(1500, grams=3), "completed")
    found = read_status(lab)
    assert (found.spent, found.reserved, found.live) == (Usage(1500, 3), Usage(), ())
    assert found.left.joules == 998_500
    assert [(one.user, one.project) for one in found.spenders] == [("ada", "llama")]
    assert list(run_dirs(lab)) == [lab.parent / "a"]


def test_a_spent_allowance_says_who_used_it_and_does_not_record_the_refusal(lab):
    account(lab, "a").close(Usage(700_000), "completed")
    account(lab, "b", "bob").close(Usage(299_900), "budget_exhausted")
    before = sorted(lab.rglob("*"))

    late = account(lab, "c", "cy")
    given = late.renew(need(5))
    late.close(Usage(), "budget_exhausted")

    assert given.is_last and given.limit.joules == 5
    assert given.used_by == "Of 1000000 J, 999900 J is spent, by ada (700000 J) and bob (299900 J)."
    assert sorted(lab.rglob("*")) == before


def test_a_run_that_is_displaced_again_and_again_gets_an_answer(tmp_path, monkeypatch):
    folder = allowance(tmp_path / "lab", "300 J")  # enough for one of them
    run, enter, rivals = account(folder, "a"), log.Log.enter, []

    def after_a_rival(self, claim):
        if claim.holder.id == "a" and rivals:
            rivals.pop().close(Usage(), "completed")
        elif claim.holder.id == "a":
            rivals.append(account(folder, os.urandom(4).hex()))
            rivals[0].renew(need())
        enter(self, claim)

    monkeypatch.setattr(log.Log, "enter", after_a_rival)
    monkeypatch.setattr(accounts, "_BACK_OFF_SECONDS", 0.0)

    given = run.renew(need())

    assert given.is_last and read_status(folder).reserved.joules <= 300


def test_the_tightest_of_several_budgets_ends_a_run(tmp_path):
    folder = allowance(tmp_path / "lab", "1 kWh; 10 EUR; 2 GPU-hours")
    run, rate = account(folder, "a"), Usage(100, 0.01, 1, 1, 0.01)
    asked = replace(need(), per_second=rate, least=Usage(200, 0.02, 2, 2, 0.02))

    run.renew(asked)
    given = run.renew(replace(asked, spent=Usage(9e4, 9, 900, 900, 9)))
    assert given.limit.cost == pytest.approx(9 + 0.02 + 1 / 16) and not given.is_last
    given = run.renew(replace(asked, spent=Usage(9.99e4, 9.99, 999, 999, 9.99)))
    assert given.is_last and given.used_by.startswith("Of 10 EUR, 9.99 EUR is spent")


def test_an_attempt_counts_once_under_a_new_agent_and_after_a_close(lab):
    first = account(lab, "a")
    limit = [first.renew(need(joules)) for joules in (0, 1000)][-1].limit.joules
    second = account(lab, "a")
    assert second.renew(need(1100, watts=60)).limit.joules == limit
    second.close(Usage(1200), "interrupted")
    account(lab, "a").close(Usage(2000), "completed")

    assert read_status(lab).spent.joules == 2000


def test_what_a_run_no_longer_needs_comes_back_once_it_has_heard_so(lab):
    run = account(lab, "a")
    run.renew(need())
    run.renew(need(10))

    assert run.renew(need(20, watts=1, least=2)).limit.joules == 20 + 2 * 602
    assert read_status(lab).reserved.joules == 60_190
    run.renew(need(20, watts=1, least=2))
    assert read_status(lab).reserved.joules == 2 * 602


def test_a_run_that_can_finish_keeps_newcomers_out_until_it_goes_silent(monkeypatch, lab, clock):
    vanished(monkeypatch, lab, clock, "elsewhere", to_finish=950_000)

    given = account(lab, "new", clock=clock).renew(need())
    assert given.is_last and "held for 1 other run, of bob" in given.used_by
    clock.now += 600
    assert not account(lab, "new", clock=clock).renew(need()).is_last


def test_a_run_that_cannot_finish_keeps_nobody_out_and_yields(lab):
    endless = account(lab, "endless")
    endless.renew(need(10, to_finish=1e9))

    assert not account(lab, "short").renew(need(10, to_finish=500_000)).is_last
    assert endless.renew(need(20, to_finish=1e9)).expected.joules == pytest.approx(449_990)


def test_a_silent_run_keeps_its_slice_until_its_ledger_says_that_it_ended(monkeypatch, lab, clock):
    limit = vanished(monkeypatch, lab, clock, "elsewhere")
    write_side_file(lab.parent / "gone", "gone", 1500, clock.now + 5)
    clock.now += 7200
    found = read_status(lab, clock)
    assert (found.reserved.joules, len(found.silent)) == (limit - 1000, 1)

    write_side_file(lab.parent / "gone", "gone", 50_000, clock.now - 6000, "budget_exhausted")
    given = account(lab, "next", clock=clock).renew(need())

    assert (given.state.budgets[0].spent, given.state.reserved) == (50_000, (3200,))


@pytest.mark.parametrize("proof", ["no process", "a resume", "the time limit", "a day"])
def test_a_killed_runs_slice_comes_back_less_what_it_spent(monkeypatch, lab, clock, proof):
    vanished(monkeypatch, lab, clock, machine_id() if proof == "no process" else "elsewhere")
    limit = {"time_limit": clock.now + 60} if proof == "the time limit" else {}
    write_side_file(lab.parent / "gone", "gone", 1500, clock.now + 5, **limit)
    if proof == "a resume":
        write_side_file(lab.parent / "gone", "again", 9000, clock.now + 60, attempt=2)
    clock.now += {"no process": 6, "a day": 25 * 3600}.get(proof, 3600)

    found = read_status(lab, clock)

    assert (found.spent.joules, found.reserved.joules) == (1500 + 100, 0)


def test_a_run_that_records_past_its_time_limit_keeps_its_slice(monkeypatch, lab, clock):
    limit = vanished(monkeypatch, lab, clock, "elsewhere")
    clock.now += 3600
    write_side_file(lab.parent / "gone", "gone", 1500, clock.now, time_limit=clock.now - 1800)

    assert read_status(lab, clock).reserved.joules == limit - 1000


def test_a_run_that_was_taken_for_dead_does_not_spend_what_another_now_holds(lab, clock):
    suspended = account(lab, "a", clock=clock)
    for joules in (0, 1000):
        suspended.renew(need(joules))
    write_side_file(lab.parent / "a", "a", 1000, clock.now, time_limit=clock.now + 60)
    clock.now += 3600
    with pytest.MonkeyPatch.context() as elsewhere:
        elsewhere.setattr(evidence, "still_runs", lambda *process: None)
        taken = account(lab, "b", clock=clock).renew(need(least=990_000)).limit.joules

    given = suspended.renew(need(1050))

    assert given.limit.joules + taken <= 1e6
    assert read_status(lab, clock).spent.joules == 1050


@pytest.mark.parametrize("ending", ["handed over", "taken for dead"])
def test_an_attempt_that_goes_on_counts_once_though_many_ended(monkeypatch, lab, clock, ending):
    monkeypatch.setattr(books, "_KEPT_ENDED", 2)
    monkeypatch.setattr(log, "SEGMENT_ENTRIES", 4)
    if ending == "handed over":
        account(lab, "gone", clock=clock).close(Usage(1000), "completed")
    else:
        vanished(monkeypatch, lab, clock, "elsewhere")
        write_side_file(lab.parent / "gone", "gone", 1000, clock.now)
        clock.now += 25 * 3600
    for number in range(10):
        run = account(lab, f"run-{number}", clock=clock)
        run.renew(need())
        run.close(Usage(10), "completed")

    account(lab, "gone", clock=clock).close(Usage(1500), "completed")

    assert read_status(lab, clock).spent.joules == 1600


def test_an_allowance_has_one_name_however_it_is_reached(lab):
    (job := lab.parent / "job").mkdir()
    (link := lab.parent / "link").symlink_to(lab)
    runs = [account(job / "../lab", "a"), account(link, "b")]
    job.rmdir()

    names = {read_status(link).folder, *(run.renew(need()).state.folder for run in runs)}

    assert names == {str(lab.resolve())}


def test_ranks_have_time_to_replace_a_killed_agent(monkeypatch, lab, clock):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: NO_PID)
        run = account(lab, "a", clock=clock, rank_pid=os.getppid())
    limit = run.renew(need(1000, to_finish=950_000)).limit.joules
    write_side_file(lab.parent / "a", "a", 1100, clock.now + 1)

    clock.now += 2
    assert not account(lab, "b", clock=clock).renew(need()).is_last
    assert read_status(lab, clock).silent[0].reserved.joules == limit - 1000
    clock.now += evidence.REPLACEMENT_SECONDS
    assert read_status(lab, clock).silent == ()


@pytest.mark.parametrize(
    ("proof", "wait", "estimate"),
    [
        ("no process", 9, 1.5 * 100 * (9 + 1)),
        ("the time limit", 700, 1.5 * 100 * (20 + 60 + 1)),
        ("a day", 25 * 3600, 60_200),
    ],
)
def test_without_its_ledger_a_killed_run_is_charged_what_it_could_draw_until_that_is_read(
    monkeypatch, lab, clock, proof, wait, estimate
):
    machine, began = machine_id() if proof == "no process" else "elsewhere", clock.now
    limit = began + 20 if proof == "the time limit" else None
    vanished(monkeypatch, lab, clock, machine, time_limit=limit)
    clock.now += wait

    given = account(lab, "next", clock=clock).renew(need(least=1e6))
    found = read_status(lab, clock)
    assert (found.spent, found.estimated) == (Usage(1000 + estimate), Usage(estimate))
    assert (found.reserved, found.silent) == (Usage(), ())
    assert f"That includes an estimated {estimate:.0f} J" in given.used_by

    write_side_file(lab.parent / "gone", "gone", 1200, began + 2)
    given = account(lab, "own", "bob", clock=clock).renew(need())
    assert given.state.budgets[0].spent == 1200 + 100
    assert read_status(lab, clock).estimated == Usage(100)


@pytest.mark.parametrize("doubt", ["it renewed past its time limit", "its rank lives on"])
def test_without_its_ledger_a_run_that_may_be_at_work_keeps_its_slice(
    monkeypatch, lab, clock, doubt
):
    if doubt == "its rank lives on":
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: NO_PID)
            run = account(lab, "a", clock=clock, rank_pid=os.getppid())
        limit = run.renew(need(1000)).limit.joules
    else:
        limit = vanished(monkeypatch, lab, clock, "elsewhere", time_limit=clock.now - 100)
    clock.now += 23 * 3600

    assert read_status(lab, clock).reserved.joules == limit - 1000


def test_a_slice_settles_though_its_run_directory_hangs(monkeypatch, lab, clock):
    limit = vanished(monkeypatch, lab, clock, "elsewhere")
    clock.now += 25 * 3600
    mount = threading.Event()
    monkeypatch.setattr(evidence, "_last_snapshot", lambda claim: mount.wait())
    monkeypatch.setattr(accounts, "_EVIDENCE_SECONDS", 0.01)

    given = account(lab, "next", clock=clock).renew(need())
    mount.set()

    assert (given.state.budgets[0].spent, given.state.reserved) == (limit, (3200,))


@pytest.mark.parametrize("news", ["its ledger", "its own word"])
def test_an_estimate_is_taken_back_from_both_months(monkeypatch, tmp_path, clock, news):
    folder = allowance(tmp_path / "lab", per_month=True)
    clock.now = began = FEBRUARY - 6 * 3600
    vanished(monkeypatch, folder, clock, "elsewhere")
    clock.now += 25 * 3600
    assert account(folder, "a", clock=clock).renew(need()).state.budgets[0].spent == 0.75 * 60_200

    if news == "its ledger":
        write_side_file(tmp_path / "gone", "gone", 1200, began + 2, "completed")
        account(folder, "b", clock=clock).renew(need())
    else:
        account(folder, "gone", "bob", clock=lambda: began + 2).close(Usage(1200), "completed")

    months = [read_status(folder, when) for when in (lambda: began + 9, clock)]
    assert [(one.spent.joules, one.estimated.joules) for one in months] == [(1200, 0), (0, 0)]


def test_a_run_across_the_turn_of_a_month_is_split(tmp_path, clock):
    folder = allowance(tmp_path / "lab", per_month=True)
    clock.now = FEBRUARY - 3
    run = account(folder, "a", clock=clock)
    assert run.renew(need(900_000)).renew_seconds == 3

    clock.now += 12
    given = run.renew(need(901_200))

    assert (given.state.month, given.state.budgets[0].spent) == ("2027-02", 900)
    assert read_status(folder, lambda: FEBRUARY - 1).spent.joules == 900_300
    assert [point.spent.joules for point in read_status(folder, clock).history][-2:] == [0, 900]


def test_a_slice_fits_the_next_month_which_faster_clocks_have_begun(tmp_path):
    folder = allowance(tmp_path / "lab", per_month=True)
    account(folder, "fast", clock=lambda: FEBRUARY + 200).close(Usage(999_000), "completed")

    given = account(folder, "slow", clock=lambda: FEBRUARY - 1).renew(need())

    assert given.limit.joules <= 1000


def test_a_spent_month_ends_and_a_slice_that_vanished_in_it_lapses(monkeypatch, tmp_path, clock):
    folder = allowance(tmp_path / "lab", per_month=True)
    vanished(monkeypatch, folder, clock, "elsewhere")
    account(folder, "a", clock=clock).close(Usage(950_000), "completed")
    assert "begins on 2027-02-01" in account(folder, "b", clock=clock).renew(need()).used_by

    clock.now = FEBRUARY

    assert read_status(folder, clock).left.joules == 1e6


def test_a_long_run_counts_on_later_months(tmp_path, clock):
    folder = allowance(tmp_path / "lab", per_month=True)
    given = account(folder, "a", clock=clock).renew(need(1, watts=0.2, least=1, to_finish=3e6))
    assert given.expected.joules > 3e6
    assert read_status(folder, clock).live[0].to_finish.joules == pytest.approx(1.1 * 172_801)


def test_a_lowered_budget_leaves_a_run_its_checkpoint_and_a_raised_one_more(lab):
    run = account(lab, "a")
    run.renew(need(1000))

    set_budget(lab, parse_budgets("1 J"))
    given = run.renew(need(2000))
    assert given.is_last and given.limit.joules == 2200

    set_budget(lab, parse_budgets("1 kWh"))
    given = run.renew(need(2100))
    assert not given.is_last and str(given.terms.budget[0]) == "1 kWh"


def test_a_lowered_budget_that_has_room_stops_no_run(lab):
    runs = [account(lab, name) for name in "abc"]
    for run in runs * 2:
        run.renew(need(1000))

    set_budget(lab, parse_budgets("12 kJ"))

    assert [run.renew(need(1000)).limit.joules for run in runs] == [4000] * 3


def test_a_folder_out_of_sight_is_an_os_error_and_the_run_goes_on_when_it_is_back(lab):
    run = account(lab, "a")
    run.renew(need(10))
    lab.rename("away")
    with pytest.raises(OSError):
        run.renew(need(20))
    assert not lab.exists()

    lab.with_name("away").rename(lab)
    assert run.renew(need(30)).state.budgets[0].spent == 30


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing", "does not exist"), ("empty", "is not an allowance"), ("file", "is not an allow")],
)
def test_a_folder_that_is_no_allowance_is_refused(tmp_path, name, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    before = sorted(tmp_path.rglob("*"))

    with pytest.raises(SettingError, match=f"{cause}.*greentrain allowance create"):
        account(tmp_path / name, "a")

    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("call", ["link", "rename"])
@pytest.mark.parametrize("is_half_deleted", [False, True])
def test_a_writer_that_stalls_fills_no_deleted_number(monkeypatch, lab, call, is_half_deleted):
    monkeypatch.setattr(log, "SEGMENT_ENTRIES", 2)
    slow, busy = account(lab, "slow"), account(lab, "busy")
    slow.renew(need(1))
    if call == "rename":
        slow.renew(need(2))
    real, remove = getattr(files, call), files.remove

    def empty(path):
        is_segment = path.parent.name == layout.LOG and path.is_dir()
        return all(map(remove, path.glob("[0-9]*"))) if is_segment else remove(path)

    monkeypatch.setattr(files, "remove", empty if is_half_deleted else remove)

    def stalled(*paths):
        monkeypatch.setattr(files, call, real)
        for joules in range(1, 20):
            busy.renew(need(joules))
        real(*paths)

    monkeypatch.setattr(files, call, stalled)
    slow.renew(need(1000))

    assert read_status(lab).spent.joules == 1019
    assert len(list(lab.glob("log/*/drafts"))) == log.KEPT_SEGMENTS


def test_of_two_runs_that_ask_for_the_last_of_it_at_once_one_gets_it(monkeypatch, lab):
    link, answers = files.link, []

    def overtaken(*paths):
        monkeypatch.setattr(files, "link", link)
        answers.append(account(lab, "quick").renew(need(least=600_000)))
        link(*paths)

    monkeypatch.setattr(files, "link", overtaken)
    answers.append(account(lab, "slow").renew(need(least=600_000)))

    assert [given.is_last for given in answers] == [False, True]
    assert sum(given.limit.joules for given in answers) <= 1e6


def test_the_books_stay_small_and_lose_nothing(monkeypatch, tmp_path, clock):
    for name, most in (("KEPT_ENDED", 5), ("MAX_BUCKETS", 20)):
        monkeypatch.setattr(books, f"_{name}", most)
    monkeypatch.setattr(log, "SEGMENT_ENTRIES", 4)
    folder, held = allowance(tmp_path / "lab", "1 MWh"), 0.0
    for number in range(100):
        clock.now += 40_000
        run = account(folder, f"run-{number}", clock=clock)
        if number % 10:
            run.close(Usage(100), "completed")
        else:
            held += run.renew(need()).limit.joules

    found = read_status(folder, clock)

    assert found.spent.joules + found.reserved.joules == 9000 + held
    assert found.history[-1].spent == found.spent and len(found.history) < 50
    assert len(found.silent) <= 3 and len(list(run_dirs(folder))) == 100
    assert max(path.stat().st_size for path in folder.glob("log/*/books")) < 8000


def test_the_date_of_running_out_follows_the_last_week(lab, clock):
    account(lab, "old", clock=clock).close(Usage(300_000), "completed")
    clock.now += 30 * 86400
    assert read_status(lab, clock).runs_out is None

    account(lab, "new", clock=clock).close(Usage(70_000), "completed")

    assert read_status(lab, clock).runs_out == pytest.approx(clock.now + 63 * 86400)


def test_an_account_is_light_to_import():
    heavy = "{'torch', 'rich', 'click', 'numpy'}"
    code = f"import sys, greentrain.allowance.account; sys.exit(len({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
