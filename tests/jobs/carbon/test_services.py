import os
import subprocess
import sys
import threading
import time
from base64 import b64encode
from datetime import datetime, timezone
from pathlib import Path

import pytest
from pytest import approx

from greentrain.carbon.prediction import Forecaster
from greentrain.carbon.series import FROM_FORECAST, HELD
from greentrain.carbon.services import clients, live
from greentrain.carbon.sources import check_carbon_settings, intensity_history, open_intensity
from greentrain.core.errors import SettingError
from greentrain.core.io import http
from greentrain.core.times import parse_time
from greentrain.report.build import load_run
from greentrain.settings import Settings
from tests.tools import wait_until
from tests.unit.report.ledgers import START, write_attempt

TOKEN = "s3cr3t-t0k3n"
NOW = time.time() // 60 * 60


def iso(unix_time, form="%Y-%m-%dT%H:%M:%S.000Z"):
    return datetime.fromtimestamp(unix_time, timezone.utc).strftime(form)


def latest(grams=302, zone="DE", **more):
    return 200, {"zone": zone, "carbonIntensity": grams, "datetime": iso(NOW), **more}


def neso_rows(start, *pairs):
    return [
        {
            "from": iso(start + 1800 * index, "%Y-%m-%dT%H:%MZ"),
            "to": iso(start + 1800 * (index + 1), "%Y-%m-%dT%H:%MZ"),
            "intensity": {"actual": actual, "forecast": forecast, "index": "low"},
        }
        for index, (actual, forecast) in enumerate(pairs)
    ]


def watttime(units="lbs_co2_per_mwh"):
    meta = {"region": "CAISO_NORTH", "signal_type": "co2_moer", "units": units}
    rows = [{"point_time": iso(NOW + 300 * i), "value": 1000 - 100 * i} for i in range(3)]
    return 200, {"data": rows, "meta": {**meta, "generated_at": iso(NOW)}}


@pytest.fixture
def opened(monkeypatch):
    """Opens sources, collects their warnings in `opened.told`, and closes them."""
    monkeypatch.setenv("GREENTRAIN_ELECTRICITYMAPS_TOKEN", TOKEN)
    monkeypatch.setenv("WATTTIME_USER", "me")
    monkeypatch.setenv("WATTTIME_PASSWORD", TOKEN)
    monkeypatch.setattr(live, "FIRST_ANSWER_SECONDS", 60)
    sources = []

    def open_source(intensity, **more):
        settings = Settings.parse({"intensity": intensity, **more})
        sources.append(open_intensity(settings, lambda key, text: open_source.told.append(text)))
        return sources[-1]

    open_source.told = []
    yield open_source
    for source in sources:
        source.close()


def test_electricity_maps_is_asked_for_one_zone_and_kind(server, opened):
    server.answer = lambda request: latest(emissionFactorType="direct")
    value = opened("Electricity-Maps", region="Germany", intensity_basis="direct").at(NOW)
    assert (value.grams_per_kwh, value.place, value.filled) == (302, "DE", "")
    assert (value.signal, value.basis) == ("average", "direct")
    (request,) = server.requests
    assert (request.route, request.headers["auth-token"]) == ("/carbon-intensity/latest", TOKEN)
    assert request.query == {
        "zone": "DE",
        "emissionFactorType": "direct",
        "disableCallerLookup": "true",
    }


def electricity_maps(refuses=lambda request: False):
    """A day of past at 200, 302 now, and 100 and more from now on."""

    def answer(request):
        key = request.route.rpartition("/")[2]
        if refuses(request):
            return 401, {"error": "x", "message": "Request unauthorized for zoneKey=DE"}
        if key == "latest":
            return latest(emissionFactorType="direct")
        ahead = range(int(request.query.get("horizonHours", 24)) + 1)
        values = (
            {n: 100 + n for n in ahead} if key == "forecast" else dict.fromkeys(range(-24, 0), 200)
        )
        rows = [{"datetime": iso(NOW + 3600 * n), "carbonIntensity": v} for n, v in values.items()]
        return 200, {"zone": "DE", key: rows, "temporalGranularity": "hourly"}

    return answer


def asked(server):
    return [
        one.route.rpartition("/")[2] + one.query.get("horizonHours", "") for one in server.requests
    ]


