"""What only the lead node's agent does: add up the nodes, price the total and issue orders."""
