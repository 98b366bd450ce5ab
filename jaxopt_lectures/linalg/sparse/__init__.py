"""Sparse matrices with a static pattern, and their factorisations on the host."""
