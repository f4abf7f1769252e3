"""Series in the shapes that markets and grid operators publish, with made-up values."""

from datetime import datetime
from pathlib import Path

import pytest
from pytest import approx

from greentrain.carbon.prices import open_prices
from greentrain.carbon.sources import load_series, open_intensity
from greentrain.core.errors import SettingError
from greentrain.core.io import csv_files
from greentrain.settings import Settings

HOUR = 3600


def utc(text):
    return datetime.fromisoformat(f"{text}+00:00").timestamp()


def prices(text, currency="EUR", warn=None, **settings):
    Path("prices.csv").write_text(text, encoding="utf-8")
    given = {"price": f"9 {currency}/kWh", "price_series": "prices.csv", **settings}
    return open_prices(Settings.parse(given), warn)


def intensities(text, **settings):
    Path("grid.csv").write_text(text, encoding="utf-8")
    return load_series(Settings.parse({"intensity": "grid.csv", **settings}))


def hourly(series, start, hours, scale=1, step=HOUR):
    """The value in the middle of each step from `start` on, and None in a gap."""
    values = (series.value_at(utc(start) + step * (n + 0.5)) for n in range(hours))
    return [None if value.is_gap else round(value.per_kwh * scale, 6) for value in values]


# Each has 80 and then -5 per MWh, for the two hours from 2025-02-03 08:00 UTC.
PRICE_EXPORTS = {
    "ENTSO-E, old": (
        '"MTU (CET/CEST)","Day-ahead Price [EUR/MWh]","Currency","BZN|NL"\n'
        '"03.02.2025 09:00 - 03.02.2025 10:00","80.00","EUR"\n'
        '"03.02.2025 10:00 - 03.02.2025 11:00","-5.00","EUR"\n'
        '"03.02.2025 11:00 - 03.02.2025 12:00","n/e",""\n',
        {},
    ),
    "ENTSO-E, currency in a column": (
        '"MTU (UTC)","Day-ahead Price [Currency/MWh]","Currency","BZN|GB"\n'
        '"03.02.2025 08:00 - 03.02.2025 09:00","80.00","GBP"\n'
        '"03.02.2025 09:00 - 03.02.2025 10:00","-5.00","GBP"\n',
        {"currency": "GBP"},
    ),
    "ENTSO-E, two auctions": (
        "MTU (CET/CEST),Area,Sequence,Day-ahead Price (EUR/MWh),Intraday Period (CET/CEST),"
        "Intraday Price (EUR/MWh)\n"
        "03/02/2025 09:00:00 - 03/02/2025 10:00:00,BZN|DE-LU,Sequence Sequence 2,70,,\n"
        "03/02/2025 09:00:00 - 03/02/2025 10:00:00,BZN|DE-LU,Sequence Sequence 1,80,,\n"
        "03/02/2025 10:00:00 - 03/02/2025 11:00:00,BZN|DE-LU,Sequence Sequence 1,-5,,\n",
        {},
    ),
    "SMARD": (
        "Datum von;Datum bis;∅ Anrainer DE/LU [€/MWh] Originalauflösungen;"
        "DE/AT/LU [€/MWh] Originalauflösungen;Deutschland/Luxemburg [€/MWh] Originalauflösungen\n"
        "03.02.2025 09:00;03.02.2025 10:00;1.204,50;-;80,00\n"
        "03.02.2025 10:00;03.02.2025 11:00;3,00;-;-5,00\n",
        {"region": "DE"},
    ),
    "SMARD, English": (
        "Start date;End date;Denmark 1 [€/MWh] Calculated resolutions;"
        "Denmark 2 [€/MWh] Calculated resolutions\n"
        "Feb 3, 2025 9:00 AM;Feb 3, 2025 10:00 AM;1,204.50;80.00\n"
        "Feb 3, 2025 10:00 AM;Feb 3, 2025 11:00 AM;3.00;-5.00\n",
        {"region": "DK2"},
    ),
    "SMARD, old": (
        "Datum;Anfang;Ende;Belgien[€/MWh];Österreich[€/MWh]\n"
        "03.02.2025;09:00;10:00;1,00;80,00\n03.02.2025;10:00;11:00;2,00;-5,00\n",
        {"region": "Austria", "intensity_timezone": "Europe/Berlin"},
    ),
    "Nord Pool": (
        "Delivery Start (CET);Delivery End (CET);SE3 Price (SEK);SE4 Price (SEK)\n"
        "03.02.2025 09:00:00;03.02.2025 10:00:00;80.00;1\n"
        "03.02.2025 10:00:00;03.02.2025 11:00:00;-5.00;2\n",
        {"region": "SE3", "currency": "SEK"},
    ),
    "Nord Pool, old": (
        "Elspot Prices in EUR/MWh;;;;\nData was last updated 04-02-2025;;;;\n;Hours;SYS;FI;Oslo\n"
        "03-02-2025;09\u00a0-\u00a010;1,5;2,5;80\n03-02-2025;10\u00a0-\u00a011;1,5;2,5;-5\n",
        {"price_column": "oslo"},
    ),
    "Energinet": (
        "HourUTC;HourDK;PriceArea;SpotPriceDKK;SpotPriceEUR\n"
        "2025-02-03 09:00;2025-02-03 10:00;DK1;-5,000000;-0,670000\n"
        "2025-02-03 09:00;2025-02-03 10:00;DK2;7,460000;1,000000\n"
        "2025-02-03 08:00;2025-02-03 09:00;DK2;7,460000;1,000000\n"
        "2025-02-03 08:00;2025-02-03 09:00;DK1;80,000000;10,720000\n",
        {"region": "DK1", "currency": "DKK"},
    ),
    "Octopus Agile": (
        "Period from,Period to,Agile Export price (p/kWh),Agile Import price (p/kWh)\n"
        "03/02/2025 08:00,03/02/2025 09:00,3,8\n03/02/2025 09:00,03/02/2025 10:00,0,-0.5\n",
        {"currency": "GBP"},
    ),
    "Octopus, from its API": (
        "value_exc_vat,value_inc_vat,valid_from,valid_to\n"
        "-0.5,-0.525,2025-02-03T09:00:00Z,2025-02-03T10:00:00Z\n"
        "8,8.4,2025-02-03T08:00:00Z,2025-02-03T09:00:00Z\n",
        {"currency": "GBP", "price_column": "value_exc_vat"},
    ),
    "AEMO": (
        "REGION,SETTLEMENTDATE,TOTALDEMAND,RRP,PERIODTYPE\n"
        "VIC1,2025/02/03 19:00:00,5100.5,80,TRADE\nVIC1,2025/02/03 20:00:00,5000,-5,TRADE\n",
        {"currency": "AUD"},
    ),
    "EIA": (
        "Day-ahead prices\nHourly\nSource: EIA\nUTC Timestamp (Interval Ending),"
        "Local Timestamp Pacific Time (Interval Beginning),Local Date,Hour Number,NP-15 LMP,"
        "SP-15 LMP,SP-15 (Loss)\n"
        "2025-02-03 09:00:00,2025-02-03 00:00:00,2025-02-03,1,3,80,0.5\n"
        "2025-02-03 10:00:00,2025-02-03 01:00:00,2025-02-03,2,4,-5,0.5\n",
        {"currency": "USD", "price_column": "SP-15 LMP"},
    ),
    "Ember": (
        "Country,ISO3 Code,Datetime (Local),Datetime (UTC),Price (EUR/MWhe)\n"
        "Spain,ESP,2025-02-03 09:00:00,2025-02-03 08:00:00,1\n"
        "Greece,GRC,2025-02-03 10:00:00,2025-02-03 08:00:00,80\n"
        "Greece,GRC,2025-02-03 11:00:00,2025-02-03 09:00:00,-5\n",
        {"region": "GR"},
    ),
    "a number for the hour's end": (
        "Date,Hour Ending,price ($/MWh)\n2025-02-03,3,80\n2025-02-03,4,-5\n",
        {"currency": "CAD", "intensity_timezone": "America/Winnipeg"},
    ),
    "an offset beats a name": (
        "time,stamp,c€/kWh\n2025-02-03 03:00,2025-02-03T09:00+01:00,8\n"
        "2025-02-03 04:00,2025-02-03T10:00+01:00,-0.5\n",
        {"intensity_timezone": "UTC"},
    ),
    "a spreadsheet's day numbers, beside a local hour": (
        "UTC time,Hour,EUR/MWh\n45691.333333,3,80\n45691.375,4,-5\n",
        {},
    ),
    "a spreadsheet's format for money": (
        "time,price (EUR/MWh)\n2025-02-03T08:00Z,€80.00\n2025-02-03T09:00Z,-€ 5.00\n",
        {},
    ),
    "a negative price in brackets": (
        "time,price ($/MWh)\n2025-02-03T08:00Z,$80.00\n2025-02-03T09:00Z,($5.00)\n",
        {"currency": "USD"},
    ),
    "money after the number": (
        "time;spot\n2025-02-03T08:00Z;0,08 €\n2025-02-03T09:00Z;-0,005 EUR\n",
        {"price_unit": "EUR/kWh"},
    ),
    "no names": (
        "2025-02-03T08:00Z,7000,80\n2025-02-03T09:00Z,7100,-5\n",
        {"price_column": "3", "price_unit": "EUR/MWh"},
    ),
    "units in a row": ("time (UTC),spot\n,€/MWh\n2025-02-03 08:00,80\n2025-02-03 09:00,-5\n", {}),
    "a forecast of something else": (
        "time,wind forecast (MW),price (EUR/MWh)\n"
        "2025-02-03T08:00Z,1,80\n2025-02-03T09:00Z,2,-5\n2025-02-03T10:00Z,3,\n",
        {},
    ),
}


