"""Prior densities, normalised as in `scipy.stats`. Each covers every array of its subtree."""

import abc
import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core.options import check_above, check_broadcasts, store_setting
from jaxopt_lectures.linalg.cholesky import cholesky, log_determinant
from jaxopt_lectures.problems.transforms import PositiveDefinite, Simplex, Transform
from jaxopt_lectures.pytrees.records import spec


class Prior(abc.ABC):
    """A density p(x) for one array.

    Attributes:
        support: The transform that keeps x where the density is defined, or None if that is
            everywhere. A problem's own `transform` takes its place.
        has_kink: Whether the energy is a sum over the entries, each smooth but for a kink at zero.
            Solvers then give exact zeros. Otherwise it must be smooth.
    """

    support: ClassVar[Transform | None] = None
    has_kink: ClassVar[bool] = False

    @abc.abstractmethod
    def energy(self, x: jax.Array) -> jax.Array:
        """−ln p(x), as one number. Only `log_evidence` needs its normalising constant."""

    def check(self, x: Any, where: str) -> None:
        """Raise if the settings do not suit an array shaped like `x`, which is called `where`."""
        return


@spec
class _Entrywise(Prior):
    """Independent entries. `scale` broadcasts to x, and is infinite where the prior is flat."""

    scale: Any

    def __post_init__(self) -> None:
        store_setting(self, "scale")
        if isinstance(self.scale, float):
            check_above("`scale`", self.scale, 0)

    def check(self, x: Any, where: str) -> None:
        check_above(f"The prior's `scale` for `{where}`", self.scale, 0)
        check_broadcasts(f"The prior's `scale` for `{where}`", np.shape(self.scale), x.shape)

    def _weight(self, x: jax.Array) -> jax.Array:
        return 1 / jnp.asarray(self.scale, x.real.dtype)

    def _log_normaliser(self, x: jax.Array, width: float) -> jax.Array:
        """Σ ln(`width`·scale), over the entries that are not flat."""
        scale = jnp.asarray(self.scale, x.real.dtype)
        logs = jnp.where(scale == jnp.inf, 0, jnp.log(width * scale))
        return jnp.sum(logs) * (_parts(x).size // max(scale.size, 1))


def _parts(x: jax.Array) -> jax.Array:
    """A complex number counts as two real ones."""
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


@spec
class Gaussian(_Entrywise):
    """Each entry is normal, with the standard deviation `scale`: ridge regression's penalty."""

    _: KW_ONLY
    mean: Any = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        store_setting(self, "mean")

    def check(self, x: Any, where: str) -> None:
        super().check(x, where)
        check_broadcasts(f"The prior's `mean` for `{where}`", np.shape(self.mean), x.shape)

    def residuals(self, x: jax.Array) -> jax.Array:
        return _parts((x - jnp.asarray(self.mean, x.dtype)) * self._weight(x))

    def energy(self, x: jax.Array) -> jax.Array:
        return jnp.sum(self.residuals(x) ** 2) / 2 + self._log_normaliser(x, math.tau**0.5)


@spec
class Laplace(_Entrywise):
    """Each entry has the density exp(−|x| / `scale`) / (2·`scale`): the lasso's penalty."""

    has_kink: ClassVar[bool] = True

    def energy(self, x: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(_parts(x)) * self._weight(x)) + self._log_normaliser(x, 2)


@spec
class Dirichlet(Prior):
    """p(x) ∝ Π xₖ^(αₖ − 1) on the simplex along the last axis; `concentration` α broadcasts."""

    concentration: Any

    support: ClassVar[Transform] = Simplex()

    def __post_init__(self) -> None:
        store_setting(self, "concentration")
        if isinstance(self.concentration, float):
            check_above("`concentration`", self.concentration, 0)

    def check(self, x: Any, where: str) -> None:
        self.support.check(x, where)
        check_above(f"The prior's `concentration` for `{where}`", self.concentration, 0)
        check_broadcasts(
            f"The prior's `concentration` for `{where}`", np.shape(self.concentration), x.shape
        )

    def energy(self, x: jax.Array) -> jax.Array:
        alpha = jnp.broadcast_to(jnp.asarray(self.concentration, x.dtype), x.shape)
        alpha = jnp.where(alpha > 0, alpha, jnp.nan)
        logs = jnp.log(jnp.where((x == 0) & (alpha == 1), 1, x))
        return jnp.sum(lax.lgamma(alpha) - (alpha - 1) * logs) - jnp.sum(
            lax.lgamma(jnp.sum(alpha, -1))
        )


@spec
class Wishart(Prior):
    """p(X) ∝ |X|^((ν − d − 1)/2) exp(−½ tr V⁻¹X) for a d × d *precision* matrix X.

    Attributes:
        dof: ν, which must exceed d − 1.
        scale: V: a matrix, its diagonal, or a multiple of the identity.
    """

    dof: Any
    scale: Any

    support: ClassVar[Transform] = PositiveDefinite()

    def __post_init__(self) -> None:
        store_setting(self, "dof")
        store_setting(self, "scale")

    def check(self, x: Any, where: str) -> None:
        self.support.check(x, where)
        check_above(f"The prior's `dof` for `{where}`", self.dof, x.shape[-1] - 1)
        check_broadcasts(f"The prior's `dof` for `{where}`", np.shape(self.dof), x.shape[:-2])
        check_broadcasts(f"The prior's `scale` for `{where}`", np.shape(self.scale), x.shape)

    def energy(self, x: jax.Array) -> jax.Array:
        order = x.shape[-1]
        dof, scale = jnp.asarray(self.dof, x.dtype), jnp.asarray(self.scale, x.dtype)
        dof = jnp.where(dof > order - 1, dof, jnp.nan)
        root, whiten = cholesky(scale if scale.ndim > 1 else scale * jnp.eye(order, dtype=x.dtype))
        trace = jnp.einsum(
            "...ij,...jk,...ik->...", whiten, x, whiten, precision=lax.Precision.HIGHEST
        )
        normaliser = dof * (order * math.log(2) + log_determinant(root)) / 2
        from jax.scipy.special import multigammaln  # It takes long to import.

        normaliser += multigammaln(dof / 2, order)
        return jnp.sum(
            (trace - (dof - order - 1) * log_determinant(cholesky(x)[0])) / 2 + normaliser
        )
