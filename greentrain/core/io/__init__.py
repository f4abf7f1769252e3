"""Reading and writing outside the process: files, text from the system, and HTTP."""
