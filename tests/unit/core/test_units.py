from typing import get_args

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from greentrain import SettingError
from greentrain.core import units
from greentrain.settings import Settings

KWH = 3.6e6


@pytest.mark.parametrize(
    ("text", "dimension", "value"),
    [
        ("50 kWh", "joules", 50 * KWH),
        ("50kwh", "joules", 50 * KWH),
        (" 50\u00a0KWH ", "joules", 50 * KWH),
        ("2e6 J", "joules", 2e6),
        ("1.5 MWh", "joules", 1500 * KWH),
        ("1,5 kWh", "joules", 1.5 * KWH),
        ("0,125 kWh", "joules", 0.125 * KWH),
        ("1,000,000 J", "joules", 1e6),
        ("1,000.5 J", "joules", 1000.5),
        ("10 000 joules", "joules", 1e4),
        ("10 kg CO2e", "grams", 1e4),
        ("10kgCO₂eq", "grams", 1e4),
        ("2 tonnes of CO2", "grams", 2e6),
        ("600,000 node-hours", "node_seconds", 600_000 * 3600),
        ("500 node-hours", "node_seconds", 500 * 3600),
        ("2000 GPU hours", "gpu_seconds", 2000 * 3600),
        ("1 gpu-day", "gpu_seconds", 86400),
        ("300 usd", "cost", 300),
        ("€300", "cost", 300),
        ("10 Mg CO2e", "grams", 1e7),
        ("10 mg CO2e", "grams", 0.01),
        ("10 KG", "grams", 1e4),
        ("2 kt CO2e", "grams", 2e9),
        ("1.500,50 €", "cost", 1500.5),
        ("1.500.000 €", "cost", 1.5e6),
        ("1.50 €", "cost", 1.5),
        ("0.500 kWh", "joules", 0.5 * KWH),
        ("1.234 kWh", "joules", 1.234 * KWH),
        ("10k GPU-hours", "gpu_seconds", 1e4 * 3600),
        ("1.2M GPUh", "gpu_seconds", 1.2e6 * 3600),
        ("600 thousand node hrs", "node_seconds", 6e5 * 3600),
        ("10k kWh", "joules", 1e4 * KWH),
    ],
)
def test_amounts_as_people_type_them(text, dimension, value):
    amount = units.parse_amount(text)
    assert (amount.dimension, amount.value) == (dimension, pytest.approx(value))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (50, "has no unit"),
        ("50 kW", "is a power"),
        ("50 kWhh", "not a known unit"),
        ("fifty kWh", "does not start with a number"),
        ("nan kWh", "does not start with a number"),
        ("1e999 J", "too large"),
        ("-5 kWh", "negative"),
        ("2,500 kWh", "thousands or decimals"),
        ("5 mwh", "milli or mega"),
        ("10 MG CO2E", "milli or mega"),
        ("10 mG", "milli or mega"),
        ("1.500 €", "thousands or decimals; write 1500 or 1.5\\b"),
        ("€1.234", "thousands or decimals"),
        ("3.500 kWh", "thousands or decimals"),
        ("2.000 GPU-hours", "thousands or decimals; write 2000 or 2\\b"),
        ("1.2.3 J", "not a number"),
        ("5 0 kWh", "not a number"),
        ("10 MT CO2e", "not a known unit"),
        ("5 m kWh", "not a known unit"),
        ("$5 EUR", "not a known unit"),
        ("¥5000", "JPY or CNY"),
        ("500 kr", "SEK, NOK or DKK"),
        ("9" * 500 + " J", "at most 200"),
    ],
)
def test_a_bad_amount_names_its_cause(text, cause):
    with pytest.raises(SettingError, match=cause):
        units.parse_amount(text)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (units.parse_seconds, "36h", 36 * 3600),
        (units.parse_seconds, "1d 12h 30min", 36.5 * 3600),
        (units.parse_seconds, "50ms", 0.05),
        (units.parse_seconds, "2 days", 172800),
        (units.parse_ratio, "5 %", 0.05),
        (units.parse_ratio, 0.05, 0.05),
        (units.parse_count, "300B", 300 * 10**9),
        (units.parse_count, "300 billion", 300 * 10**9),
        (units.parse_count, 3e11, 300 * 10**9),
        (units.parse_count, "10_000", 10_000),
        (units.parse_watts, "40 kW", 40_000),
        (units.parse_seconds, "1H30M", 5400),
        (units.parse_seconds, "48:00:00", 48 * 3600),
        (units.parse_seconds, "0:90:30", 5430),
        (units.parse_seconds, "1-12", 36 * 3600),
        (units.parse_seconds, "1-12:30", 36.5 * 3600),
        (units.parse_seconds, " 1-12:00:05", 36 * 3600 + 5),
        (units.parse_seconds, "02:12:00:00", 60 * 3600),
        (units.parse_number, "1.100", 1.1),
        (units.parse_ratio, "2.500%", 0.025),
    ],
)
def test_other_quantities(parse, text, value):
    assert parse(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (units.parse_seconds, 36),
        (units.parse_ratio, 5),
        (units.parse_count, 2.5),
        (units.parse_count, 0),
        (units.parse_count, True),
        (units.parse_count, "10.000"),
        (units.parse_watts, "1.200 W"),
        (units.parse_seconds, "3.600 s"),
        (units.parse_seconds, "5 Ms"),
        (units.parse_seconds, "3M"),
        (units.parse_seconds, "03-01"),
        (units.parse_seconds, "12-31"),
        (units.parse_price, "1.200 JPY/GPU-hour"),
        (units.parse_price, "3 USD/kg"),
    ],
)
def test_ambiguous_or_impossible_quantities_are_refused(parse, text):
    with pytest.raises(SettingError):
        parse(text)


