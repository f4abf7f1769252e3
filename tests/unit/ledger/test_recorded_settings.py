import pytest

from greentrain.ledger.recorded_settings import recorded_settings
from greentrain.ledger.records import Header
from greentrain.settings import Settings


@pytest.mark.parametrize(
    ("name", "stored", "meant"),
    [
        ("price", "2.50/GPU-hour", "2.50 USD/GPU-hour"),
        ("price", "9 per node-hour", "9 USD/node-hour"),
        ("deadline", "2027-07-01 17:00 CET", "2027-07-01 16:00Z"),
        ("time_limit", "2027-07-01 17:00 eet", "2027-07-01 15:00Z"),
    ],
)
def test_what_the_first_release_took_is_read_as_it_was_then(name, stored, meant):
    facts = {"format": 1, "version": "", "run_id": "r", "name": "r", "attempt": 1, "node": "n"}
    header = Header(time=0, run_started=0, settings={name: stored}, **facts)

    assert getattr(recorded_settings(header), name) == getattr(Settings.parse({name: meant}), name)
