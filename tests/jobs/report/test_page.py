import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.report_ledgers import Run, write_run
from greentrain.report.build import write_html
from greentrain.report.compare.page import render_page
from greentrain.report.compare.runs import compare_runs
from tests.jobs.report.browser import Browser
from tests.tools import need_program
from tests.unit.report.ledgers import write_full_run
from tests.unit.report.test_formats import run
from tests.unit.report.test_groups import write_allowance, write_lab
from tests.unit.report.test_groups import write_run as write_short_run

# Elements that reach beyond the window, unless they are in a table that scrolls.
OVERFLOWING = """[...document.querySelectorAll('main *')].filter(e => !e.closest('.scroll') &&
  (e.getBoundingClientRect().right > innerWidth || e.getBoundingClientRect().left < 0)).length"""
COLOURS = """(() => { const style = e => getComputedStyle(document.querySelector(e));
  return [style('section').backgroundColor, style('h1').color, style('.detail').color] })()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = Browser(need_program("chromium"), tmp_path_factory.mktemp("profile"))
    yield chromium
    chromium.close()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    write_run(run_dir, Run(nodes=6, days=0.6, attempts=2), distinct_nodes=2)
    return write_html(run_dir)


def luminance(colour):
    red, green, blue = ((int(part) / 255) ** 2.2 for part in re.findall(r"\d+", colour)[:3])
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_the_page_needs_nothing_else_and_draws_every_chart(browser, page):
    browser.open(page)
    requests = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert requests - {"data:,"} == {page.as_uri()}
    assert browser.seen("Log.entryAdded") == []
    assert browser.evaluate("document.querySelector('.verdict').innerText").startswith("Budget")
    assert browser.evaluate("document.querySelector('.tiles').getBoundingClientRect().bottom") < 800
    widths = browser.evaluate("[...document.querySelectorAll('svg')].map(e => e.getBBox().width)")
    assert len(widths) == 7 and all(600 < width <= 1000 for width in widths)


@pytest.mark.parametrize("width", [320, 768, 1400])
def test_it_fits_the_window(browser, page, width):
    browser.open(page, width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate(OVERFLOWING) == 0


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_can_be_read_in_both_schemes(browser, page, scheme):
    browser.open(page, scheme=scheme)
    ground, *inks = map(luminance, browser.evaluate(COLOURS))
    assert (ground > 0.5) == (scheme == "light")
    assert all((max(ground, ink) + 0.05) / (min(ground, ink) + 0.05) > 4.5 for ink in inks)


def test_it_prints_dark_on_white_in_a_few_pages(browser, page):
    browser.open(page, scheme="dark", media="print")
    assert luminance(browser.evaluate(COLOURS)[1]) < 0.1
    assert 2 <= len(re.findall(rb"/Type /Page\b", browser.pdf())) <= 8


def test_a_name_made_of_html_stays_text(browser, tmp_path):
    name = '"></title></style><script>document.title="x"</script><img src=x>{{7*7}}' + "W" * 100
    browser.open(write_html(write_full_run(tmp_path, name, name)), 320)
    assert browser.evaluate("document.querySelector('h1').textContent") == name
    assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
    assert browser.evaluate("document.querySelector('.flag').title").endswith(name)
    assert browser.evaluate(OVERFLOWING) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["attempt-0001", "report.html"]


def text_of(browser, selector):
    return browser.evaluate(f"document.querySelector({selector!r}).innerText")


@pytest.mark.parametrize(("width", "per_month"), [(320, True), (1200, False)])
def test_a_groups_page_shows_the_allowance_and_what_was_lost(browser, width, per_month):
    write_lab()
    write_allowance(Path("lab"), "50 kWh; 9 kg CO2e", [1] * 40, per_month=per_month)
    run("compare", "runs", "lab", "--by", "user", "-o", "lab.html")

    browser.open(page := Path("lab.html").absolute(), width)

    requests = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert requests - {"data:,"} == {page.as_uri()} and browser.seen("Log.entryAdded") == []
    assert browser.evaluate(OVERFLOWING) == 0
    assert "Failed and repeated\n\n20.8%" in text_of(browser, ".tiles")
    assert "ben\n3 kWh, 50%" in text_of(browser, ".groups")
    assert "lr=0.1, base" in text_of(browser, ".each")
    boxes = (
        "[...document.querySelectorAll('svg')].map(e => e.getBBox()).map(b => [b.width, b.height])"
    )
    drawn = browser.evaluate(boxes)
    assert len(drawn) == 3 and all(990 < x <= 1001 and 800 < y <= 1000 for x, y in drawn)
    if not per_month:  # the energy's outlook ends at its limit, and the carbon's short of that
        assert "will run out on" in text_of(browser, ".verdict")
        tops = """[...document.querySelectorAll('.allowance svg')].map(e =>
          e.querySelector('.plan').getBBox().y - e.querySelector('.bad').getBBox().y)"""
        energy, carbon = browser.evaluate(tops)
        assert abs(energy) < 1 and carbon > 300


def test_a_groups_page_stays_short_and_its_names_stay_text(browser):
    name = '"></title><script>document.title="x"</script><img src=x>{{7*7}}' + "W" * 100
    write_short_run("a", user=name, project=name, tags={name: name})
    one = compare_runs([Path("runs")])
    Path("many.html").write_text(render_page(replace(one, runs=one.runs * 10_000)))

    browser.open(Path("many.html").absolute(), 320)

    assert text_of(browser, "h1") == name and browser.evaluate(OVERFLOWING) == 0
    assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
    assert browser.evaluate("document.querySelectorAll('.each tr').length") == 501
    assert "9,501 smaller runs" in text_of(browser, ".each")
    assert browser.evaluate("document.documentElement.scrollHeight") < 5000
