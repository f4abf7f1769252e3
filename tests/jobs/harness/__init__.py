"""What starts real jobs, gives them a clock and watches them from outside."""
