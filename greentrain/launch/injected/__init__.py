"""What runs in the Python processes of a wrapped command.

The command may use another environment, so these files need only the standard library and torch.
"""
