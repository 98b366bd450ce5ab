"""Pictures of results. They need matplotlib; each takes its axes as `ax=`, and returns them."""

from jaxopt_lectures.plot.expressions import tree
from jaxopt_lectures.plot.fits import fit, profile
from jaxopt_lectures.plot.models import mixture
from jaxopt_lectures.plot.runs import convergence, minima, paths

__all__ = ["convergence", "fit", "minima", "mixture", "paths", "profile", "tree"]
