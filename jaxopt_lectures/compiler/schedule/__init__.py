"""From the graph to statements on scalars: which axes are unrolled and which become loops, what is
fused or stored, how reductions are tiled, and how rows are handed to lanes. `frame.py` looks up the
schedule for each kind of node, which the other files register as they are imported."""

from jaxopt_lectures.compiler.schedule import control, entries, indexing, reductions

__all__ = ["control", "entries", "indexing", "reductions"]
