"""Several users in one folder, and the files that one of them may leave there."""

import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from greentrain.allowance import files, layout, log
from greentrain.allowance.records import ZERO, Claim, Entry
from greentrain.allowance.status import create, read_status, run_dirs, set_budget
from greentrain.allowance.types import Holder, Terms
from greentrain.core.energy import Usage
from greentrain.core.errors import SettingError
from greentrain.settings.goal import parse_budgets
from tests.tools import need_root
from tests.unit.allowance.made_up import account, need

GROUP, ADA, BOB, STRANGER = 61_000, 61_001, 61_002, 61_003


def forged(joules, user="eve", holder="eve", **more):
    spent = (joules, *ZERO[1:])
    who = Holder(id=holder, run_id=holder, name=user, user=user)
    claim = Claim(holder=who, version=1, time=1.0, spent=spent, limit=spent, status="completed")
    return files.encode(Entry(0, replace(claim, **more)))


def sparse(path):
    with path.open("wb") as file:
        file.truncate(1 << 40)


DAMAGE = {
    "garbage": lambda path: path.write_bytes(bytes(range(256))),
    "empty": Path.touch,
    "huge": sparse,
    "fifo": os.mkfifo,
    "folder": Path.mkdir,
    "endless link": lambda path: path.symlink_to("/dev/zero"),
    "dead link": lambda path: path.symlink_to("nowhere"),
    "deep": lambda path: path.write_bytes(files._with_checksum(b"[" * 5000)),
    "nan": lambda path: path.write_bytes(forged(float("nan"))),
    "negative": lambda path: path.write_bytes(forged(-1e5)),
    "negative slice": lambda path: path.write_bytes(forged(1e5, limit=ZERO, status="running")),
    "absurd": lambda path: path.write_bytes(forged(1e20)),
    "absurd slice": lambda path: path.write_bytes(forged(0.0, limit=(1e20,) * 5)),
    "absurd time": lambda path: path.write_bytes(forged(1.0, time=1e300)),
}
PLACES = ["log/0/2", "log/0/31", "log/0/books", "log/1", "log/99", "log/x", layout.TERMS[0]]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_harms_no_run_and_is_reported(monkeypatch, lab, damage, place):
    monkeypatch.setattr(log, "SEGMENT_ENTRIES", 32 if place.endswith("31") else 4)
    live = account(lab, "live")
    live.renew(need(10))
    account(lab, "done", "bob").close(Usage(500), "completed")
    (lab / place).unlink(missing_ok=True)
    DAMAGE[damage](lab / place)

    answers = [live.renew(need(joules)) for joules in range(20, 80, 10)]
    answers.append(account(lab, "new").renew(need()))

    assert not any(given.is_last for given in answers)
    found = read_status(lab)
    assert (found.spent.joules, found.reserved.joules) == (570, 60_200 + 3200)
    for problems in (found.problems, answers[-1].problems):
        assert any(f"{lab / place}" in text and "(of user " in text for text in problems)


def test_a_name_cannot_steer_a_terminal(lab):
    (lab / "log/0/0").write_bytes(forged(1e6, user="\x1b[2Jeve\n" + "x" * 5000))
    (lab / "log/\x1b]0;title\a").touch()

    given = account(lab, "a").renew(need())

    texts = [given.used_by, *given.problems, read_status(lab).spenders[0].user]
    assert len(texts) == 3 and all(text.isprintable() and len(text) < 300 for text in texts)


def test_a_forged_end_takes_nothing_from_a_live_run(lab):
    run = account(lab, "a")
    limit = run.renew(need(1000)).limit.joules
    (lab / "log/0/1").write_bytes(forged(999_999.0, holder="a", version=2**70))

    given = run.renew(need(1100))

    assert given.limit.joules >= limit and not given.is_last
    assert read_status(lab).spent.joules == 1100


def test_a_ledger_that_is_a_fifo_holds_nobody_up(lab):
    attempt = lab.parent / "eve/attempt-0001"
    attempt.mkdir(parents=True)
    os.mkfifo(attempt / "node.latest.json")
    who = Holder(id="eve", run_id="eve", name="", user="eve", run_dir=str(attempt.parent))
    claim = Claim(holder=who, version=1, time=1.0, spent=ZERO, limit=ZERO)
    (lab / "log/0/0").write_bytes(files.encode(Entry(0, claim)))

    assert not account(lab, "a").renew(need()).is_last


