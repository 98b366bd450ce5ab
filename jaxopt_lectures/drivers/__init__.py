"""What runs a solver: the loop, the batch schedule, chains and history."""
