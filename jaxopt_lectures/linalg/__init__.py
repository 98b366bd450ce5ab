"""Every factorisation and iterative linear solver that the methods use."""
