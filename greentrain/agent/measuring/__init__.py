"""Measuring one node: its meters' totals, and its ranks' steps laid over them."""
