"""What runs inside a rank, with `monitor.Monitor` as its entry point.

It stays light: no numerics, no GPU driver, and no disk after the start.
"""
