"""Leaves kept as rows of larger arrays, and sliced out only when something needs one alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optaxext._tree import sharding
from optaxext._tree.checks import is_traced


class Row(NamedTuple):
    """`stack[position]`, not yet computed."""

    stack: Any
    position: int


def take(leaf: Any) -> Any:
    """The array that `leaf` is or stands for."""
    if not isinstance(leaf, Row):
        return leaf
    if isinstance(leaf.stack, jax.ShapeDtypeStruct):
        return abstract(leaf)
    if isinstance(leaf.stack, np.ndarray):
        return leaf.stack[leaf.position]
    return lax.index_in_dim(leaf.stack, leaf.position, keepdims=False)


def take_all(leaves: Mapping[Any, Any]) -> dict[Any, Any]:
    """`take` for many leaves at once, in a form that is quick to compile."""
    rows = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Row) and is_traced(leaf.stack)}
    positions = _hidden_range(max(len(row.stack) for row in rows.values())) if rows else []
    taken = {
        path: lax.dynamic_index_in_dim(row.stack, positions[row.position], keepdims=False, allow_negative_indices=False)
        for path, row in rows.items()
    }
    return {path: taken[path] if path in taken else take(leaf) for path, leaf in leaves.items()}


def stack(leaves: Sequence[Any]) -> Any:
    """`jnp.stack`, which is free if the leaves are all the rows of one stack, in order."""
    whole = leaves[0].stack if isinstance(leaves[0], Row) else None
    in_order = all(isinstance(row, Row) and row.stack is whole and row.position == i for i, row in enumerate(leaves))
    if whole is not None and in_order and whole.shape[0] == len(leaves):
        return whole
    arrays = [take(leaf) for leaf in leaves]
    if all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        return np.stack(arrays)
    if len({explicit_spec(array) for array in arrays}) > 1:
        arrays = [_replicated(array) if explicit_spec(array) else array for array in arrays]
    return jnp.stack(arrays)


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    """The type of an array or a row, as a trace sees it."""
    return sharding.abstract(leaf.stack, 1) if isinstance(leaf, Row) else sharding.abstract(leaf)


def explicit_spec(leaf: Any) -> tuple[Any, ...]:
    """How `leaf` is split along Explicit mesh axes, or () if it is not. Auto axes never show."""
    spec = tuple(jax.typeof(leaf).sharding.spec)
    return spec if any(spec) else ()


def _hidden_range(size: int) -> list[jax.Array]:
    """0, 1, 2 and so on. XLA:CPU compiles a kernel for each offset that it knows, but one for all that it does not."""

    def known() -> list[jax.Array]:
        return [jnp.asarray(position, jnp.int32) for position in range(size)]

    def hidden() -> list[jax.Array]:
        return lax.cond(lax.optimization_barrier(True), known, lambda: known()[::-1])

    return lax.platform_dependent(cpu=hidden, default=known)


def _replicated(array: jax.Array) -> jax.Array:
    return jax.sharding.reshard(array, jax.typeof(array).sharding.update(spec=PartitionSpec()))
