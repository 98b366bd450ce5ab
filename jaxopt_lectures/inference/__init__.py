"""What the curvature at a minimiser says: a posterior, and how fast descent can be."""
