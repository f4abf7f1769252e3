import json
import subprocess
import sys
from pathlib import Path

import pytest

from greentrain.carbon.places import find_place
from greentrain.carbon.sources import check_carbon_settings
from greentrain.planning import plan
from greentrain.settings import resolve_settings
from greentrain.settings.codecarbon import codecarbon_token
from tests.tools import need_package

CONFIG = Path(".codecarbon.config")
# CodeCarbon's own reader, without the package around it, whose import starts NVML.
THEIR_READER = """
import importlib.util, json, runpy, sys, unittest.mock
folder = importlib.util.find_spec("codecarbon").submodule_search_locations[0]
sys.modules["codecarbon.external.logger"] = unittest.mock.Mock()
read = runpy.run_path(f"{folder}/core/config.py")["read_config_file"]
print(json.dumps([read(path) for path in sys.argv[1:]]))
"""


def given(**environ):
    return dict(resolve_settings(environ=environ, check=check_carbon_settings).given)


def write(keys):
    CONFIG.write_text("[codecarbon]\n" + keys.replace("; ", "\n"))


def test_codecarbons_configuration_in_its_own_order(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / CONFIG).write_text(
        "[codecarbon]\npue = 1.5\nwue=2\ncountry_iso_code=FRA\nelectricitymaps_api_token=50%x\n"
    )
    CONFIG.write_text(
        "\ufeffOurs\r\n\r\n[CodeCarbon]\r\nPUE = 1,3 ; measured\r\n  region = 'tennessee'\r\n"
    )
    environ = {"HOME": str(home), "CODECARBON_COUNTRY_ISO_CODE": "USA"}
    assert given(**environ) == {"pue": "1,3", "wue": "2", "region": "tennessee, USA"}
    assert codecarbon_token(environ).text == "50%x"


def test_a_file_is_read_as_codecarbon_reads_it(tmp_path, caplog):
    need_package("codecarbon")
    texts = [
        "[DEFAULT]\npue: 1.4\n[codecarbon]\nproject_name: a",
        "[codecarbon]\nteam = x\nproject_name = %(team)s-100%%\nPue=1.1",
        "[codecarbon]\ngpu_ids = 0,\n  1,\n  = 2\n  [3\npue = 1.2\nproject_name = b#c",
        "[other]\npue = 3\n[codecarbon] ours\n# pue = 2\npue = 1.3\nproject_name = é\n[x]\npue=4",
    ]
    paths = [tmp_path / str(index) for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="utf-8")
    command = [sys.executable, "-X", "utf8", "-c", THEIR_READER, *paths]
    for path, theirs in zip(paths, json.loads(subprocess.check_output(command)), strict=True):
        path.replace(CONFIG)
        assert given() == {"pue": theirs["pue"], "project": theirs["project_name"]}
    assert not caplog.text


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ("country_iso_code=USA; region=us-east-1", "us-east-1"),
        ("country_iso_code=USA; region=georgia", "US-GA"),
        ("country_iso_code=FRA; region=île-de-france", "FR"),
        ("country_iso_code=SWE; region=SE3", "SE3"),
        ("country_iso_code=SWE; region=stockholm county", "SE"),
        ("country_iso_code=AUS; region=tasmania", "AU-TAS"),
        ("country_iso_code=GBR; region=victoria", "GB"),
        ("cloud_provider=gcp; cloud_region=us-west1", "us-west1"),
        ("cloud_provider=AWS; cloud_region=us-east-1; country_iso_code=USA", "us-east-1"),
        ("cloud_provider=azure; cloud_region=eastus", "eastus"),
        ("cloud_provider=lambda; cloud_region=us-east-1; country_iso_code=USA", "US"),
    ],
)
def test_the_narrowest_place_that_is_known(keys, code, caplog):
    write(keys)
    assert (find_place(given()["region"]).code, caplog.text) == (code, "")


@pytest.mark.parametrize(
    ("keys", "left", "named"),
    [
        ("country_iso_code=USA; region=midwest", {"region": "USA"}, "region"),
        ("cloud_provider=aws; cloud_region=mars-1", {}, "cloud_region"),
        ("country_iso_code=CAF", {}, "country_iso_code"),
        ("pue=0.9; wue=0", {"wue": "0"}, "pue"),
        ("force_carbon_intensity_g_co2e_kwh=9e9", {}, "force_carbon_intensity_g_co2e_kwh"),
    ],
)
def test_what_cannot_be_used_is_dropped_and_its_file_is_named(keys, left, named, caplog):
    write(keys)
    assert given() == left
    assert f"{named} in .codecarbon.config is ignored" in caplog.text
    assert plan(parameters="1B", tokens="1B", gpu="h100", gpus=8)


def test_a_key_that_is_overridden_is_not_mentioned(caplog):
    write("pue=0.9; electricitymaps_api_token=secret; force_carbon_intensity_g_co2e_kwh=0.5")
    assert given(GREENTRAIN_PUE="1.2") == {"pue": "1.2", "intensity": "0.5 g/kWh"}
    assert not caplog.text
