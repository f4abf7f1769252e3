"""Intensity services: their requests, their replies, and polling one during a run."""
