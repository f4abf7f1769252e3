"""Price files, and the settings that go with them."""

import pytest

from greentrain.carbon.intensity import ConstantIntensity, Intensity
from greentrain.carbon.prediction import Forecaster
from greentrain.carbon.prices import open_prices
from greentrain.core.errors import SettingError
from greentrain.settings import Settings

NOON = 1709294400  # 2024-03-01 12:00Z


def read(tmp_path, text, price="0.3 EUR/kWh"):
    (tmp_path / "prices.csv").write_text(text)
    return open_prices(Settings.parse({"price": price, "price_series": f"{tmp_path}/prices.csv"}))


def planned(prices, now):
    ahead = Forecaster(ConstantIntensity(Intensity(1.0, "test")), prices).at(now)
    return [rate * 3.6e6 for rate in ahead.per_joule["cost"]]


@pytest.mark.parametrize("hours_early", [0, 2])
def test_outside_the_file_the_plan_expects_the_usual_price(tmp_path, hours_early):
    prices = read(tmp_path, f"time,forecast EUR/MWh\n{NOON},50\n{NOON + 3600},-5\n")

    found = planned(prices, NOON - 3600 * hours_early)

    assert found[:30] == pytest.approx([0.3] * hours_early + [0.05, 0] + [0.3] * (28 - hours_early))


@pytest.mark.parametrize("rows", [13, 14])
def test_a_tariff_holds_until_its_next_change(tmp_path, rows):
    changes = (
        f"{NOON + 86400 * (n // 2) + 8 * 3600 * (n % 2)},{10 + 10 * (n % 2)}" for n in range(rows)
    )
    prices = read(tmp_path, "\n".join(["time,forecast ct/kWh", *changes]))
    day = [0.1] * 8 + [0.2] * 16

    counted = [0.3 + prices.surcharge(NOON + hour * 3600) * 3.6e6 for hour in range(48)]

    assert counted == pytest.approx(day * 2)
    assert planned(prices, NOON)[:96] == pytest.approx(day * 4)


@pytest.mark.parametrize(
    "text",
    [
        "time,price (EUR/kWh)\n2024-03-01 12:00Z,0.0855\n2024-03-01 13:00Z,-0.01\n",
        "\ufeffSpot\n\nZeit (UTC);Preis [€/MWh]\n01.03.2024 12:00;85,5\n01.03.2024 13:00;-10\n",
        "start\tload\tct/kWh\n2024-03-01T13:00+01:00\t7\t8.55\n2024-03-01T14:00+01:00\t9\t-1\n",
        "time,forecast_eur_per_mwh\n1709294400,85.5\n1709298000,-10\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    prices = read(tmp_path, text)

    found = [0.3 + prices.surcharge(NOON + hours * 3600) * 3.6e6 for hours in (-1, 0, 1, 2)]
    assert found == pytest.approx([0.3, 0.0855, -0.01, 0.3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,price\n2024-03-01 12:00Z,85\n", "names no unit"),
        ("time,USD/MWh\n2024-03-01 12:00Z,85\n", "is in USD, but price is in EUR"),
        ("time,DE EUR/MWh,FR EUR/MWh\n2024-03-01 12:00Z,85,70\n", "price_column.*region"),
        ("time,EUR/MWh\n2024-03-01 12:00Z,85\n2024-03-01 12:00Z,86\n", "comes twice"),
        ("time,EUR/MWh,forecast\n2024-03-01 12:00Z,85 kg,80\n", "is not a number"),
        ("time,EUR/MWh\n2024-03-01 12:00,85\n", "no time zone"),
    ],
)
def test_what_is_refused(tmp_path, text, message):
    with pytest.raises(SettingError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"price_series": "prices.csv"}, "also set a price per kWh"),
        ({"price_series": "prices.csv", "price": "2 EUR/GPU-hour"}, "also set a price per kWh"),
        ({"pause": True, "budget": "5 kWh"}, "needs a deadline"),
    ],
)
def test_settings_that_cannot_work(given, message):
    with pytest.raises(SettingError, match=message):
        Settings.parse(given)


@pytest.mark.parametrize("separator", ";\t|")
@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("name", ["price (EUR/MWh)", "price, day-ahead (EUR/MWh)"])
@pytest.mark.parametrize(
    "time",
    [
        "2024-03-01 {0}:00",
        "01.03.2024 {0}:00 - 01.03.2024 {1}:00",
        "Mar 1, 2024 {0}:00",
        "Mar 1, 2024 {0}:00 - Mar 1, 2024 {1}:00",
        "2024-03-01 {0}:00 - {1}:00",
        "01.03.2024, {0}:00",
    ],
)
def test_commas_inside_cells_are_not_taken_for_the_separator(
    tmp_path, separator, quote, name, time
):
    rows = [("UTC", name), (time.format(12, 13), "85,50"), (time.format(13, 14), "120,25")]
    lines = (separator.join(quote + cell + quote for cell in row) for row in rows)

    prices = read(tmp_path, "\n".join(lines))

    counted = [0.3 + prices.surcharge(NOON + hour * 3600) * 3.6e6 for hour in range(2)]
    assert counted == pytest.approx([0.0855, 0.12025])


def test_other_separators_inside_cells_are_text(tmp_path):
    row = "2024-03-01 12:00 - 2024-03-01 13:00,85.5,a;b;c;d|e|f|g"
    prices = read(tmp_path, f"UTC,price (EUR/MWh),note\n{row}\n")
    assert 0.3 + prices.surcharge(NOON) * 3.6e6 == pytest.approx(0.0855)
