"""What passes between a rank and its agent. Ranks import this, so it stays light."""
