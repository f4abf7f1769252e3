from datetime import datetime, timezone

import pytest

from greentrain.core.errors import SettingError
from greentrain.core.times import is_time, parse_time, parse_timezone

EVENING = 1803920400  # 2027-03-01 17:00Z


@pytest.mark.parametrize(
    "text",
    [
        "2027-03-01 18:00+01:00",
        "2027-03-01T17:00:00.000Z",
        "2027-03-01 17:00 UTC",
        "20270301T1700",
        "1 March 2027, 6 pm CET",
        "1803920400000",
        "2027-03-01 18:00 CET",
        "2027-03-01 18:00 (mez)",
        "2027-03-01 18:00 Europe/Paris",
        "2027-03-01 12:00 EST",
        "2027-03-01 9am PT",
        "2027-03-02 02:30 ACST",
        "2027-03-01 05:00 AoE",
    ],
)
def test_one_time_as_people_and_services_write_it(text):
    assert parse_time(text, timezone.utc) == EVENING


@pytest.mark.parametrize(
    "text",
    ["", "soon", "01/03/2027", "46447", "2027-02-30", "2027-03-01 25:00", "2027-03-01 9 CST"],
)
def test_what_is_ambiguous_or_impossible_is_refused(text):
    with pytest.raises(SettingError, match="should be a time such as"):
        parse_time(text)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("2027-03-01 17:00 CST", "-06:00 in North America or .08:00 in China"),
        ("2027-03-01 17:00 IST", "05:30 in India"),
        ("2027-03-01 17:00 XYZ", "is not a time zone"),
        ("2027-03-01 17:00 Europe/Atlantis", "is not a time zone"),
        ("2027-07-01 17:00 CET", "write CEST, or .0100 if you mean CET"),
        ("2027-07-01 17:00 PST", "write PDT"),
    ],
)
def test_a_zone_in_doubt_gets_the_ways_to_settle_it(text, fix):
    with pytest.raises(SettingError, match=fix):
        parse_time(text)


@pytest.mark.parametrize(("name", "hours"), [("cet", 2), ("ET", -4), ("AEST", 10), ("EST", -5)])
def test_a_zone_by_its_abbreviation_in_july(name, hours):
    assert parse_timezone(name).utcoffset(datetime(2027, 7, 1)).total_seconds() == hours * 3600


def test_a_time_is_told_from_a_duration():
    times = ["2027-13-01", "1.3.2027 17:00", "1 March 2027 17:00 Europe/Paris", "03/01/2027"]
    durations = ["1-12:00:00", "1-12", "48:00:00", "36000", "1d 12h"]
    assert list(filter(is_time, times + durations)) == times
