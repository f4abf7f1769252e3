"""What is derived from a run directory for people to read.

Ledgers become figures in `analysis`, sentences in `text` and files in `render`. `build.load_run`
returns the `model.Report` that holds the figures, and `compare` puts several side by side.
"""
