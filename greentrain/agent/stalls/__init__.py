"""A node's part in a stall: its ranks' stacks, the way to the lead, and the abort."""
