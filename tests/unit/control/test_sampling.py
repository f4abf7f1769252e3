from greentrain.control.cost import Cost
from greentrain.control.estimator.noise import Noise, StepSample


def test_samples_that_beat_against_the_counters_tick_are_not_taken_for_exact():
    """Read every 106 ms, a counter that ticks every 100 ms gives a long row of equal errors."""
    noise, sample = Noise(), StepSample(5, 5, Cost(0.106, 0.1 * 300))
    for _ in range(15):
        noise.compare(sample, sample)

    assert noise.scatter(25, 0.53).own_variance ** 0.5 > 0.106 / 0.1 - 1
