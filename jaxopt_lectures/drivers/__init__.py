"""What runs a solver: the loop, the batch schedule, chains, history and implicit derivatives."""
