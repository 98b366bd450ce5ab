"""Problems, the solver protocol, statuses, results and the flat view of a pytree."""
