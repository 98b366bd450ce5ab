"""The problem of fitting a curve, its kinds of noise, and its result."""
