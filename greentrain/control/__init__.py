"""Decides levels, precision and stops: observations in, a plan out, with no clock and no I/O.

`core` runs the controller and then the guard. The controller feeds one estimator, asks the
policies for proposals, and picks among them. Every tuning number is a named constant beside the
code that uses it, and benchmarks/tuning.py moves each of them.
"""
