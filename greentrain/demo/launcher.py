"""Starts the demo's ranks on this machine, talking over loopback only."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from greentrain.core.errors import StartError
from greentrain.settings import Settings
from greentrain.settings.resolve import FILE_VARIABLE, variable_name

RANKS = 2
_GRACE_SECONDS = 5.0


def launch(settings: Settings) -> tuple[int, Path | None]:
    """The first failing rank's exit code or 0, and the run directory if the run got that far."""
    if find_spec("torch") is None:
        raise StartError("the demo trains a model, so it needs PyTorch: pip install torch")
    # The ranks are handed the settings, so that the pilot does not pick up a budget by itself.
    environ = {k: v for k, v in os.environ.items() if k not in map(variable_name, settings.given)}
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environ |= {FILE_VARIABLE: os.devnull, "GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        shared = [str(RANKS), str(Path(folder, "rendezvous")), json.dumps(dict(settings.given))]
        command = [sys.executable, "-m", "greentrain.demo.rank"]
        ranks = [subprocess.Popen([*command, str(n), *shared], env=environ) for n in range(RANKS)]
        try:
            code = _wait(ranks)
        finally:
            for rank in ranks:
                with suppress(subprocess.TimeoutExpired):
                    rank.wait(_GRACE_SECONDS)
                rank.kill()
                rank.wait()
        note = Path(folder, "run_dir")
        return code, Path(note.read_text()) if note.exists() else None


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    while True:
        codes = [rank.poll() for rank in ranks]
        if any(codes) or None not in codes:
            return next((code if code > 0 else 128 - code for code in codes if code), 0)
        time.sleep(0.1)
