"""Methods that keep a population, and need no derivatives."""
