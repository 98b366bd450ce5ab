"""Which programs suit dense algebra, and the limit that it sets on their size."""

MOST_NUMBERS = 2**30  # In working memory: 8 GiB of float64.
_SMALL = 2**21  # Multiplications in a dense step, below which calls to the host would cost more.
_DENSE = 0.25  # A share of stored entries from which on the factor is dense anyway.


def _numbers(variables: int, equalities: int, other_rows: int) -> int:
    """About four copies of the constraints and of the two matrices that are factored."""
    return 4 * (variables * (variables + equalities + other_rows) + equalities**2)


def suits_sparse_algebra(
    variables: int, equalities: int, other_rows: int, entries: int, has_blocks: bool
) -> bool:
    """For a program whose matrices store so many `entries`."""
    rows = variables + equalities + other_rows
    is_small = variables**2 * rows <= _SMALL
    is_too_large = _numbers(variables, equalities, other_rows) > MOST_NUMBERS
    return is_too_large or not (is_small or has_blocks or entries > _DENSE * variables * rows)


def check_size(
    variables: int,
    equalities: int,
    other_rows: int,
    itemsize: int = 8,
    solver: str = "InteriorPoint",
    instead: str = 'sparse matrices, with the `linear_solver` "auto"',
) -> None:
    """Refuse a program too large to solve. A semidefinite block of order k counts as k² rows."""
    numbers = _numbers(variables, equalities, other_rows)
    if numbers > MOST_NUMBERS:
        raise ValueError(
            f"The problem is too large: with {variables:,} variables and "
            f"{equalities + other_rows:,} rows of constraints, the dense algebra of "
            f"`{solver}` would need about {numbers * itemsize / 2**30:,.1f} GiB of memory, "
            f"and its limit is {MOST_NUMBERS * itemsize / 2**30:g} GiB. Use {instead}."
        )
