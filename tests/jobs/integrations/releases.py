"""Real releases that cannot share the tests' environment, each in a folder to put on the path.

`python -m tests.jobs.integrations.releases` puts them in a cache folder. Tests never download.
"""

import subprocess
import sys

from tests.standins.amdsmi_releases import CACHE

# Each with what it needs beyond the environment's packages, or older than them.
RELEASES = {
    "torchao-0.18.0": "",
    "transformers-4.57.6": "huggingface-hub==0.36.2 tokenizers==0.22.2 kernels==0.10.5",
    "transformers-5.0.0": (
        "huggingface-hub==1.33.0 tokenizers==0.22.2 kernels==0.10.5 httpx==0.28.1 httpcore==1.0.9"
    ),
    # Every Trainer imports datasets if it finds it, and this one refuses the first hub above.
    "trl-1.20.0": "datasets==5.2.0 dill==0.4.1 multiprocess==0.70.19 pyarrow==27.0.0 xxhash==4.1.0",
    # These three are used with TRL's folder on the path, for its datasets and pyarrow.
    "peft-0.22.0": "",
    "ray-2.61.0": "protobuf==7.37.1",
    "torchtitan-0.4.0": (
        "grain==0.2.18 spmd_types==0.3.1 torch_remat==0.2.2 torch_checkpointing==0.1.1 "
        "attn-gym==0.0.17 absl-py==2.5.1 array-record==0.10.0 etils==1.15.0 portpicker==1.6.0 "
        "importlib_resources==7.1.0 zipp==4.1.2 protobuf==7.37.1 cloudpickle==3.1.3 "
        "tyro==1.0.17 docstring_parser==0.18.0 typeguard==4.8.0"
    ),
}


def folder_of(release):
    """dill knows an installed package by the last name, and would copy any other whole."""
    return CACHE / "greentrain-tests" / release / "site-packages"


def is_installed(release):
    marker = folder_of(release) / "installed"
    return marker.exists() and marker.read_text() == RELEASES[release]


def install():
    # The tests import a small part of each, so compiling all of it would take longer.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    for release, needs in RELEASES.items():
        if not is_installed(release):
            into = ["--upgrade", "--target", folder_of(release)]
            subprocess.run([*pip, *into, release.replace("-", "=="), *needs.split()], check=True)
            (folder_of(release) / "installed").write_text(needs)


if __name__ == "__main__":
    install()
