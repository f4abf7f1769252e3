import json
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from greentrain.carbon import series as rules
from greentrain.carbon.intensity import Intensity
from greentrain.carbon.series import IntensitySeries, RatePoint
from greentrain.carbon.sources import load_series, open_intensity
from greentrain.core.errors import SettingError
from greentrain.settings import Settings

FIRST = datetime(2024, 1, 12, 22, tzinfo=timezone.utc)
TIMES = [FIRST + timedelta(hours=hour) for hour in range(4)]
VALUES = [134.25, 98.5, 410.0, 57.125]
CLEAN = [RatePoint(time.timestamp(), value) for time, value in zip(TIMES, VALUES, strict=True)]
HEADER = "time (UTC),intensity (g/kWh)\n"
OLD = "Datetime (UTC),Country,Zone Name,Zone Id,Carbon Intensity gCO₂eq/kWh (direct),"
OLD += "Carbon Intensity gCO₂eq/kWh (LCA),Low Carbon Percentage,Data Source\r\n"
NEW = "Datetime (UTC),Country,Zone name,Zone id,Carbon intensity gCO₂eq/kWh (direct),"
NEW += "Carbon intensity gCO₂eq/kWh (Life cycle),Renewable energy percentage (RE%),Data source\n"
SPELLINGS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%MZ",
    "%Y-%m-%dT%H:%M:%S.000+00:00",
    "%Y/%m/%d %H:%M UTC",
    "%Y%m%dT%H%M%SZ",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y %H:%M",
    "%m/%d/%y %I:%M %p",
    "%d-%b-%y %H:%M",
    "%B %d, %Y %H:%M",
    "%a, %d %b %Y %H:%M:%S GMT",
]


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="grid.csv", **settings):
        (tmp_path / name).write_bytes(text.encode())
        return load_series(Settings.parse({"intensity": name, **settings}))

    return read_text


@given(
    spelling=st.sampled_from(SPELLINGS),
    separator=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    top=st.sampled_from(["", "\ufeff", "Grid data, 2024\n\n", "sep=;\n", "# by; us\n;;\n"]),
    end=st.sampled_from(["\n", "\r\n", "\n\n", "\r"]),
    footer=st.sampled_from(["", "Source: the operator"]),
    order=st.permutations(range(4)),
)
def test_files_as_saved_equal_the_clean_one(
    tmp_path_factory, spelling, separator, mark, top, end, footer, order
):
    rows = [("Time (UTC)", "Intensity g/kWh")]
    rows += [(TIMES[i].strftime(spelling), str(VALUES[i]).replace(".", mark)) for i in order]
    lines = [separator.join(f'"{c}"' if separator in c else c for c in row) for row in rows]
    path = tmp_path_factory.mktemp("grid") / "grid.csv"
    path.write_bytes((top + end.join([*lines, footer])).encode())
    assert load_series(Settings.parse({"intensity": str(path)})).points == CLEAN


@pytest.mark.parametrize(
    ("header", "spell", "settings"),
    [
        (HEADER, lambda t: t.astimezone(timezone(timedelta(hours=-5.5))).isoformat(), {}),
        (HEADER, lambda t: f"{t.timestamp():.0f}", {}),
        (HEADER, lambda t: f"{t.timestamp() * 1000:.0f}", {}),
        (HEADER, lambda t: f"{t.timestamp() / 86400 + 25569:.6f}", {}),
        ("date UTC,hour,carbon_intensity\n", lambda t: f"{t:%Y-%m-%d,%H:%M}", {}),
        ("time,value\nUTC,g/kWh\n", lambda t: f"{t:%F %R}", {}),
        ("Time,Intensity (G Co2/K Wh)\n", datetime.isoformat, {}),
        ("", datetime.isoformat, {"intensity_unit": "g/kWh"}),
        ("time (UTC+1),g_per_kwh\n", lambda t: f"{t + timedelta(hours=1):%F %R}", {}),
        (
            "time,gCO2/kWh\n",
            lambda t: f"{t + timedelta(hours=9):%F %R}",
            {"intensity_timezone": "Asia/Tokyo"},
        ),
    ],
)
def test_other_layouts(read, header, spell, settings):
    body = "".join(f"{spell(time)},{value}\n" for time, value in zip(TIMES, VALUES, strict=True))
    assert read(header + body, **settings).points == CLEAN


def test_the_hour_that_comes_twice(read):
    hours = "".join(f"2024-10-27 0{hour}:00,{10 + i}\n" for i, hour in enumerate((1, 2, 2, 3)))
    series = read("time,g/kWh\n" + hours, intensity_timezone="Europe/Paris")
    assert [time - series.start for time in series.times] == [0, 3600, 7200, 10800]


@pytest.mark.parametrize("header", [OLD, NEW])
def test_electricity_maps_exports(read, header):
    text = header + "2024-01-12 22:00:00,Germany,Germany,DE,130.5,175.5,80.1,entsoe.eu\n"
    value = read(text).at(FIRST.timestamp())
    assert (value.grams_per_kwh, value.basis, value.place) == (175.5, "life-cycle", "DE")
    value = read(text, intensity_basis="direct").at(FIRST.timestamp())
    assert (value.grams_per_kwh, value.basis, value.signal) == (130.5, "direct", "average")


