"""What a user installs: a wheel built from the checkout, used from outside it."""

import os
import subprocess
import sys
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.tools import ROOT

# Hidden from imports and from find_spec, so that the installed copy is seen to work without them.
HIDE = "import sys; sys.modules.update(torch=None, codecarbon=None, pycountry=None)"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file_of_the_packages_and_no_other_top_level_name(installed):
    tracked = subprocess.run(
        ["git", "ls-files", "greentrain"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert [name for name in tracked.stdout.split() if not (installed / name).exists()] == []
    top_level = {path.name for path in installed.iterdir() if "dist-info" not in path.name}
    assert top_level == {"greentrain", "greentrain_exporters"}


def brought_by(wheel, extra):
    """All that pip would install. What a package needs in turn is read from the release here."""
    seen, queue = set(), [(wheel, extra)]
    while queue:
        package, extra = queue.pop()
        for needed in map(Requirement, package.requires or ()):
            if needed.marker and not needed.marker.evaluate({"extra": extra}):
                continue
            name = canonicalize_name(needed.name)
            for _, part in {(name, part) for part in ("", *needed.extras)} - seen:
                seen.add((name, part))
                with suppress(metadata.PackageNotFoundError):
                    queue.append((metadata.distribution(name), part))
    return {name for name, _ in seen}


def test_only_those_who_ask_get_codecarbon(installed):
    """Wherever it is installed, Transformers 4 starts its online tracker."""
    wheel = metadata.Distribution.at(next(installed.glob("*.dist-info")))
    extras = ["", *wheel.metadata.get_all("Provides-Extra")]
    bringing = {extra for extra in extras if {"codecarbon", "pycountry"} & brought_by(wheel, extra)}
    assert bringing == {"codecarbon", "dev", "bench"}
    assert {"markupsafe", "tzdata"} <= brought_by(wheel, "")


@pytest.mark.parametrize(
    ("arguments", "product"),
    [
        ("run --run-dir run --region FR -- true", "run/report.html"),
        (f"report {ROOT}/tests/fixtures/format-1 -o paper.tex", "paper.tex"),
        ("dashboards export boards", "boards"),
        ("plan --parameters 7B --tokens 1T --gpu h100 --gpus 64 --json", None),
        ("doctor --json", None),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_commands_work_from_the_wheel_without_torch(installed, arguments, product):
    env = {**os.environ, "PYTHONPATH": str(installed)}
    program = f"import greentrain.cli.main as m; assert {str(installed)!r} in m.__file__; m.main()"
    program = f"{HIDE}; {program}"

    result = subprocess.run(
        [sys.executable, "-c", program, *arguments.split()], env=env, capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    assert Path(product).exists() if product else result.stdout.startswith("{")