@pytest.mark.parametrize("name", PRICE_EXPORTS)
def test_a_price_export(name):
    text, settings = PRICE_EXPORTS[name]
    assert hourly(prices(text, **settings), "2025-02-03 07:00", 4, 1e3) == [None, 80, -5, None]


# Each has 300 and then 40 g/kWh for the same two hours.
INTENSITY_EXPORTS = {
    "RTE": (
        "Périmètre\tNature\tDate\tHeures\tConsommation\tPrévision J\tTaux de Co2\n"
        "France\tDonnées\t2025-02-03\t09:00\t48000\t47000\t300\t\n"
        "France\tDonnées\t2025-02-03\t10:00\t49000\t47000\t40\t\n"
        "France\tDonnées\t2025-02-03\t11:00\t\tND\tND\t\nRTE n'est pas responsable, ni tenu.\n",
        {},
    ),
    "Energinet": (
        "Minutes5UTC;Minutes5DK;PriceArea;CO2Emission\n"
        "2025-02-03 09:00;2025-02-03 10:00;DK2;40,000000\n"
        "2025-02-03 08:00;2025-02-03 09:00;DK1;1,000000\n"
        "2025-02-03 08:00;2025-02-03 09:00;DK2;300,000000\n",
        {"region": "DK-DK2"},
    ),
    "EIA": (
        "BA,UTC time,Local date,Hour,Local time,Demand,"
        "CO2 Emissions Intensity for Generated Electricity,"
        "CO2 Emissions Intensity for Consumed Electricity\n"
        'TVA,2/3/2025 9:00,2/3/2025,3,2/3/2025 3:00,"18,100",0.9,0.66138678656\n'
        'TVA,2/3/2025 10:00,2/3/2025,4,2/3/2025 4:00,"18,200",0.9,0.08818490487\n',
        {"intensity_date_order": "mdy"},
    ),
    "ends of hours": (
        "UTC Time at End of Hour,g/kWh\n2025-02-03 09:00,300\n2025-02-03 10:00,40\n",
        {},
    ),
    "one column of many": (
        "time (UTC),solar,mean_ci,coal\n2025-02-03 08:00,5,300,9\n2025-02-03 09:00,6,40,8\n",
        {"intensity_column": "Mean CI", "intensity_unit": "g/kWh"},
    ),
    "zones as columns": (
        "time,intensity_FR,intensity_PL\n2025-02-03T08:00Z,5,300\n2025-02-03T09:00Z,6,40\n",
        {"region": "Poland", "intensity_unit": "g/kWh"},
    ),
    "units in a row": (
        "time (UTC),carbon\n,kg/kWh\n2025-02-03 08:00,0.3\n2025-02-03 09:00,0.04\n",
        {},
    ),
    "no value in the first row": (
        "zone,time,g/kWh\nPL,2025-02-03T07:00Z,\nPL,2025-02-03T08:00Z,300\n"
        "PL,2025-02-03T09:00Z,40\n",
        {},
    ),
}