def test_region_picks_one_of_many_zones(read):
    text = NEW + "2024-01-01 00:00:00,France,France,FR,18,33,1,x\n"
    text += "2024-01-01 00:00:00,USA,PJM,US-MIDA-PJM,328,400,1,x\n"
    for region, grams in (("FRA", 33), ("us-mida-pjm", 400)):
        value = read(text, "2024_yearly.csv", region=region).at(FIRST.timestamp())
        assert (value.grams_per_kwh, value.resolution, value.filled) == (grams, "yearly", "")
    with pytest.raises(SettingError, match="holds 2 zones"):
        read(text)


def test_neso_export_falls_back_on_its_forecast(read):
    series = read(
        "Datetime (UTC),Actual Carbon Intensity (gCO2/kWh),Forecast Carbon Intensity (gCO2/kWh),"
        "Index\n2024-01-12T22:00Z,60,70,low\n2024-01-12T22:30Z,,80,low\n"
    )
    first, second = series.at(series.start), series.at(series.start + 1800)
    assert (first.grams_per_kwh, first.basis, series.forecast_at(series.start)) == (
        60,
        "direct",
        70,
    )
    assert (second.grams_per_kwh, second.filled) == (80, rules.FROM_FORECAST)


def test_watttime_files_are_marginal_and_in_pounds(read):
    reply = {
        "data": [{"point_time": "2024-01-12T22:00:00+00:00", "value": 1000}],
        "meta": {"region": "X", "signal_type": "co2_moer", "units": "lbs_co2_per_mwh"},
    }
    for series in (
        read("point_time,value\n2024-01-12 22:00:00+00:00,1000\n"),
        read(json.dumps(reply), "saved.json"),
    ):
        value = series.at(FIRST.timestamp())
        assert (value.grams_per_kwh, value.signal) == (approx(453.59237), "marginal")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,value\n2024-01-12T22:00Z,300", "no unit.*intensity_unit"),
        ("time,intensity\n2024-01-12T22:00Z,0.3", "no unit"),
        ("time,g/kWh\n2024-01-12 22:00,300", "line 2.*no time zone.*intensity_timezone"),
        (HEADER + "2024-01-12 22:00 CST,300", "CST is ambiguous"),
        (HEADER + "01/02/2024 00:00,300", "line 2.*day or the month.*intensity_date_order"),
        (HEADER + "2024-02-30 00:00,300", "line 2.*not a valid time"),
        (HEADER + "2024-01-12 22:00,300\nsoon,200", "line 3.*not a time"),
        (HEADER + "2024-01-12 22:00,300\n2024-01-12 22:00,200", "line 3.*twice"),
        (HEADER + "2024-01-12 22:00,300\n2024-01-12 23:00,high", "line 3.*not a number"),
        (HEADER + "2024-01-12 22:00,-999", "line 2.*outside 0 to"),
        (HEADER + "2024-01-12 22:00,300,5", "line 2.*decimal commas"),
        (HEADER + "2024-01-12 22:00,", "no intensity values"),
        ("time UTC;g/kWh\n2024-01-12 22:00;1,234", "line 2.*thousands mark"),
        (
            "time UTC,a,b\n2024-01-12 22:00,1,2",
            "any of 'a' and 'b'.*intensity_column.*intensity_unit",
        ),
        (HEADER, "no row with a time"),
        ("", "no row with a time"),
        ("t\0i\0m\0e\0", "UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, text, message):
    with pytest.raises(SettingError, match=message):
        read(text)


def test_the_day_order_can_be_given(read):
    text = HEADER + "01/02/2024 00:00,300"
    assert read(text, intensity_date_order="dmy").start - read(
        text, intensity_date_order="mdy"
    ).start == approx(30 * 86400)


def test_a_file_from_another_time_warns(read):
    read(HEADER + "2024-01-12 22:00,300")
    told = []
    open_intensity(Settings.parse({"intensity": "grid.csv"}), lambda key, text: told.append(text))
    assert "no value for now" in told[0]


def test_the_rule_for_gaps():
    hours = [hour for hour in range(24 * 5) if not 48 <= hour < 72]
    points = [RatePoint(hour * 3600.0, 100.0 + hour % 24) for hour in hours]
    series = IntensitySeries(points, Intensity(0, "test"))
    for hour, expected in {
        -2: (100, rules.FIRST_HELD),
        47.9: (123, ""),
        50.9: (123, rules.HELD),
        51.5: (103, rules.NEARBY_MEAN),
        72: (100, ""),
        24 * 40 + 5: (105, rules.OVERALL_MEAN),
    }.items():
        value = series.at(hour * 3600)
        assert (value.grams_per_kwh, value.filled) == expected


@given(st.sets(st.integers(0, 120), min_size=1), st.floats(-4e4, 3e5), st.floats(0, 1))
def test_history_agrees_with_every_look_up(slots, start, share):
    series = IntensitySeries(
        [RatePoint(slot * 1800.0, slot) for slot in slots], Intensity(0, "test")
    )
    time = start + share * 1e5
    in_force = [value for since, value in series.history(start, start + 1e5 + 1) if since <= time]
    assert in_force[-1] == series.at(time)
