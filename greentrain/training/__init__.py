"""What runs inside a rank, behind `Monitor`. It has no numerics and no GPU driver."""
