"""What a step costs at each level and precision, as learned from the run itself."""