@pytest.mark.parametrize("lost", ["log/0/0", "log/0/drafts", "log/0", "runs", "copies"])
def test_a_deleted_part_stops_no_run(lab, lost):
    live = account(lab, "live")
    live.renew(need(10))
    account(lab, "done").close(Usage(500), "completed")
    assert files.remove(lab / lost)

    live.renew(need(20))
    account(lab, "new").close(Usage(1), "completed")

    assert read_status(lab).spent.joules == 521


def as_user(uid, work):
    """With the strictest umask, and with the group only as a secondary one."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setgroups([] if uid == STRANGER else [GROUP])
            os.setgid(uid)
            os.setuid(uid)
            os.umask(0o077)
            try:
                result = work()
            except Exception as error:
                result = error
            os.write(writing, pickle.dumps(result))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as file:
        result = pickle.load(file)
    os.waitpid(pid, 0)
    if isinstance(result, Exception):
        raise result
    return result


@pytest.fixture
def shared(monkeypatch):
    """Made by Ada for her group, where other users can reach it."""
    need_root()
    monkeypatch.setattr(log, "SEGMENT_ENTRIES", 4)
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o1777)
        folder, terms = Path(name) / "lab", Terms(budget=parse_budgets("1 kWh"))
        as_user(ADA, lambda: create(folder, terms, str(GROUP)))
        yield folder


def finish(folder, name, user, renewals=5):
    run = account(folder, name, user)
    problems = [run.renew(need(joules)).problems for joules in range(renewals)][-1]
    run.close(Usage(100), "completed")
    return problems


@pytest.mark.parametrize("change", ["none", "sticky", "no setgid"])
def test_members_of_a_group_share_an_allowance(shared, change):
    for path in (shared, *shared.rglob("*")):
        if path.is_dir() and change != "none":
            mode = path.stat().st_mode
            path.chmod(mode | 0o1000 if change == "sticky" else mode & ~0o2000)

    for number in range(10):
        uid, user = ((ADA, "ada"), (BOB, "bob"))[number % 2]
        assert as_user(uid, lambda: finish(shared, f"run-{number}", user)) == ()  # noqa: B023

    found = as_user(BOB, lambda: read_status(shared))
    assert {one.user: one.spent.joules for one in found.spenders} == {"ada": 500, "bob": 500}
    assert len(as_user(BOB, lambda: list(run_dirs(shared)))) == 10
    assert len(list(shared.glob("log/*/books"))) <= 2 * log.KEPT_SEGMENTS


def test_only_the_maker_changes_the_budget_and_a_stranger_gets_a_message(shared):
    more = parse_budgets("2 kWh")
    with pytest.raises(SettingError, match=f"only user {ADA}, who made"):
        as_user(BOB, lambda: set_budget(shared, more))
    for attack in (Path.unlink, lambda path: path.write_text("more")):
        with pytest.raises(PermissionError):
            as_user(BOB, lambda attack=attack: attack(shared / layout.TERMS[0]))
    with pytest.raises(SettingError, match="add you to its Unix group"):
        as_user(STRANGER, lambda: account(shared, "a"))

    as_user(ADA, lambda: set_budget(shared, more))

    assert as_user(BOB, lambda: read_status(shared)).terms.budget == more


def test_one_who_may_only_read_can_look_but_not_draw(shared):
    for path in (shared, *shared.rglob("*")):
        path.chmod(path.stat().st_mode | 0o5)

    assert as_user(STRANGER, lambda: read_status(shared)).left.joules == 3.6e6
    with pytest.raises(SettingError, match="you may not write to"):
        as_user(STRANGER, lambda: account(shared, "a"))


@pytest.mark.parametrize("deed", ["garbles", "hides", "deletes"])
def test_whatever_becomes_of_all_of_one_users_files_the_others_go_on(shared, deed):
    as_user(ADA, lambda: finish(shared, "first", "ada"))
    as_user(BOB, lambda: finish(shared, "long", "bob", renewals=30))
    for path in sorted(shared.rglob("*"), reverse=True):
        if path.stat().st_uid != BOB:
            continue
        if deed == "hides":
            path.chmod(0o700)
        elif deed == "deletes":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        elif path.is_file():
            path.write_text("{]")

    assert as_user(ADA, lambda: finish(shared, "second", "ada", renewals=30))

    found = as_user(ADA, lambda: read_status(shared))
    assert {one.user: one.spent.joules for one in found.spenders}["ada"] == 200
    assert any("some spending may be missing" in text for text in found.problems)
