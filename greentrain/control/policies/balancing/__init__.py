"""Lower levels for the GPUs that wait for others, in a pipeline or behind a straggler."""
