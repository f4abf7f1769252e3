"""The screen of `greentrain top`, and what it knows of a run."""
