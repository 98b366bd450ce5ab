"""Methods for nonlinear constraints."""
