import time

import pytest

from greentrain import Monitor
from greentrain.core.errors import SettingError
from greentrain.planning import plan


def test_a_real_run_without_tokens_is_scaled_by_its_steps():
    with Monitor(run_dir="real", sensors="simulated:a100@10ms", quiet=True) as monitor:
        for _ in range(10):
            time.sleep(0.005)
            monitor.step()
    result = plan(pilot="real", total_steps=1000)
    assert result.days.mid * 86400 >= 1000 * 0.005
    assert 0.06 < result.gpu_kwh.mid / result.gpu_hours.mid < 0.35  # from idle to busy
    assert result.tokens_per_second is None
    assert "simulated" in result.basis
    assert "export GREENTRAIN_TOTAL_STEPS=1000" in result.job_script
    with pytest.raises(SettingError, match="counted no tokens"):
        plan(pilot="real", tokens="1B")
