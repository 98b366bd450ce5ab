"""Robust losses, for `LeastSquares(loss=...)`."""

from jaxopt_lectures.core.losses import Cauchy, Huber, SoftL1

__all__ = ["Cauchy", "Huber", "SoftL1"]