def test_a_run_that_is_paced_gets_electricity_maps_forecast_and_past(server, opened):
    server.answer = electricity_maps()
    source = opened("electricitymaps:DE", deadline="9h", intensity_basis="direct")
    wait_until(lambda: source.series.start < NOW, "the past")

    assert asked(server) == ["latest", "forecast48", "history"]
    assert all(one.query["emissionFactorType"] == "direct" for one in server.requests)
    assert (source.at(NOW).grams_per_kwh, source.at(NOW).basis) == (302, "direct")
    assert source.at(NOW + 3600).filled == FROM_FORECAST
    grams = [rate * 3.6e6 for rate in Forecaster(source).at(NOW).per_joule["grams"]]
    assert grams[0] == approx(302) and grams[30:48] == approx(range(130, 148), abs=0.01)


def test_a_plan_with_a_shorter_forecast_gets_that(server, opened):
    server.answer = electricity_maps(lambda request: "horizonHours" in request.query)
    source = opened("electricitymaps:DE", budget="5 kg")
    wait_until(lambda: source.series.start < NOW, "the past")

    assert asked(server) == ["latest", "forecast48", "forecast", "history"]
    assert source.series.forecast_at(NOW + 24 * 3600) == 124


def test_a_plan_without_a_forecast_is_asked_once_and_hears_nothing(server, opened, monkeypatch):
    server.answer = electricity_maps(lambda request: not request.route.endswith("latest"))
    monkeypatch.setattr(clients.ElectricityMaps, "poll_seconds", 0.01)
    monkeypatch.setattr(live, "FORECAST_SECONDS", 0.0)
    source = opened("electricitymaps:DE", deadline="9h")
    wait_until(lambda: asked(server).count("latest") > 3, "more polls")

    assert [one for one in asked(server) if one != "latest"] == [
        "forecast48",
        "forecast",
        "history",
    ]
    assert source.at(NOW).grams_per_kwh == 302 and opened.told == []


def test_a_poll_keeps_the_forecast_and_an_energy_budget_asks_for_none(server, opened, monkeypatch):
    server.answer = electricity_maps()
    opened("electricitymaps:DE", budget="5 kWh").close()
    monkeypatch.setattr(clients.ElectricityMaps, "poll_seconds", 0.01)
    source = opened("electricitymaps:DE", deadline="9h")
    wait_until(lambda: asked(server).count("latest") > 4, "more polls")

    assert asked(server).count("forecast48") == 1
    assert source.series.forecast_at(NOW + 3600) == 101


def test_a_second_run_takes_the_cache_which_holds_no_token(server, opened, tmp_path):
    server.answer = lambda request: latest()
    opened("electricitymaps:DE")
    assert opened("electricitymaps:de").at(NOW).grams_per_kwh == 302
    assert len(server.requests) == 1
    (cache,) = (tmp_path / "cache" / "greentrain").iterdir()
    assert TOKEN not in cache.read_text()
    cache.write_text("torn")
    assert opened("electricitymaps:DE").at(NOW).grams_per_kwh == 302


def test_a_stale_value_is_held_and_then_replaced(server, opened):
    server.answer = lambda request: latest()
    source = opened("electricitymaps:DE")
    assert (source.at(NOW + 7200).grams_per_kwh, source.at(NOW + 7200).filled) == (302, HELD)
    late = source.at(NOW + 5 * 3600)
    assert (late.place, late.resolution, late.filled) == ("Germany", "yearly", live.NO_ANSWER)


@pytest.mark.parametrize(
    ("status", "body"),
    [(401, {"error": "x", "message": f"Invalid auth-token {TOKEN}"}), (403, b"<html>No</html>")],
)
def test_a_refusal_fails_before_training_without_the_token(server, opened, status, body):
    server.answer = lambda request: (status, body)
    with pytest.raises(SettingError, match=f"HTTP {status}") as caught:
        opened("electricitymaps:DE")
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (latest(zone="FR"), "for FR, not for DE"),
        (latest(None), "no value"),
        (latest(-5), "no value"),
        (latest("high"), "documented shape"),
        ((200, b"<html>"), "documented shape"),
        ((200, []), "documented shape"),
        ((500, {"error": {"code": "500", "message": "down"}}), "HTTP 500, 'down'"),
        ((302, {}, ("Location", "/elsewhere")), "HTTP 302"),
    ],
)
def test_a_bad_answer_falls_back_and_warns(server, opened, answer, cause):
    server.answer = lambda request: answer
    value = opened("electricitymaps:DE").at(NOW)
    assert (value.place, value.filled) == ("Germany", live.NO_ANSWER)
    assert cause in opened.told[0]
    assert len(server.requests) == 1


