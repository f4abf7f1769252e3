"""Lowering the precision: the policy, and its checks on the loss."""
