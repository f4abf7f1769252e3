import re
from importlib import metadata

import pytest

from greentrain.carbon.places import find_place
from greentrain.data import read_rows
from greentrain.hardware.sources.estimate import table_tdp_watts
from tests.tools import need_package
from tools import tables
from tools.packages import package_text
from tools.tables import FOLDER


def test_the_tables_are_what_the_generator_makes_from_the_releases_credited():
    for package in ("codecarbon", "pycountry"):
        need_package(package)
        assert f"{package} {metadata.version(package)}" in (FOLDER / "SOURCES.md").read_text()
    committed = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.tsv")}
    assert committed == tables.table_files(), "run: make tables"


@pytest.mark.parametrize("package", ["codecarbon", "no-such-package"])
def test_the_generator_names_the_fix_for_a_missing_file(package):
    with pytest.raises(SystemExit, match=re.escape(".[codecarbon]")):
        package_text(package, "data/*/atlantis.json")


@pytest.mark.parametrize(
    ("kind", "count"), [("country", 250), ("subdivision", 103), ("zone", 127), ("cloud", 159)]
)
def test_every_place_is_found_by_its_code(kind, count):
    rows = read_rows("places", kind)
    assert len(rows) == count
    assert [find_place(code).name for code, *_ in rows] == [name for _, name, *_ in rows]
    named = [(code, name) for code, name, *_ in rows if name != "Georgia"]
    assert [find_place(name).code for _, name in named] == [code for code, _ in named]


@pytest.mark.parametrize("name", ["model", "AMD EPYC", "AMD EPYC 776", "EPYC 7763", "Intel Xeon"])
def test_only_a_whole_name_finds_a_cpu(name):
    assert table_tdp_watts(name) is None
