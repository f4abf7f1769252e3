"""The formats of a report, one to a file."""
