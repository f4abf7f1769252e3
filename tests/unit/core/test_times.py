from datetime import timezone

import pytest

from greentrain.core.errors import SettingError
from greentrain.core.times import parse_time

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
