import os

import pytest

from tests.unit.allowance.made_up import FEBRUARY, allowance


class Clock:
    def __init__(self):
        self.now = FEBRUARY - 10 * 86400

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def lab(tmp_path):
    """An allowance of a million joules."""
    return allowance(tmp_path / "lab")


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda handle: None)
