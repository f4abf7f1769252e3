"""Starting an attempt: the ranks meet, one opens the run directory, each node starts an agent."""
