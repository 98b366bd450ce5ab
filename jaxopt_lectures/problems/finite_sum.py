"""The mean of a loss over examples."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, field, replace
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core.each import Each, one_solve, unmarked
from jaxopt_lectures.core.inputs.data import as_arguments, as_data
from jaxopt_lectures.core.inputs.ragged import lengths_in, ragged_in, with_padding
from jaxopt_lectures.core.options import store_count
from jaxopt_lectures.core.problem import BatchSizes, Conditions, Solution
from jaxopt_lectures.core.rows import (
    block_of,
    fold_blocks,
    left_to_the_compiler,
    on_device,
    streamed_if_large,
    stripes_for,
)
from jaxopt_lectures.linalg.sparse.matrix import is_scipy_sparse
from jaxopt_lectures.problems.function_problem import CostTerm, FunctionProblem, describe
from jaxopt_lectures.problems.lagrangian import first_order_conditions
from jaxopt_lectures.problems.objective import as_real_scalar
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import leaf_names, typed_like
from jaxopt_lectures.tracing.staging import StagedFunction, stage

T = TypeVar("T")

# A default block holds about this many numbers of the data, in this range of examples.
_CPU = (2**19, 16, 2048)
_ACCELERATOR = (2**24, 16, 2**16)


class ReadOnce(Iterator[PyTree]):
    """Hides an iterator from JAX, which warns of a built-in one in a pytree."""

    def __init__(self, batches: Iterator[PyTree]) -> None:
        self._batches = batches

    def __next__(self) -> PyTree:
        return next(self._batches)


@spec
class FiniteSum(FunctionProblem):
    """Minimise the mean of `loss(x, example, *args)` over the first axis of `data`.

    It takes the keywords of `FunctionProblem` too. A prior is divided by the number of examples,
    and an aux is averaged like the loss.

    Attributes:
        loss: A pure function that returns a real scalar.
        data: A pytree of arrays, all of one length. With `batched=True` it may instead be any
            iterable of batches, which `Optax` reads once in each epoch.
        args: As in `Objective`.
        batched: Whether `loss` takes a batch of any length, and returns its mean.
        block_size: How many examples are evaluated at once when all are needed.
        model_state: Statistics that `Optax` carries from batch to batch, such as BatchNorm's. The
            batched loss is then `loss(x, model_state, batch, *args) -> (value, new_model_state)`.
    """

    loss: Callable[..., Any]
    data: PyTree
    args: Any = ()
    batched: bool = False
    _: KW_ONLY
    block_size: int | None = None
    model_state: PyTree = None
    _count: Any = field(default=None, repr=False)  # Of the examples, if `data` has been padded.
    _reports_state: bool = field(default=False, repr=False)  # If so, aux is (aux, new model state).

    _function_name: ClassVar[str] = "loss"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.data, Iterator):
            object.__setattr__(self, "data", ReadOnce(self.data))
        if ragged_in(self.data):
            lengths_in(self.data)  # The rest waits until they are `padded`.
            return
        if any(map(is_scipy_sparse, jax.tree.leaves(self.data))):
            raise ValueError(
                "`data` cannot be sparse. Use its `toarray()`, or pass it whole in the `args` of "
                "an `Objective`."
            )
        object.__setattr__(self, "data", as_data("data", self.data))
        if self.block_size is not None:
            store_count(self, "block_size", 1)
        if self.model_state is not None:
            arrays = as_arguments("model_state", self.model_state)
            arrays = jax.tree.map(lambda a: a if hasattr(a, "dtype") else np.asarray(a), arrays)
            object.__setattr__(self, "model_state", arrays)
        if not self.batched and (self.model_state is not None or is_iterable_of_batches(self.data)):
            cause = (
                "`data` is an iterable of batches"
                if self.model_state is None
                else "there is a `model_state`"
            )
            raise ValueError(f"`batched=True` is needed, because {cause}.")

    def with_model_state(self, model_state: PyTree) -> Self:
        return self if model_state is None else replace(self, model_state=model_state)

    @property
    def has_model_state(self) -> bool:
        return self.model_state is not None

    @property
    def _before_batch(self) -> tuple[PyTree, ...]:
        """What `loss` takes between x and the data."""
        return (self.model_state,) if self.has_model_state else ()

    def conditions(self, near: Solution) -> Conditions:
        return first_order_conditions(self, near)

    def may_pad(self, x: PyTree, lengths: Any) -> bool:
        return not self.batched and self.penalty is None

    def padded(self, length: int) -> Self:
        if not ragged_in(self.data):
            return self
        counts = lengths_in(self.data).astype(np.int32)
        count = Each(counts) if counts.min() < length else None
        return replace(self, data=with_padding(self.data, length), _count=count)

    def linked(self) -> None:
        return None

    def _function_and_args(self) -> tuple[Any, Any]:
        return self.loss, self.args

    @property
    def num_terms(self) -> Any:
        return self._rows if self._count is None else unmarked(self._count)

    @property
    def _rows(self) -> int:
        if is_iterable_of_batches(self.data):
            raise TypeError(
                "`data` is an iterable of batches, which only `solve` with an `Optax` solver "
                "reads, outside `jit`, `vmap` and `grad`. Otherwise pass the data as arrays."
            )
        data = one_solve(self.data)
        lengths = {}
        for where, leaf in zip(leaf_names("data", data), jax.tree.leaves(data), strict=True):
            if not getattr(leaf, "shape", ()):
                raise ValueError(
                    f"`{where}` must be an array of numbers with one example per entry of its "
                    f"first axis, got {leaf!r}. Pass what all examples share through `args`."
                )
            lengths[where] = leaf.shape[0]
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"`{where}` has {length}" for where, length in lengths.items())
            raise ValueError(f"The leaves of `data` must have the same length, but {found}.")
        if not any(lengths.values()):
            raise ValueError("`data` holds no examples.")
        return max(lengths.values())

    @property
    def _block(self) -> int:
        count = self._rows
        if self._count is not None:
            return count
        if self.has_model_state and (self._reports_state or self.block_size is None):
            return count  # Its statistics are those of the whole batch.
        entries = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(one_solve(self.data)))
        numbers, fewest, most = _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
        default = min(max(numbers // max(entries, 1), fewest), most)
        stripes = stripes_for(count)
        return min(max((self.block_size or default) // stripes, 1) * stripes, count)

    def term(self, batch: PyTree, key: jax.Array | None) -> CostTerm:
        """The value as `batch` alone estimates it."""
        return self.with_prior(lambda x: self._cost(x, key, batch))

    def _cost(
        self, x: PyTree, key: jax.Array | None, batch: PyTree = None
    ) -> tuple[jax.Array, PyTree]:
        def checked(key: jax.Array | None, data: PyTree) -> tuple[jax.Array, PyTree]:
            output, aux = self.call(x, key, *self._before_batch, data)
            aux = jax.tree.map(lambda a: 1.0 * a, aux)
            if self.has_model_state:
                output, model_state = self._value_and_state(output)
                aux = (aux, model_state) if self._reports_state else aux
            hint = "Return the mean over the batch." if self.batched else "It sees one example."
            return as_real_scalar("loss", output, hint), aux

        if self.batched:
            return checked(key, batch)
        keys = [jax.random.split(k, _length(batch)) for k in self._keywords(key).values()]
        outputs = jax.vmap(checked)(next(iter(keys), None), batch)
        return jax.tree.map(self._mean, outputs)

    def _mean(self, rows: jax.Array) -> jax.Array:
        if self._count is None:
            return jnp.mean(rows, axis=0)
        counts = lax.broadcasted_iota(jnp.int32, rows.shape, 0) < self._count
        return jnp.sum(rows, axis=0, where=counts) / self._count.astype(rows.dtype)

    def _raw_function(self, x: PyTree) -> PyTree:
        return None if is_iterable_of_batches(self.data) else self._cost(x, None, self.data)

    def _value_and_state(self, output: Any) -> tuple[Any, PyTree]:
        if not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(
                "With a `model_state`, `loss` must return a pair (value, new_model_state), but it "
                f"returned {describe(output)}."
            )
        old, new = (jax.tree.map(jnp.shape, state) for state in (self.model_state, output[1]))
        if jax.tree.flatten(old) != jax.tree.flatten(new):
            raise ValueError(
                f"`loss` must return a model state shaped like its input, {old}; got {new}."
            )
        return output[0], typed_like(output[1], self.model_state)

    def average(self, measure: Callable[[CostTerm], T], key: jax.Array | None = None) -> T:
        count, block = self._rows, self._block
        stripes, key = stripes_for(count), self._keywords(key).get("key")
        data = jax.tree.map(on_device, left_to_the_compiler(streamed_if_large(self.data)))
        if block == count:
            return measure(self.term(jax.tree.map(lambda rows: rows[:], data), key))

        def share(first: Any, length: int) -> T:
            batch = jax.tree.map(
                lambda rows: block_of(rows, first // stripes, length // stripes, stripes), data
            )
            found = measure(
                self.term(batch, None if key is None else jax.random.fold_in(key, first))
            )
            return jax.tree.map(lambda leaf: leaf * (length / count), found)

        firsts, left = jnp.arange(0, count - block + 1, block, dtype=jnp.int32), count % block
        rest = functools.partial(share, count - left, left) if left else None
        return fold_blocks(lambda first: share(first, block), firsts, rest=rest)

    def staged(self, x: PyTree, batch_sizes: BatchSizes = (None,)) -> Self:
        if self.block_size is None and None not in batch_sizes:
            # That many are known to fit in memory, and need no trace of their own.
            return replace(self, block_size=batch_sizes[0]).staged(x, batch_sizes)
        return replace(super().staged(x, batch_sizes), data=streamed_if_large(self.data))

    def resampled(self, x: PyTree, key: jax.Array) -> dict[str, Any]:
        drawn = jax.random.randint(key, (self._rows,), 0, self.num_terms)
        return {"data": jax.tree.map(lambda rows: rows[drawn], self.data)}

    def _output_like(self, x: PyTree) -> PyTree:
        return None if self.has_aux or self.has_model_state else 0.0

    def _staged_function(self, x: PyTree, batch_sizes: BatchSizes) -> Callable[..., Any]:
        count, data = self._rows, one_solve(self.data)

        def for_batch(*length: int) -> StagedFunction:
            batch = jax.tree.map(
                lambda rows: jax.ShapeDtypeStruct(
                    (*length, *rows.shape[1:]), jax.dtypes.canonicalize_dtype(rows.dtype)
                ),
                data,
            )
            before, keywords = (x, *self._before_batch), self._keywords(None)
            staged = stage(self.loss, *before, batch, *self.args, **keywords)
            known = jax.tree.map(lambda a, b: a if isinstance(a, np.ndarray) else b, data, batch)
            return staged.checked(*before, known, *self.args, **keywords)

        if not self.batched:
            return for_batch()
        whole = count if self.has_model_state else None
        sizes = [min(size or count, count) for size in (self._block, *batch_sizes) if size or whole]
        staged = {size: for_batch(size) for size in {*sizes, *(count % s for s in sizes)} - {0}}
        outputs = [jax.tree.leaves(one.program.output) for one in staged.values()]
        if self.has_aux and len({tuple(leaf.shape for leaf in out) for out in outputs}) > 1:
            raise ValueError(
                "`loss` and its aux are averaged over batches, so their shapes must not depend on "
                "the batch's length. Return means."
            )
        return ForEachLength(staged, 1 + len(self._before_batch))


@spec
class ForEachLength:
    """Stands in for a batched loss, for batches of the lengths that it was staged with."""

    staged: dict[int, StagedFunction]
    place: int  # That of the batch among its arguments.

    def __call__(self, *args: Any, **keywords: Any) -> PyTree:
        return self.staged[_length(args[self.place])](*args, **keywords)


def is_iterable_of_batches(data: Any) -> bool:
    """Whether it is no array, and no container of arrays that JAX can see into."""
    is_opaque = jax.tree_util.all_leaves([data]) and not hasattr(data, "shape")
    return is_opaque and isinstance(data, Iterable) and not isinstance(data, str)


def _length(batch: PyTree) -> int:
    return jax.tree.leaves(batch)[0].shape[0]
