"""The checks of sweeps. Each module runs in the job of the module of that name above."""
