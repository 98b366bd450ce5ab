"""The kinds of member that a genetic algorithm can breed, one a file."""