def test_a_stalled_service_holds_up_nothing(server, opened, monkeypatch):
    release = threading.Event()
    server.answer = lambda request: release.wait(120) and latest()
    monkeypatch.setattr(live, "FIRST_ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 120)
    source = opened("electricitymaps:DE")
    assert source.at(NOW).filled == live.NO_ANSWER
    release.set()
    wait_until(lambda: source.at(NOW).grams_per_kwh == 302, "the late answer")


def test_a_request_times_out(server, opened, monkeypatch):
    release = threading.Event()
    server.answer = lambda request: release.wait(120) and latest()
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.05)
    opened("electricitymaps:DE").at(NOW)
    release.set()
    assert "does not answer in time" in opened.told[0]


def test_retries_back_off_and_honour_retry_after(server, opened, monkeypatch):
    answers = [(500, {}), (500, {}), (429, {}, ("Retry-After", "900")), (500, {}), latest()]
    server.answer = lambda request: answers.pop(0)
    delays = []

    class Hasty(threading.Event):
        def wait(self, timeout=None):
            if threading.current_thread().name != "intensity":
                return super().wait(timeout)
            delays.append(timeout)
            return not answers

    monkeypatch.setattr(live, "Event", Hasty)
    source = opened("electricitymaps:DE")
    wait_until(lambda: len(delays) == 6, "five requests")
    assert delays == [0, 30, 60, 900, 240, 600]
    assert source.at(NOW).grams_per_kwh == 302


def test_watttime_logs_in_again_and_converts_pounds(server, opened, monkeypatch):
    tokens = ["first", "second"]

    def answer(request):
        if request.route == "/login":
            basic = "Basic " + b64encode(f"me:{TOKEN}".encode()).decode()
            known = request.headers["Authorization"] == basic
            return (200, {"token": tokens.pop(0)}) if known else (403, b"")
        expired = request.headers["Authorization"] == "Bearer first" and len(server.requests) > 2
        return (401, {"error": "expired"}) if expired else watttime()

    server.answer = answer
    monkeypatch.setattr(clients.WattTime, "poll_seconds", 0.01)
    source = opened("watttime:CAISO_NORTH")
    value = source.at(NOW)
    assert (value.grams_per_kwh, value.signal, value.filled) == (approx(453.59237), "marginal", "")
    assert source.at(NOW + 300).filled == FROM_FORECAST
    wait_until(lambda: len(server.requests) >= 5, "the second login")
    assert server.requests[4].headers["Authorization"] == "Bearer second"


def test_a_percentile_is_not_an_intensity(server, opened):
    server.answer = lambda r: (
        (200, {"token": "t"}) if r.route == "/login" else watttime("percentile")
    )
    assert opened("watttime:CAISO_NORTH").at(NOW).filled == live.NO_ANSWER
    assert "percentile" in opened.told[0]


def test_neso_uses_its_forecast_until_the_actual_is_published(server, opened):
    server.answer = lambda request: (200, {"data": neso_rows(NOW, (120, 110), (None, 130))})
    source = opened("neso")
    assert (source.at(NOW).grams_per_kwh, source.at(NOW).filled) == (120, "")
    assert (source.at(NOW + 1800).grams_per_kwh, source.at(NOW + 1800).filled) == (
        130,
        FROM_FORECAST,
    )


@pytest.mark.parametrize("wrap", [lambda region: region, lambda region: [region]])
def test_neso_by_postcode(server, opened, wrap):
    region = {"regionid": 12, "shortname": "South England", "data": neso_rows(NOW, (None, 77))}
    server.answer = lambda request: (200, {"data": wrap(region)})
    value = opened("neso:rg10 9aa").at(NOW)
    assert (value.grams_per_kwh, value.place) == (77, "South England")
    assert server.requests[0].route.endswith("/fw48h/postcode/RG10")


def test_a_finished_run_is_priced_from_a_services_past(server, tmp_path):
    server.answer = lambda request: (200, {"data": neso_rows(START, (100, 1), (300, 1))})
    run = load_run(write_attempt(tmp_path / "run"), intensity="neso")
    assert run.emissions.operational_grams == approx(200)
    assert server.requests[0].route == "/intensity/2024-01-01T00:00Z/2024-01-01T02:00Z"


