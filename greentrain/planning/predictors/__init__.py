"""What predicts a job's pace: the analytic model, or a pilot run."""
