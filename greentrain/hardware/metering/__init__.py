"""Turning the sensors' readings into the job's energy. Nothing here changes a device."""
