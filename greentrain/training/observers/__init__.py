"""What a rank finds out about its loop unasked: its waits for data, and its precision.

`greentrain run` loads this folder into commands whose Python may lack greentrain, so it imports
only the standard library and its own modules.
"""
