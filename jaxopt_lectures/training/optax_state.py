"""The state of an optax optimiser's run."""

import jax

from jaxopt_lectures.core.solver import State
from jaxopt_lectures.pytrees.records import PyTree, record


@record
class OptaxState(State):
    """Adds `optimizer_state`, and the `gradient` that the next update will use.

    Attributes:
        free: The free variables, under a transform.
        seed: Where the shuffles and the function's keys come from.
        master_weights: What the optimiser updates, if that is not x or `free`: a float32 copy of
            narrower weights, or a schedule-free optimiser's training point.
        model_state: What the batches so far have made of the problem's, if it has one.
        next_model_state: The same after the batch of `gradient`.
    """

    optimizer_state: PyTree
    gradient: PyTree
    free: PyTree
    seed: jax.Array | None
    master_weights: PyTree
    model_state: PyTree = None
    next_model_state: PyTree = None

    KEPT = ("optimizer_state", "free", "seed", "master_weights", "model_state")

    @property
    def free_variables(self) -> PyTree:
        return self.x if self.free is None else self.free

    @property
    def weights(self) -> PyTree:
        """What the optimiser updates."""
        return self.free_variables if self.master_weights is None else self.master_weights
