import pytest
from pytest import approx

from greentrain.carbon.places import find_place
from greentrain.carbon.sources import check_carbon_settings, open_intensity
from greentrain.core.errors import SettingError
from greentrain.settings import Settings
from greentrain.settings.codecarbon import codecarbon_settings, codecarbon_token


def intensity(**settings):
    return open_intensity(Settings.parse(settings)).at(0)


@pytest.mark.parametrize(
    ("code", "grams", "spellings"),
    [
        ("FR", 41.4, ["FR", "fra", "France", " FRANCE ", "French Republic"]),
        ("GB", 217.4, ["UK", "the United Kingdom", "GBR"]),
        ("US", 384.4, ["U.S.A.", "United States of America"]),
        ("US-TN", 299.9, ["US-TN", "tennessee", "Tennessee, USA", "us/tn", "TN, US"]),
        ("CA-QC", 2.6, ["Québec", "QC", "quebec, CAN"]),
        ("CN-BJ", 555.4, ["Beijing", "beijing, CHN"]),
        ("us-central1", 430, ["us-central1", "gcp:us-central1", "us-central1-a"]),
        ("me-central1", 575, ["me-central1"]),
    ],
)
def test_places_as_people_type_them(code, grams, spellings):
    for text in spellings:
        assert find_place(text).code == code
        assert intensity(region=text).grams_per_kwh == approx(grams, rel=0.15)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"region": "Frnace"}, "Did you mean 'France'"),
        ({"region": "Tenessee", "intensity": "50"}, "Did you mean 'Tennessee'"),
        ({"region": "us-east-1"}, "not a known place"),
        ({"region": "US-MIDA-PJM"}, "set intensity"),
        ({"region": "法国"}, "not a known place"),
        ({"region": "Georgia"}, "'GE' for Georgia or 'US-GA'"),
        ({"region": "CAF"}, "no value"),
        ({"intensity": "-5"}, "between 0 and"),
        ({"intensity": "400 kg/kWh"}, "between 0 and"),
        ({"intensity": "0.4"}, "looks like kg/kWh"),
        ({"intensity": "50 furlongs"}, "not a unit"),
        ({"intensity": "2024.csv"}, "existing file"),
        ({"intensity": "France"}, "set region"),
        ({"intensity": ""}, "not a number"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        check_carbon_settings(Settings.parse(settings))


@pytest.mark.parametrize(
    "text", [57, "57,0", "57 g/kWh", "57 gCO₂eq/kWh", "0.057 kg CO2e per kWh", "125.66 lb/MWh"]
)
def test_a_constant_in_any_unit(text):
    assert intensity(intensity=text).grams_per_kwh == approx(57, rel=1e-4)


def test_the_default_is_the_world_mean_and_says_so():
    assert (intensity().grams_per_kwh, intensity().resolution) == (475, "world")


@pytest.mark.parametrize(
    ("code", "country"), [("DE", "Germany"), ("CA", "Canada"), ("IN", "India"), ("TN", "Tunisia")]
)
def test_a_countrys_code_is_that_country_without_a_warning(code, country):
    told = []
    source = open_intensity(Settings.parse({"region": code}), lambda key, text: told.append(text))
    assert (source.at(0).place, told) == (country, [])


def test_a_sites_value_cites_the_profile():
    value = intensity(site="frontier", intensity=376)
    assert (value.place, value.basis, value.resolution) == ("US-TEN-TVA", "life-cycle", "yearly")
    assert intensity(site="frontier", intensity=376, intensity_basis="direct").grams_per_kwh == 315
    assert "given" in intensity(site="frontier", intensity=100).source


def test_codecarbons_configuration_in_its_own_order(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / ".codecarbon.config").write_text(
        "[codecarbon]\npue = 1.5\nwue=2\ncountry_iso_code=FRA\nelectricitymaps_api_token=50%x\n"
    )
    (tmp_path / ".codecarbon.config").write_text(
        "\ufeffOurs\r\n\r\n[CodeCarbon]\r\nPUE = 1,3 ; measured\r\n  region = 'tennessee'\r\n"
    )
    environ = {"HOME": str(home), "CODECARBON_COUNTRY_ISO_CODE": "USA"}
    given = codecarbon_settings(environ)
    assert given == {"pue": "1,3", "wue": "2", "region": "tennessee, USA"}
    assert (Settings.parse(given).pue, intensity(**given).basis) == (1.3, "direct")
    assert codecarbon_token(environ) == "50%x"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"country_iso_code": "FRA", "region": "île-de-france"}, {"region": "FRA"}),
        ({"cloud_provider": "gcp", "cloud_region": "us-west1"}, {"region": "us-west1"}),
        ({"cloud_provider": "aws", "cloud_region": "us-east-1"}, {}),
        ({"force_carbon_intensity_g_co2e_kwh": "0.5"}, {"intensity": "0.5 g/kWh"}),
        ({"electricitymaps_api_token": "secret"}, {}),
    ],
)
def test_codecarbons_keys(keys, expected):
    environ = {f"CODECARBON_{key.upper()}": value for key, value in keys.items()}
    assert codecarbon_settings(environ) == expected
