"""How all ranks come to stop, or change precision, at the same step."""
