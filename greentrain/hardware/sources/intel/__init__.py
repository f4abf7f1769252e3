"""Intel GPUs, through Level Zero or hwmon."""
