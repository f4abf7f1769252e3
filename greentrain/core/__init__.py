"""What every package shares: units, formatting, energy accounting, and models of the machine."""
