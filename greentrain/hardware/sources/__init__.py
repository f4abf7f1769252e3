"""One module for each source of readings, with a `discover()` that returns `Found`.

To add a source, write its module here and give it a line in `discovery.SOURCES`.
"""
