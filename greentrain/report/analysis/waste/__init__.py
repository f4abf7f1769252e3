"""What a run could have saved without root: where its energy went, and what of that can go."""
