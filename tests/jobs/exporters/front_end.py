"""What Grafana's own @grafana/data makes of a panel and of Prometheus' replies.

`python -m tests.jobs.exporters.front_end` puts it in a cache folder. Tests never download.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.standins.amdsmi_releases import CACHE

# The release in dashboards/compose.yaml, and the few of its 190 dependencies that it computes with.
PACKAGES = (
    "@grafana/data@12.3.0 @grafana/schema@12.3.0 @braintree/sanitize-url@7.0.1 eventemitter3@5.0.1 "
    "lodash@4.17.21 moment@2.30.1 moment-timezone@0.5.47 react@18.3.1 rxjs@7.8.2 string-hash@1.1.3 "
    "tinycolor2@1.6.0 tslib@2.8.1 xss@1.0.17 cssfilter@0.0.10"
)
MODULES = CACHE / "greentrain-tests/grafana-data/node_modules"
_MARKER = MODULES / "installed"


def is_installed():
    return _MARKER.exists() and _MARKER.read_text() == PACKAGES


def install():
    """`npm pack` fetches a package without its dependencies, and runs none of its scripts."""
    shutil.rmtree(MODULES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        pack = ["npm", "pack", "--silent", "--ignore-scripts", *PACKAGES.split()]
        files = subprocess.check_output(pack, cwd=scratch, text=True).split()
        for package, file in zip(PACKAGES.split(), files, strict=True):
            folder = MODULES / package.rpartition("@")[0]
            folder.mkdir(parents=True)
            unpack = ["tar", "-xzf", file, "--strip-components=1", "-C", folder]
            subprocess.run(unpack, cwd=scratch, check=True)
    _MARKER.write_text(PACKAGES)


def display(cases):
    """What each (panel, a reply for each of its queries) shows. See front_end.cjs."""
    from tests.tools import need_program  # which needs pytest, as installing must not

    if not is_installed():
        need_program("@grafana/data (python -m tests.jobs.exporters.front_end)")
    done = subprocess.run(
        [need_program("node"), Path(__file__).with_suffix(".cjs")],
        input=json.dumps(list(cases)),
        env=os.environ | {"NODE_PATH": str(MODULES)},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


if __name__ == "__main__" and not is_installed():
    if shutil.which("npm"):
        install()
    else:
        print("npm is missing, so the tests of the dashboards' panels cannot run.")