@pytest.mark.parametrize("name", INTENSITY_EXPORTS)
def test_an_intensity_export(name):
    text, settings = INTENSITY_EXPORTS[name]
    assert hourly(intensities(text, **settings), "2025-02-03 07:00", 4) == [None, 300, 40, None]


@pytest.mark.parametrize(
    ("text", "end"),
    [
        (
            "Country,Year,Intensity (gCO2/kWh)\nItaly,2024,9\nItaly,2025,260\nPeru,2025,1\n",
            "2026-01",
        ),
        (
            "Area,ISO 3 code,Year,Variable,Unit,Value,YoY % change\nItaly,ITA,2025,Wind,TWh,23,1\n"
            "Italy,ITA,2025,CO2 intensity,gCO2/kWh,260,-4\nEU,,2025,CO2 intensity,gCO2/kWh,9,2\n",
            "2026-01",
        ),
        (
            "Area,Year,Electricity source,Generation (TWh),Emissions intensity (gCO2e/kWh)\n"
            "Italy,2025,Gas,110,490\nItaly,2025,Total generation,270,260\n",
            "2026-01",
        ),
        (
            "Area,Country code,Year,Variable,Unit,Value,YoY % change\nItaly,ITA,2025,Gas,GW,23,1\n"
            "Italy,ITA,2025,CO2 intensity,gCO2/kWh,260,-4\n",
            "2026-01",
        ),
        ("month,g/kWh\n2025-01,9\n2025-02,260\n", "2025-03"),
        ("Month;g/kWh\nFebruary 2025;260\n", "2025-03"),
        ("Year,Month,real-time g/kWh\n2025,2025-01,2000\n2025,2025-02,260\n", "2025-03"),
        ("Year,Month,g/kWh\n2025,1,9\n2025,2,260\n", "2025-03"),
        ("Date,g/kWh\n2025-01-01,9\n2025-02-01,260\n2025-03-01,9\n2025-04-01,9\n", "2025-03"),
    ],
)
def test_years_and_months(text, end):
    series, last = intensities(text, region="IT"), utc(f"{end}-01 00:00") - 1
    for time in (utc("2025-02-03 08:00"), last):
        value = series.at(time)
        assert (value.grams_per_kwh, value.filled, value.resolution) == (260, "", "yearly")
    assert series.at(last + 2) != series.at(last)


