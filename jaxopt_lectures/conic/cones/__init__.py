"""The cones that constraints lie in, one a file."""
