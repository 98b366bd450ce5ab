"""What a model says of its hidden variables, given the parameters and some data."""

import jax

from jaxopt_lectures.pytrees.records import PyTree, record


@record
class Memberships:
    """A discrete hidden variable.

    Attributes:
        log_likelihood: One for each point or sequence.
        probabilities: Those of the variable's values, along the last axis.
        labels: The likeliest value.
    """

    log_likelihood: jax.Array
    probabilities: jax.Array
    labels: jax.Array


@record
class Estimates:
    """A Gaussian hidden variable, and a log-likelihood for each point or sequence."""

    log_likelihood: jax.Array
    mean: jax.Array
    covariance: jax.Array


@record
class Expectations:
    """What a user's E-step returned."""

    log_likelihood: jax.Array
    stats: PyTree