@pytest.mark.parametrize(
    ("typed", "echo", "tenth"),
    [
        ("0.1 Wh", "0.1 Wh", "0.01 Wh"),
        ("5000 J", "5000 J", "500 J"),
        ("2MJ", "2 MJ", "0.2 MJ"),
        ("12.3456kwh", "12.3456 kWh", "1.235 kWh"),
        ("2 tonnes CO2", "2 t CO2e", "0.2 t CO2e"),
        ("1500 gCO2e", "1500 g CO2e", "150 g CO2e"),
        ("500 gpu hours", "500 GPU-hours", "50 GPU-hours"),
        ("90 node-min", "90 node-minutes", "9 node-minutes"),
        ("$1234.56", "1234.56 USD", "123 USD"),
    ],
)
def test_a_budget_and_its_parts_are_echoed_in_the_unit_typed(typed, echo, tenth):
    stored = msgspec.json.encode(units.parse_amount(typed))
    budget = msgspec.json.decode(stored, type=units.Amount)
    assert (str(budget), budget.format(budget.value / 10)) == (echo, tenth)


def test_a_budget_that_was_stored_without_its_unit_gets_one_of_its_size():
    budget = msgspec.json.decode('{"dimension": "joules", "value": 3.6e6}', type=units.Amount)
    assert budget.format(0.985 * KWH) == "0.985 kWh"


def test_a_tiny_part_of_a_budget_is_not_shown_as_a_row_of_zeros():
    budget = units.parse_amount("50 MWh")
    shown = [budget.format(joules) for joules in (0, 100, 20 * KWH)]
    assert shown == ["0 MWh", "100 J", "0.02 MWh"]
    assert str(units.parse_amount("0.0001 MWh")) == "0.0001 MWh"


def test_the_unit_typed_does_not_make_another_amount():
    one, other = units.parse_amount("1 kWh"), units.parse_amount("1000 Wh")
    assert (one == other, one != other, len({one, other})) == (True, False, 1)


