"""The analytic model of a transformer's training step: its shape, layout, memory and time."""