AUTUMN = [("01:00", "02:00"), ("02:00", "02:00"), ("02:00", "03:00"), ("03:00", "04:00")]


@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("MTU (CET/CEST)", "26.10.2025 {0} - 26.10.2025 {1}"),
        ("Delivery Start (CET);Delivery End (CET)", "26.10.2025 {0}:00;26.10.2025 {1}:00"),
        ("hour ending (CET)", "26.10.2025 {1}"),
        ("Date;Time (Europe/Paris)", "2025-10-26;{0}"),
    ],
)
def test_the_day_when_clocks_go_back(header, row, step):
    rows = [f"{row.format(*times)};{n}" for n, times in enumerate(AUTUMN)]
    series = prices("\n".join([f"{header};EUR/kWh", *rows[::step]]))
    assert hourly(series, "2025-10-25 23:00", 5) == [0, 1, 2, 3, None]


def test_a_label_tells_the_two_hours_apart():
    series = prices(
        "MTU (CET/CEST),EUR/kWh\n26/10/2025 02:00:00 (CET) - 26/10/2025 03:00:00,2\n"
        "26/10/2025 02:00:00 (CEST) - 26/10/2025 02:00:00 (CET),1\n"
        "26/10/2025 03:00:00 - 26/10/2025 04:00:00,3\n"
    )
    assert hourly(series, "2025-10-26 00:00", 3) == [1, 2, 3]


def test_the_day_when_clocks_go_forward():
    hours = ((1, "1"), (2, ""), (3, "3"), (4, "4"))
    rows = (f"30.03.2025 0{n}:00 - 30.03.2025 0{n + 1}:00,{value}" for n, value in hours)
    series = prices("\n".join(["MTU (CET/CEST),EUR/kWh", *rows]))
    assert hourly(series, "2025-03-30 00:00", 4) == [1, 3, 4, None]


def test_rte_repeats_the_next_hour_for_the_skipped_one_and_fills_every_second_row():
    rows = [
        f"France;2025-03-30;0{hour}:{minute:02};50000;{'' if minute % 30 else value}"
        for hour, value in ((1, 10), (2, 30), (3, 30))
        for minute in (0, 15, 30, 45)
    ]
    series = intensities("\n".join(["Périmètre;Date;Heures;Consommation;Taux de Co2", *rows]))
    assert hourly(series, "2025-03-30 00:00", 7, step=900) == [10] * 4 + [30] * 3


