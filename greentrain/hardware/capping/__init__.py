"""Changing a GPU's power cap or clock under a lease, and putting it back."""
