"""What every package shares: units, times, display, files, energy, and models of the machine."""
