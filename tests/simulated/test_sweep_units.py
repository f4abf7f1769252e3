from pathlib import Path

import pytest

from greentrain import SettingError
from greentrain.simulation.sweep import read_sweeps


def sweep(row):
    Path("s.csv").write_text(f"power_limit_w, step_seconds, power_w\n{row}\n")
    return read_sweeps(Path("s.csv"))


def test_a_cell_may_repeat_its_columns_unit_and_no_other():
    assert sweep("400.00 W, 7.5s, 365.25 W") == sweep("400, 7.5, 365.25")
    for row in ("1 kW, 7.5, 365", "400, 75 ms, 365"):
        with pytest.raises(SettingError, match="not a number"):
            sweep(row)
