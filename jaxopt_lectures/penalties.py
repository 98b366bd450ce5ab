"""Non-smooth terms for `penalty=`, which `ProximalGradient` minimises."""

from jaxopt_lectures.problems.nonsmooth.penalties import (
    L1,
    ElasticNet,
    GroupLasso,
    NuclearNorm,
    Projection,
)

__all__ = ["L1", "ElasticNet", "GroupLasso", "NuclearNorm", "Projection"]