@pytest.mark.parametrize("name", ["time", "interval end"])
def test_hours_and_then_quarters_in_one_file(name):
    edges = [*range(0, 3 * HOUR, HOUR), *range(3 * HOUR, 5 * HOUR + 1, 900)]
    times = edges[:-1] if name == "time" else edges[1:]
    rows = (f"{utc('2025-09-30 00:00') + time:.0f},{n}" for n, time in enumerate(times))
    series = prices("\n".join([f"{name},EUR/kWh", *rows]))
    found = hourly(series, "2025-09-30 00:00", 21, step=900)
    assert found == [0] * 4 + [1] * 4 + [2] * 4 + [*range(3, 11), None]


@pytest.mark.parametrize(
    "text",
    [
        "time,EUR/kWh\n2025-02-03T08:00Z,1\n2025-02-03T09:00Z,-\n2025-02-03T10:00Z,3\n",
        "time,EUR/kWh\n2025-02-03T08:00Z,1\n2025-02-03T09:00Z\n2025-02-03T10:00Z,3\n",
        "from,to,EUR/kWh\n2025-02-03T08:00Z,2025-02-03T08:59Z,1\n"
        "2025-02-03T10:00Z,2025-02-03T10:59:59Z,3\n",
    ],
)
def test_a_missing_hour_is_a_gap(text):
    assert hourly(prices(text), "2025-02-03 08:00", 4) == [1, None, 3, None]


@pytest.mark.parametrize(
    ("header", "settings", "message"),
    [
        ("load,price (p/kWh)", {}, "is in pence, but price is in EUR"),
        ("load,price (ct/kWh)", {"currency": "GBP"}, "is in ct, but price is in GBP"),
        ("load,price (€/MWh)", {"currency": "USD"}, "is in €, but price is in USD"),
        ("load,price (US$/MWh)", {"currency": "AUD"}, "but price is in AUD"),
        ("load,pris (øre/kWh)", {}, "is in øre"),
        ("load,SPOTPRICENOK", {"price_unit": "EUR/MWh"}, "is in NOK"),
        ("load,price (HUF/kWh)", {}, "is in HUF"),
        ("load,PriceDKK", {"price_unit": "EUR/MWh"}, "is in DKK"),
        ("load,price", {"price_unit": "GBP/MWh"}, "price_unit is in GBP"),
        ("load,price", {"price_unit": "MWh"}, "price_unit: 'MWh' is not a unit of price"),
        ("load,price (EUR/MWh)", {"price_unit": "EUR/kWh"}, "a unit other than price_unit"),
        ("load,price", {}, "no unit for 'price'. Set price_unit"),
        ("load,RRP", {}, "'load' and 'RRP'. Set price_column.*and price_unit"),
        ("load,RRP", {"price_column": "RPP"}, "price_column: .* Did you mean 'RRP'"),
        ("FI €/MWh,EE €/MWh", {"region": "SE3"}, "Set price_column"),
        ("buy €/MWh,sell €/MWh", {"price_column": "MWh"}, "more than one column"),
    ],
)
def test_what_is_in_doubt_names_its_setting(header, settings, message):
    with pytest.raises(SettingError, match=message):
        prices(f"time,{header}\n2025-02-03T08:00Z,7000,80\n", **settings)


@pytest.mark.parametrize(
    ("unit", "cell"), [("EUR/MWh", "$80"), ("ct/kWh", "0.3 €"), ("€/kWh", "8 ct")]
)
def test_a_cell_in_other_money_than_its_column_is_refused(unit, cell):
    with pytest.raises(SettingError, match=r"line 2: .* is not a number"):
        prices(f"time,price ({unit})\n2025-02-03T08:00Z,{cell}\n")


