"""Analyses and rewrites: `pruning`, `hoisting` and `ordering` of the graph, and the rest of the
scheduled program, in the order that `pipeline.py` runs them."""
