"""Least squares: its solvers, curve fitting, and error bars."""
