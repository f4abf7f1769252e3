import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
import time

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from rich.console import Console

from greentrain.allowance.account import Account
from greentrain.allowance.types import Holder, Need
from greentrain.cli.main import main
from greentrain.cli.top.charts import ProgressBar, Sparkline
from greentrain.cli.top.group_screen import group_screen
from greentrain.cli.top.live_group import LiveGroup
from greentrain.cli.top.live_run import LiveRun
from greentrain.cli.top.screen import screen
from greentrain.core.energy import Usage
from greentrain.ledger import layout
from greentrain.ledger.lines import encode_line
from greentrain.ledger.records import Action, Note
from tests.tools import wait_until
from tests.unit.exporters.snapshots import GPU, job_state, snapshot
from tests.unit.report.test_groups import drawing_on, write_allowance


def record(run_dir, shot, *events, attempt=1):
    header = replace(shot.header, attempt=attempt, settings={"total_steps": 100})
    path = layout.node_file(run_dir, attempt, header.node, layout.LEDGER_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.writelines(map(encode_line, (header, *events)))
    path.with_suffix(layout.LATEST_SUFFIX).write_bytes(encode_line(replace(shot, header=header)))
    return run_dir


def drawn(renderable, width=100, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    Console(file=file, width=width, force_terminal=False).print(renderable)
    file.seek(0)
    return file.read()


def top(run_dir):
    result = CliRunner().invoke(main, ["top", str(run_dir)], env={"COLUMNS": "100"})
    return result.exit_code, " ".join(result.output.split())


def test_it_shows_budget_forecast_trends_gpus_and_actions(tmp_path):
    code, text = top(record(tmp_path, snapshot()))
    assert code == 0
    for words in (
        "gpt (llm) running",
        "30%: 1.667 Wh of 5.556 Wh",
        "Forecast fits 75% for all the work (70% to 85%)",
        "step 40 of 100, 15 s to go",
        "250 W a GPU, of 400 W found",
        "4,000 tokens/s, MFU 40%",
        "GPUs 1.111 Wh (counter), hosts 1000 J (estimated)",
        "0.6 g CO2e (estimated",
        "n0 1 240 W 250 W 1200 MHz 60 C 90% 1000 J",
        "power cap 250 W",
        "to fit",
    ):
        assert words in text


def test_a_dead_run_does_not_look_alive(tmp_path):
    _, text = top(record(tmp_path, snapshot(time=time.time() - 600)))
    assert "interrupted last heard 10 min" in text
    assert "was 1.16 kW" in text and "240 W" not in text and "to go" not in text
    assert "cap left low?" in text


def test_a_figure_that_is_no_longer_reported_is_in_the_past(tmp_path):
    now = time.time()
    shot = snapshot(time=now, job=job_state(now, tokens_per_second=None))
    _, text = top(record(tmp_path, shot, job_state(now - 5)))
    assert "was 4,000 tokens/s" in text and "was 1.16 kW" not in text


@pytest.mark.parametrize(("width", "height"), [(80, 24), (140, 50), (64, 20)])
def test_a_large_job_fits_the_screen_with_its_odd_gpus_first(tmp_path, width, height):
    record(tmp_path, snapshot())
    odd = {40: replace(GPU, throttle_reasons=("thermal",)), 20: replace(GPU, clock_hertz=6e8)}
    for number in range(1, 60):
        record(tmp_path, snapshot(f"n{number}", lead=False, states=(GPU, odd.get(number, GPU))))
    lines = drawn(screen(LiveRun(tmp_path), width, height), width).splitlines()
    assert len(lines) == height
    first = next(index for index, line in enumerate(lines) if line.startswith("Node")) + 1
    assert lines[first].startswith("n40") and "too hot" in lines[first]
    assert any("more GPUs" in line for line in lines)


def test_it_follows_new_figures_warnings_and_a_resume(tmp_path):
    now = time.time()
    watched = LiveRun(record(tmp_path, snapshot(time=now)))
    note = Note(time=now, key="caps", text="Caps are refused.", warning=True)
    later = snapshot(time=now, job=job_state(now + 1, steps=44), faults={"caps": 1})
    record(tmp_path, later, note)
    for _ in range(2):
        watched.refresh()
    assert [job.steps for job in watched.history] == [40, 44]
    assert (len(watched.actions), watched.warnings) == (1, ["Caps are refused."])

    layout.node_file(tmp_path, 1, "n0", layout.LATEST_SUFFIX).write_text('{"torn')
    layout.attempt_dir(tmp_path, 2).mkdir()
    watched.refresh()
    assert watched.job.steps == 44
    record(tmp_path, snapshot("n7", job=job_state(now + 9, steps=50)), attempt=2)
    watched.refresh()
    assert (watched.job.steps, [node.header.node for node in watched.nodes.values()]) == (
        50,
        ["n7"],
    )


def test_names_and_reasons_stay_text(tmp_path):
    odd = "[/b]\x1b[2J:smile:"
    action = Action(time=0.0, step=1, kind="stop", reason=odd)
    _, text = top(record(tmp_path, snapshot(odd, name=odd, actions=(action,))))
    assert "\x1b" not in text and text.count("[/b] [2J:smile:") == 4


def test_charts():
    assert drawn(ProgressBar(0.3, "green", expected=0.8), 10) == "███▒▒▒▒▒··\n"
    assert drawn(ProgressBar(1.4, "red", expected=9.0), 4, "ascii") == "####\n"
    assert drawn(Sparkline([(0, 100.0), (2.1, 50.0), (4, 0.0)]), 4) == "██▄▁\n"
    assert drawn(Sparkline([(0, 100.0), (1, 100.2)]), 2) == "▄▄\n"


def test_a_folder_is_a_table_of_its_runs_with_their_allowance(tmp_path):
    now, lab = time.time(), write_allowance(tmp_path / "lab", "20 kWh", [5])
    live = snapshot(name="[b]live\x1b", job=job_state(now, allowance=drawing_on(lab), loss=2.5))
    record(tmp_path / "runs/b", replace(live, header=replace(live.header, user="ana")))
    record(tmp_path / "runs/a", snapshot(name="dead", time=now - 600))
    cut = snapshot(name="cut", status="budget_exhausted", job=job_state(now, stop="allowance"))
    record(tmp_path / "runs/x/y", cut)

    code, text = top(tmp_path / "runs")

    assert code == 0 and "25%: 5 kWh of 20 kWh" in text and "lab will run out" in text
    assert "[b]live ana running 40% 15 s 1.16 kW 1.667 Wh 30% 2.5" in text
    assert re.search("live .* cut .* allowance spent .* dead .* interrupted 40% 1.667 Wh", text)
    assert "25%: 5 kWh of 20 kWh" in top(tmp_path / "runs/b")[1]


def test_an_allowance_shows_runs_as_they_come_and_fits_the_screen(tmp_path):
    lab = write_allowance(tmp_path / "lab", "20 kWh", [])
    watched = LiveGroup(lab)
    assert "no runs yet" in drawn(group_screen(watched, 80))
    for number in range(12):
        run_dir = tmp_path / f"r{number}"
        holder = Holder(id=f"{number}", run_id="r", name="hidden", user="ben", run_dir=str(run_dir))
        need = Need(spent=Usage(), per_second=Usage(500.0), least=Usage(1000.0))
        Account(lab, holder).renew(need)
        if number:
            record(run_dir, snapshot(name=f"trial {number}"))

    watched.refresh()

    lines = drawn(group_screen(watched, 80, 16), 80).splitlines()
    assert len(lines) == 16 and "12 running" in lines[0] + drawn(group_screen(watched, 200), 200)
    assert "held" in lines[2] and lines[6].startswith("hidden") and "4 more runs" in lines[-2]


def test_a_folder_without_a_run_is_one_message(tmp_path):
    for folder, cause in ((tmp_path, "no readable greentrain ledger"), ("gone", "not a folder")):
        code, text = top(folder)
        assert code == 2 and cause in text


@pytest.mark.parametrize("leave", ["q", signal.SIGTERM])
def test_in_a_terminal_it_updates_and_puts_the_terminal_back(tmp_path, leave):
    record(tmp_path, snapshot())
    outer, inner = pty.openpty()
    found, seen = termios.tcgetattr(inner), bytearray()
    process = subprocess.Popen(
        [sys.executable, "-m", "greentrain", "top", tmp_path, "--interval", "0.1"],
        stdin=inner,
        stdout=inner,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "30"},
    )

    def shows(text):
        while select.select([outer], [], [], 0)[0]:
            seen.extend(os.read(outer, 1 << 16))
        return text in seen

    try:
        wait_until(lambda: shows(b"step 40 of"), "the first frame")
        record(tmp_path, snapshot(job=job_state(time.time(), steps=41)))
        wait_until(lambda: shows(b"step 41 of"), "an update")
        os.write(outer, b"q") if leave == "q" else process.send_signal(leave)
        wait_until(lambda: shows(b"\x1b[?1049l") and process.poll() is not None, "the exit")
        assert (process.returncode, termios.tcgetattr(inner)) == (0, found)
    finally:
        process.kill()
        os.close(outer)
        os.close(inner)