@pytest.mark.parametrize(
    ("header", "cells", "here", "elsewhere"),
    [
        ("Area,EUR/MWh", "BZN|IT-North,80", ["IT", "eu-south-1", "world"], ["DE", "Sicily"]),
        ("EUR/MWh,BZN|DE-LU", "80", ["DE", "LU", "eu-central-1"], ["AT"]),
        ("SE3 [€/MWh] Originalauflösungen", "80", ["SE", "SE3", "eu-north-1"], ["SE4"]),
        ("Country,EUR/MWh", "Denmark,80", ["DK1"], ["SE"]),
        ("BA,EUR/MWh", "CISO,80", ["US", "California"], ["Texas"]),
        ("ID price (EUR/MWh)", "80", ["DE"], []),
        ("zone,EUR/MWh", "our campus,80", ["DE"], []),
    ],
)
def test_a_file_of_another_zone_is_used_with_a_warning(header, cells, here, elsewhere):
    for region in here + elsewhere:
        series = prices(f"time,{header}\n2025-02-03T08:00Z,{cells}\n", region=region)
        assert hourly(series, "2025-02-03 08:00", 1, 1e3) == [80]
        said = [f"but region is {region}" in text for text in series.doubts]
        assert said == [True] * (region in elsewhere)


@pytest.mark.parametrize(
    ("settings", "start", "said"),
    [
        ({"intensity_timezone": "Europe/Berlin"}, "08:00", []),
        ({"intensity_timezone": "UTC"}, "09:00", ["grid.csv is read in UTC"]),
        (
            {"intensity_timezone": "UTC", "price": "1 EUR/kWh", "price_series": "own.csv"},
            "08:00",
            ["grid.csv is read in Europe/Paris"],
        ),
        ({"region": "DE"}, "08:00", ["grid.csv holds the intensity of France, but region is DE"]),
    ],
)
def test_a_run_hears_where_its_settings_and_an_export_disagree(settings, start, said):
    Path("grid.csv").write_text(INTENSITY_EXPORTS["RTE"][0], encoding="utf-8")
    told = {}
    series = open_intensity(Settings.parse({"intensity": "grid.csv", **settings}), told.setdefault)
    del told["intensity-gap"]
    assert hourly(series, f"2025-02-03 {start}", 2) == [300, 40]
    assert [text.partition(". ")[0] for text in told.values()] == said


def test_zones_as_rows_need_a_region():
    text, _ = PRICE_EXPORTS["Energinet"]
    for settings in ({}, {"region": "DK"}):
        with pytest.raises(SettingError, match="Set region to one of them: 'DK1' and 'DK2'"):
            prices(text, **settings)


def test_another_zone_never_stands_in_for_a_column_of_text():
    with pytest.raises(SettingError, match="line 2: 'high' under 'FI' is not a number"):
        prices("time,FI,EE\n2025-02-03T08:00Z,high,2\n", region="FI", price_unit="EUR/MWh")


def test_a_short_row_is_refused_if_its_values_may_have_moved():
    text = "time,FI €/MWh,EE €/MWh,note\n2025-02-03T08:00Z,1,2\n2025-02-03T09:00Z,3,4,new\n"
    assert hourly(prices(text, region="FI"), "2025-02-03 08:00", 2, 1e3) == [1, 3]
    with pytest.raises(SettingError, match="line 4: it has 2 cells and the header has 4"):
        prices(text + "2025-02-03T10:00Z,6\n", region="FI")


def test_a_file_of_many_batches_keeps_its_rows_and_lines(monkeypatch):
    monkeypatch.setattr(csv_files, "_BATCH_CELLS", 0)
    header = "zone,time,g/kWh"
    rows = [f"{zone},{1738569600 + HOUR * n},{n}" for n in range(20) for zone in ("FR", "PL")]
    rows[15:15] = ["", "# the next download", header]
    text = "\n".join([header, *rows])
    assert hourly(intensities(text, region="PL"), "2025-02-03 08:00", 20) == [*range(20)]
    with pytest.raises(SettingError, match="line 44: 'x19' under 'g/kWh' is not a number"):
        intensities(text.replace(",19", ",x19"), region="PL")


def test_running_off_the_end_of_a_file_warns_once():
    told = []
    text = "time,EUR/kWh,g/kWh\n2000-01-01T00:00Z,1,5\n2100-01-01T00:00Z,2,6\n"
    series = prices(text, warn=lambda key, text: told.append(key))
    settings = Settings.parse({"intensity": "prices.csv"})
    grid = open_intensity(settings, lambda key, text: told.append(key))
    for time, expected in ((0, []), (1e10, ["price-gap", "intensity-gap"])):
        for _ in range(2):
            series.surcharge(series.start + time)
            grid.at(series.start + time)
        assert told == expected
    assert series.surcharge(series.start) * 3.6e6 == approx(1 - 9)