def test_prices():
    assert units.parse_price("0.36 USD/kWh") == units.Price(0.36 / KWH, "USD", "joules")
    assert units.parse_price("€36 per GPU-hour") == units.Price(0.01, "EUR", "gpu_seconds")
    assert units.parse_price("$3.673/GPU-hour").value == pytest.approx(3.673 / 3600)


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("5000 USD", ["$5k", "5k USD", "USD 5000", "US$5,000", "$5K USD", "5 thousand dollars"]),
        ("1500000 USD", ["$1.5M", "$1.5m", "$1.5 million"]),
        ("1234 EUR", ["€1.234k", "1234 euros", "1234 Euro", "EUR1234", "1,234.00€"]),
        ("300 AUD", ["A$300", "$300 AUD", "AU$ 300"]),
        ("300 KRW", ["300 KRW", "₩300"]),
        ("2000 MXN", ["2000 MXN", "2k MXN"]),
    ],
)
def test_money_as_people_type_it(expected, spellings):
    assert set(map(units.parse_amount, spellings)) == {units.parse_amount(expected)}


@pytest.mark.parametrize(
    ("value", "currency", "per", "spellings"),
    [
        (0.25 / KWH, "EUR", "joules", ["25 ct/kWh", "25ct", "25 euro cents per kWh", "250€/MWh"]),
        (0.25 / KWH, "USD", "joules", ["25¢/kWh", "25 cents/kWh", "USD 0.25 / kWh", 0.25]),
        (0.245 / KWH, "GBP", "joules", ["24.5p/kWh", "24,5 pence per kWh"]),
        (2.49 / 3600, "USD", "gpu_seconds", ["$2.49/GPU/hr", "$2.49 per hour per GPU"]),
        (32 / 3600, "CAD", "node_seconds", ["C$32/node/h", "32 CAD/h/node", "32 CAD/node-hr"]),
    ],
)
def test_prices_as_people_type_them(value, currency, per, spellings):
    for price in map(units.parse_price, spellings):
        assert (price.value / value, price.currency, price.per) == (pytest.approx(1), currency, per)


@pytest.mark.parametrize(
    ("budget", "price", "currency"),
    [
        ("300 euros", "25 ct/kWh", "EUR"),
        ("€300", "25 cents/kWh", "EUR"),
        ("$300", "25 ct/kWh", "USD"),
        ("300 AUD", "$0.25/kWh", "AUD"),
        ("5 kWh; $300", "0.25 CAD/kWh", "CAD"),
        ("$300", "$0.25/kWh", "USD"),
    ],
)
def test_a_sign_of_several_currencies_takes_the_other_settings(budget, price, currency):
    settings = Settings.parse({"budget": budget, "price": price})
    assert (str(settings.budget[-1]), settings.price.currency) == (f"300 {currency}", currency)
    assert settings.price.value * KWH == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"budget": "€300", "price": "$0.25/kWh"}, "needs a price in EUR"),
        ({"budget": "£300", "price": "25 ct/kWh"}, "needs a price in GBP"),
        ({"budget": "300 USD", "price": "25p/kWh"}, "needs a price in USD"),
        ({"price": "$2.49/hr"}, "write '.2.49/GPU/hr' or '.2.49/node/hr'"),
        ({"price": ".49/GPU/hr"}, "needs single quotes"),
        ({"deadline": "30:00"}, "write '0:30:00' or '30:00:00'"),
        ({"time_limit": "UNLIMITED"}, "leave the setting out"),
    ],
)
def test_what_may_mean_two_things_is_not_guessed(given, message):
    with pytest.raises(SettingError, match=message):
        Settings.parse(given)


@given(st.sampled_from(get_args(units.Dimension)), st.floats(1e-3, 1e15))
def test_what_is_printed_can_be_pasted_back(dimension, value):
    again = units.parse_amount(str(units.Amount(dimension, value, "EUR")))
    assert (again.dimension, again.value) == (dimension, pytest.approx(value, rel=0.006))


@given(st.text("0123456789.,eE+-_ kMmWhJgst%$/:CO2per\n²٣", max_size=16) | st.text(max_size=16))
def test_parsers_raise_nothing_but_setting_errors(text):
    for name in ("amount", "price", "seconds", "ratio", "count", "watts", "number"):
        try:
            result = getattr(units, f"parse_{name}")(text)
        except SettingError:
            continue
        assert abs(getattr(result, "value", result)) < float("inf")
