"""Which of the node's GPUs are the job's, and who else is using them."""
