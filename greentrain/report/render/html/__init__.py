"""The report as a page, with its charts."""
