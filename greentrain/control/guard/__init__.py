"""Decides every stop. It has its own measure of a step, so it outlives a failed controller."""
