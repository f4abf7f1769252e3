"""Runs `open_hardware` for a test, in a process of its own as the agent would be.

Vendor libraries stay loaded for good, so they are kept out of pytest's process.
"""

import pickle
import sys
from importlib import import_module

from greentrain.hardware.node import open_hardware
from greentrain.settings import Settings


def main():
    hardware = None
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            if name == "open":
                given, ranks, constants = arguments
                for place, value in constants.items():
                    module, _, constant = place.rpartition(".")
                    setattr(import_module(f"greentrain.hardware.{module}"), constant, value)
                hardware, result = open_hardware(Settings.parse(given), ranks), None
            else:
                result = getattr(hardware, name)
                result = result(*arguments) if callable(result) else result
        except Exception as error:
            result = error
        sys.stdout.buffer.write(pickle.dumps(result))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
