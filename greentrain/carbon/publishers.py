"""What the exports of grid operators and data services do not say about themselves."""

from __future__ import annotations

import re
from typing import NamedTuple

from greentrain.core.io.csv_files import Table, fold


class Publisher(NamedTuple):
    """Patterns match folded text: lower case, without spaces or punctuation."""

    name: str = ""
    columns: str = ""  # it is known by having a column that starts with each of these patterns
    timezone: str = ""
    date_order: str = ""
    times_end: bool = False  # each time is the end of its interval
    place: str = ""  # if all of its exports are of one
    unit: str = ""  # if it is "currency/MWh", a column's name has the currency
    value: str = ""  # the start of the name of the column to read
    rows: tuple[str, str] = ("", "")  # a column, and a pattern for the rows to read


_PUBLISHERS = (
    Publisher("Electricity Maps", "zoneid$ .*carbonintensity"),
    Publisher("NESO", "actualcarbonintensitygco2kwh$", "UTC", place="Great Britain"),
    Publisher("NESO", "gas$ coal$ carbonintensity$", "UTC", place="Great Britain"),
    Publisher("WattTime", "pointtime$ value$", "UTC"),
    # Sequence 2 is a second, smaller auction.
    Publisher("ENTSO-E", "mtu", date_order="dmy", rows=("sequence", "without|1$")),
    Publisher("SMARD", ".*mwh(original|berechnete|calculated)(aufl|resol)", "Europe/Berlin"),
    Publisher("Nord Pool", "deliverystart deliveryend", unit="currency/MWh"),
    Publisher("Nord Pool", "hours$ sys$", "Europe/Oslo", "dmy"),
    Publisher("Energinet", "pricearea$ (spot|dayahead)price(eur|dkk)$", unit="currency/MWh"),
    Publisher("Energinet", "pricearea$ co2emission$", unit="g/kWh"),
    Publisher("Octopus", "periodfrom$ agile", "Europe/London", "dmy"),
    Publisher("Octopus", "valueexcvat$ validfrom$", unit="p/kWh"),
    Publisher("AEMO", "settlementdate$ rrp$", "+10:00",
              times_end=True, unit="AUD/MWh", value="rrp$"),
    Publisher("RTE", "p.?rim.?tre$ taux(de)?co2", "Europe/Paris",
              place="France", unit="g/kWh", value="taux"),
    Publisher("EIA", "utctime$ .*forconsumed", times_end=True, unit="lb/kWh", value=".*forcons"),
    Publisher("EIA", "utctimestampintervalending$", unit="USD/MWh"),
    Publisher("Ember", "variable$ unit$ value$ yoy", rows=("variable", "co2intensity")),
    Publisher("Ember", "electricitysource$", rows=("electricitysource", "totalgeneration")),
)  # fmt: skip


def find_publisher(table: Table) -> Publisher:
    """One without a name, which adds nothing, if the table is not a known export."""
    names = "\n".join(map(fold, table.header))
    for publisher in _PUBLISHERS:
        if all(re.search(f"^{part}", names, re.MULTILINE) for part in publisher.columns.split()):
            return publisher
    return Publisher()
