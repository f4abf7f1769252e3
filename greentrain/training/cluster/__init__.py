"""The job around this process: its launcher, its scheduler, the other ranks and their store."""
