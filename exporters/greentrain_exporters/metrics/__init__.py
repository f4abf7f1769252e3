"""Which metrics there are, their values in a snapshot or a ledger, and their text formats."""
