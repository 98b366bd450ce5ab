"""Analyses and rewrites: `pruning` and `hoisting` of the graph, and the rest of the scheduled
program, in the order that `pipeline.py` runs them."""
