"""What a rank finds out about its loop unasked: its waits for data, and its precision.

`greentrain run` loads these files into commands whose Python may lack greentrain, so each imports
only the standard library.
"""