def neso_by_year(request):
    """As NESO does: the half hours that end in the range, and in the year of its start."""
    start, end = request.route.split("/")[2:]
    first = parse_time(start)
    last = first + 48 * 3600 if end == "fw48h" else parse_time(end)
    ends = range(-int(-first // 1800) * 1800, int(last) + 1, 1800)
    kept = [end for end in ends if iso(end)[:4] == start[:4]]
    rows = [neso_rows(end - 1800, (200 + (end - START) / 1800, 1))[0] for end in kept]
    return (200, {"data": rows}) if first < last else (400, {})


@pytest.mark.parametrize(("start", "end"), [(-48, 48), (-4, -2), (-1, 1), (0, 3)])
def test_nesos_past_has_every_half_hour_around_new_year(server, start, end):
    server.answer = neso_by_year
    settings = Settings.parse({"intensity": "neso"})
    history = intensity_history(settings, START + start * 1800, START + end * 1800 - 1)
    found = [(value.grams_per_kwh, value.filled) for _, value in history]
    assert found == [(201 + slot, "") for slot in range(start, end)]


@pytest.mark.parametrize("minutes", [-600, -45, -15, 0, 15, 45])
def test_nesos_forecast_reaches_past_new_year(server, minutes):
    server.answer = neso_by_year
    now = START + minutes * 60
    series = clients.Neso("", Settings.parse({}), os.environ).current(now).series()
    found = [series.at(now + slot * 1800).grams_per_kwh for slot in range(90)]
    assert found == [201 + minutes // 30 + slot for slot in range(90)]


@pytest.mark.parametrize(
    ("place", "zone"),
    [
        ("US-TN", "US-TEN-TVA"),
        ("SE3", "SE-SE3"),
        ("DE-LU", "DE"),
        ("NSW1", "AU-NSW"),
        ("us-east-1", "US-MIDA-PJM"),
        ("europe-west4", "NL"),
        ("Beijing", "CN"),
        ("Québec", "CA-QC"),
        ("us-cal-ciso", "US-CAL-CISO"),
        ("US-NEW-ZONE", "US-NEW-ZONE"),
    ],
)
def test_electricity_maps_is_asked_for_its_own_zone(server, opened, place, zone):
    server.answer = lambda request: latest(zone=request.query["zone"])
    for source in (opened("electricitymaps", region=place), opened(f"electricitymaps:{place}")):
        assert (source.at(NOW).place, source.at(NOW).grams_per_kwh) == (zone, 302)


def test_a_token_from_codecarbon_is_traced_to_its_file(server, opened, monkeypatch):
    monkeypatch.delenv("GREENTRAIN_ELECTRICITYMAPS_TOKEN")
    Path(".codecarbon.config").write_text(f"[codecarbon]\nelectricitymaps_api_token={TOKEN}")
    server.answer = lambda request: (401, {})
    with pytest.raises(SettingError, match=r"electricitymaps_api_token in \.codecarbon\.config"):
        opened("electricitymaps:DE")


def test_nothing_is_requested_unless_a_service_is_named(server, opened, tmp_path):
    open_intensity(Settings.parse({"region": "DE"})).at(NOW)
    check_carbon_settings(Settings.parse({"intensity": "electricitymaps:DE"}))
    load_run(write_attempt(tmp_path / "run", intensities=(), intensity="neso"))
    assert server.requests == []


@pytest.mark.parametrize(
    ("intensity", "fix"),
    [
        ("electricitymaps:DE", "GREENTRAIN_ELECTRICITYMAPS_TOKEN"),
        ("electricitymaps", "name the zone"),
        ("electricitymaps:US-CA", "California.* has 5 zones.*'electricitymaps:US-CAL-CISO'"),
        (f"electricitymaps:{TOKEN}", "name the zone"),
        (f"electricitymap:{TOKEN}", "Did you mean 'electricitymaps'"),
        (f"https://127.0.0.1/?token={TOKEN}", "not fetched"),
        ("watttime:CAISO_NORTH", "WATTTIME_USER"),
        ("neso:../x", "postcode"),
    ],
)
def test_a_service_that_cannot_work_is_refused(intensity, fix):
    with pytest.raises(SettingError, match=fix) as caught:
        check_carbon_settings(Settings.parse({"intensity": intensity}))
    assert TOKEN not in str(caught.value)


def test_checking_imports_nothing_heavy():
    code = (
        "import sys; from greentrain.carbon.sources import *;"
        "check_carbon_settings(Settings.parse({'region': 'us-west1', 'intensity': 'neso'}));"
        "heavy = 'numpy pandas codecarbon pycountry http.client charset_normalizer'.split();"
        "print(set(heavy) & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
