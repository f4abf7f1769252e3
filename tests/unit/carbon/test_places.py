import pytest
from pytest import approx

from greentrain.carbon.places import country_of, find_place, zone_spellings
from greentrain.carbon.sources import check_carbon_settings, open_intensity
from greentrain.core.errors import SettingError
from greentrain.settings import Settings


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
        ("me-central-1", 468, ["me-central-1", "aws:me-central1"]),
        ("us-east1", 560, ["us-east1", "gcp:us-east-1"]),
        ("us-east-1", 245, ["us-east-1", "AWS us-east-1", "us-east-1a", "US East (N. Virginia)"]),
        ("eastus", 245, ["eastus", "East US", "azure:eastus"]),
        ("eastus2", 245, ["eastus2", "East US 2"]),
        ("ca-central-1", 2.6, ["Canada (Central)"]),
        ("canadacentral", 73, ["Canada Central"]),
        ("eu-north-1", 27, ["eu-north-1"]),
        ("DE-LU", 330, ["DE-LU", "DE_LU", "BZN|DE-LU", "Deutschland/Luxemburg"]),
        ("DK1", 114, ["DK1", "DK_1", "DK-DK1", "West Denmark"]),
        ("SE3", 27, ["SE3", "SE-SE3", "South Central Sweden"]),
        ("IT-NO", 285, ["IT-NO", "IT-North", "IT_NORD", "North Italy"]),
        ("AU-NSW", 541, ["NSW1", "NSW1, AUS", "AU-NSW", "New South Wales"]),
        ("AU-SA", 184, ["SA1", "South Australia"]),
        ("US-MIDA-PJM", 400, ["US-MIDA-PJM", "PJM", "PJM Interconnection"]),
        ("US-TEX-ERCO", 370, ["ERCO", "ERCOT"]),
        ("JP-TK", 540, ["JP-TK", "Tōkyō", "Tokyo"]),
        ("FR-COR", 492, ["Corsica"]),
        ("BR-N", 110, ["BR-N"]),
        ("BN", 892, ["BRN"]),
        ("US-VA", 245, ["VA"]),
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
        ({"region": "westeurop"}, "Did you mean 'westeurope'"),
        ({"region": "US-MIDA-NEW"}, "set intensity"),
        ({"region": "NSW1, FRA"}, "not a known place"),
        ({"region": "Monaco"}, "no value for Monaco"),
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
    "text",
    [
        "us-south-1",
        "us-east-3",
        "eastus9",
        "Bavaria",
        "Austin",
        "Bern",
        "Oslo",
        "Zurich",
        "Chiba",
        "Guyane",
    ],
)
def test_a_name_that_is_only_similar_gets_no_suggestion(text):
    with pytest.raises(SettingError, match=r"not a known place\. Give"):
        find_place(text)


def test_a_figure_that_stands_in_says_whose_it_is():
    assert "eGRID, 2023 mean of Virginia" in intensity(region="us-east-1").source
    assert "mean of Germany" in intensity(region="DE-LU").source
    assert intensity(region="ap-southeast-2").source.endswith("mean of AU-NSW")
    assert [country_of(text) for text in ("asia-east2", "NSW1", "US-NEW")] == ["HKG", "AUS", "USA"]


@pytest.mark.parametrize(
    ("region", "listed", "not_listed"),
    [
        ("DE", ["DE", "Deutschland", "DE-LU"], "Luxembourg"),
        ("DE-LU", ["DE-LU", "Deutschland/Luxemburg", "Germany"], "LU"),
        ("DK1", ["DK1", "Dänemark 1", "DK-DK1"], "DK2"),
        ("eu-north-1", ["SE3", "SE-SE3"], "SE4"),
        ("us-east-1", ["US-MIDA-PJM", "PJM", "Virginia"], "US"),
        ("California", ["US-CA"], "CA"),
        ("US-GA", ["US-GA"], "Georgia"),
    ],
)
def test_the_names_that_a_file_may_have_for_a_place(region, listed, not_listed):
    spellings = zone_spellings(region)
    assert [name for name in spellings if name in [*listed, not_listed]] == listed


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
