"""Installs greentrain as users do, and uses it: python -m tests.jobs.release.installs.

A wheel, and then this checkout's last commit by its git URL, each go into an environment of their
own, outside the checkout. pip needs its index; greentrain itself runs without a network.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
SWEEP = "power_limit_w,step_seconds,power_w\n400,7.0,365\n300,7.6,288\n200,11.5,195\n"
WITHOUT_TORCH = {
    "--version": None,
    "run --budget 1kWh --region FR --run-dir wrapped -- sleep 1": "wrapped/report.html",
    "report wrapped -o wrapped.tex": "wrapped.tex",
    "compare wrapped recorded": None,
    "top recorded --once": None,
    "export openmetrics recorded -o recorded.om": "recorded.om",
    "dashboards export boards": "boards/greentrain-run.json",
    "plan --parameters 7B --tokens 1T --site frontier --nodes 64": None,
    "simulate --sweep sweep.csv --total-steps 200 --budget 130Wh": None,
    "doctor": None,
    "restore": None,
}
WITH_TORCH = {
    "demo --run-dir demo --total-steps 100": "demo/report.html",
    "report demo -o demo.json": "demo.json",
    "dashboards export boards-again": "boards-again/greentrain-run.json",
}


class Environment:
    def __init__(self, folder, python):
        folder.mkdir()
        self.folder, self.bin = folder, folder / "venv/bin"
        ours = ("PYTHON", "GREENTRAIN_", "VIRTUAL_ENV")
        self._env = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
        self._env["GREENTRAIN_LEASE_DIR"] = str(folder)
        self.run(python, "-m", "venv", "venv")

    def run(self, *command, exit_code=0):
        result = subprocess.run(
            command, cwd=self.folder, env=self._env, capture_output=True, text=True
        )
        if result.returncode != exit_code:
            words = " ".join(map(str, command))
            sys.exit(f"{words} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
        return result.stdout + result.stderr

    def pip(self, *arguments):
        return self.run(self.bin / "python", "-m", "pip", "--disable-pip-version-check", *arguments)

    def greentrain(self, words, exit_code=0):
        command = (ROOT / "tests/offline", self.bin / "greentrain", *words.split())
        return self.run(*command, exit_code=exit_code)

    def use(self, commands):
        for words, product in commands.items():
            self.greentrain(words)
            assert product is None or (self.folder / product).stat().st_size, product
            print(f"  ok  greentrain {words}", flush=True)


def check(environment, requirement, torch):
    print(requirement, flush=True)
    environment.pip("install", requirement)
    brought = {line.split("==")[0] for line in environment.pip("list", "--format=freeze").split()}
    assert "greentrain" in brought and not brought & {"codecarbon", "pycountry"}, brought
    shutil.copytree(ROOT / "tests/fixtures/format-1", environment.folder / "recorded")
    (environment.folder / "sweep.csv").write_text(SWEEP)
    environment.use(WITHOUT_TORCH)
    assert "pip install torch" in environment.greentrain("demo", exit_code=2)
    print(f"and {torch}", flush=True)
    environment.pip("install", torch)
    environment.use(WITH_TORCH)
    report = json.loads((environment.folder / "demo.json").read_text())
    assert report["steps"] and report["energy"]["gpu_joules"], report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--torch", default="torch", help="as pip takes it, such as torch==2.4.0")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder, "wheel"), args.python)
        environment.pip("wheel", "--no-deps", ROOT)
        check(environment, next(environment.folder.glob("*.whl")), args.torch)
        check(Environment(Path(folder, "git"), args.python), f"git+{ROOT.as_uri()}", args.torch)


if __name__ == "__main__":
    main()
