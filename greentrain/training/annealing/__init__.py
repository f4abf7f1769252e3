"""The learning rate's cooldown in a rank. `control/annealing.py` plans it."""
