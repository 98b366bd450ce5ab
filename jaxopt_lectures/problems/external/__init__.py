"""Functions that JAX cannot trace."""
