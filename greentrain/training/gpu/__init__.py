"""Asking torch about this rank's GPU, without initialising it or waiting for it."""
