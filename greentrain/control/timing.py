"""How quickly meters, caps and the agent are taken to respond."""

TICK_SECONDS = 0.1  # an energy counter may be this stale
SETTLE_SECONDS = 2.0  # from setting a cap to its full effect, counting the driver's averaging
LEVEL_TOLERANCE = 0.004  # a read-back that differs by less is the same level, rounded
LEVEL_TIMEOUT_SECONDS = 30.0  # a level that has not taken effect by then never will
WARM_UP_STEPS = 2  # compilation and allocation land in these, also after a change of precision
SHORTEST_OBSERVE_SECONDS = 0.1  # observing more often would only read the same tick again
