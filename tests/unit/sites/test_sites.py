from dataclasses import fields
from pathlib import Path

import pytest

from greentrain.core.errors import SettingError
from greentrain.core.gpus import GPUS
from greentrain.settings import Settings
from greentrain.sites import load_site, site_names, site_settings

BUILT_IN = ["abci", "aurora", "frontier", "lumi", "perlmutter", "polaris"]


def write(text, name="mine.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_value_is_sourced_and_usable(name):
    site = load_site(name)
    given = {item.name for item in fields(site) if getattr(site, item.name) is not None}
    assert given - {"name", "path", "title", "sources"} == set(site.sources)
    assert not any("names no source" in source.text for source in site.sources.values())
    assert site.gpus_per_node % GPUS[site.gpu].devices_per_package == 0
    assert site.direct_intensity < site.intensity
    assert Settings.parse(site_settings(name)).pue == site.pue


def test_frontier():
    assert site_settings(" Frontier") == {
        "pue": 1.05,
        "intensity": 376,
        "cap_command": "frontier-sclk",
    }
    assert str(load_site("frontier").sources["host_watts"]).startswith("assumed: ")


def test_submission_flags_stay_in_the_accepted_range():
    assert load_site("frontier").submission_flag(399.6) == "--gpu-power-cap=400"
    assert load_site("perlmutter").submission_flag(50) == "--gpu-power=100"
    assert load_site("perlmutter").submission_flag(900) == "--gpu-power=400"
    assert load_site("perlmutter").submission_flag(float("nan")) is None
    assert load_site("polaris").submission_flag(300) is None


def test_an_unknown_site_gets_a_suggestion():
    with pytest.raises(SettingError, match=r"Did you mean 'frontier'\?.*abci, aurora"):
        site_settings("fronteir")


def test_a_folder_adds_sites_and_overrides_built_in_ones(monkeypatch):
    write('region = "France"\ncap_command = "setcap {watts}"', "sites/Zay.toml")
    write("pue = 1.5", "sites/lumi.toml")
    assert site_names() == BUILT_IN
    monkeypatch.setenv("GREENTRAIN_SITES_DIR", "sites")
    assert site_settings("zay") == {"region": "France", "cap_command": "setcap {watts}"}
    assert site_settings("lumi") == {"pue": 1.5}
    monkeypatch.setenv("GREENTRAIN_SITES_DIR", "nowhere")
    with pytest.raises(SettingError, match="nowhere is not a readable folder"):
        load_site("lumi")


def test_a_file_as_windows_saves_it():
    site = load_site(write('\ufeffPUE = "1,3"\r\n\r\nhost-watts = "500 W"\r\nintensity = 0\r\n'))
    assert (site.name, site.pue, site.host_watts, site.intensity) == ("mine", 1.3, 500, 0)
    assert site.sources["pue"].assumed
    assert site_settings("mine.toml") == {"pue": 1.3, "intensity": 0}


def test_a_command_needs_a_profile_that_the_user_named():
    path = write('cap_command = "./setcap {watts}"')
    with pytest.raises(SettingError, match="GREENTRAIN_SITE="):
        site_settings(path)
    assert site_settings(path, explicit=True) == {"cap_command": "./setcap {watts}"}
    assert site_settings(write('cap_command = "sudo-nvidia-smi"'))["cap_command"]


@pytest.mark.parametrize(
    "command", ["./setcap", "/bin/setcap{uuid}{watts}", "a\\t{uuid}\\t{watts}"]
)
def test_a_profile_that_was_merely_found_gets_no_command_past_the_settings(command):
    with pytest.raises(SettingError):
        Settings.parse(site_settings(write(f'cap_command = "{command}"')))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("pue = 0.9", "pue: 0.9 should lie between 1 and 10"),
        ("pue = nan", "pue: 'nan' does not start with a number"),
        ("pue = 1.1\nPUE = 1.2", "given twice"),
        ("gpus_per_nod = 4", "Did you mean 'gpus_per_node'"),
        ('host_watts = "2 kW"', "plain number"),
        ("pue = { value = 1.1 }", "either `source` or `assumed`"),
        ('scheduler = "lsf"', "'slurm' or 'pbs'"),
        ('cap_flag = "--cap={watts}; reboot"', "should be one flag"),
        ("lowest_cap_watts = 300\nhighest_cap_watts = 200", "is above"),
        ("gpu = a100", "not valid TOML.*Text needs quotes"),
        pytest.param("#" * 70_000, "over 64 KiB", id="large"),
    ],
)
def test_a_bad_profile_names_its_fault(text, message):
    with pytest.raises(SettingError, match=message):
        load_site(write(text))
