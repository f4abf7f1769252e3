"""The programs that the ranks of these tests run."""
