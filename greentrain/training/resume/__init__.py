"""Resuming: the checkpoint state, and what a new attempt takes over from earlier ones."""
