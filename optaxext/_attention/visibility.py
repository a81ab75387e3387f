"""Finds the scores that a mask hides: those whose weight is exactly zero.

Nothing here knows what a mask looks like. The model's own formula is evaluated at the least and the greatest product
that can occur. A score is hidden if at its greatest it lies so far under another of its row, at that one's least, that
its exponential underflows. So a fill of -30 hides nothing, and neither does any fill in a row that has only fills.

For a constant mask that happens while tracing, for products up to 2^20. Otherwise it happens in each step, with a bound
from the queries' and keys' norms.
"""

import concurrent.futures
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxext._attention import formulas
from optaxext._attention.definition import Attention, Shape
from optaxext._attention.formulas import Formula

Result = TypeVar("Result")

LARGEST_PRODUCT = 2.0**20  # assumed while tracing, when the queries and keys are not known
_MONOTONE = frozenset({"add", "atan", "clamp", "erf", "exp", "logistic", "max", "min", "mul", "neg", "sub", "tanh"})
_known: dict[Hashable, Any] = {}


def may_hide(attention: Attention) -> bool:
    """Whether the scores read something that could be a mask, and have their extremes at those of the product."""
    has_mask = any(part.name == formulas.SIDE and part.along_keys for part in attention.scores.parts())
    return has_mask and _is_monotone(attention.scores)


def _is_monotone(part: Formula) -> bool:
    scores = [at for at, operand in enumerate(part.operands) if operand.is_score]
    if part.name == "select_n" and 0 not in scores:
        return all(_is_monotone(part.operands[at]) for at in scores)
    if len(scores) != 1:
        return part.name == formulas.ARGUMENT
    is_known = part.name in _MONOTONE or part.name == formulas.CAST or (part.name == "div" and scores == [0])
    return is_known and formulas.is_real(part.dtype) and _is_monotone(part.operands[scores[0]])


def largest_product(queries: jax.Array, keys: jax.Array, dtype: Any) -> jax.Array:
    """By Cauchy and Schwarz, with a margin for rounding."""
    squares = [jnp.max(jnp.sum(jnp.square(array.astype(dtype)), -1)) for array in (queries, keys)]
    return 1.05 * jnp.sqrt(squares[0]) * jnp.sqrt(squares[1])


def hidden_scores(attention: Attention, largest: Any, sides: Sequence[jax.Array]) -> jax.Array:
    """For `sides` that hold whole rows. A NaN hides nothing."""
    first, second = attention.scores_at(largest, sides), attention.scores_at(-largest, sides)
    underflow = float(np.log(np.finfo(attention.wide_dtype).smallest_subnormal)) - 1
    return jnp.maximum(first, second) - jnp.max(jnp.minimum(first, second), -1, keepdims=True) < underflow


def map_rows(function: Callable[[list[jax.Array]], Any], sides: Sequence[jax.Array], length: int, size: int) -> Any:
    """Stacks `function` of each block of `size` queries. The last block ends with the last query."""

    def block(start: jax.Array) -> Any:
        return function([rows_of(side, jnp.minimum(start, length - size), size) for side in sides])

    return lax.map(block, jnp.arange(0, length, size, dtype=jnp.int32))


def rows_of(side: jax.Array, start: jax.Array, size: int) -> jax.Array:
    return side if side.shape[-2] == 1 else lax.dynamic_slice_in_dim(side, start, size, -2)


@dataclasses.dataclass(frozen=True)
class NeededBlocks:
    """The kernel that says of each block of queries and keys whether any of its scores is not hidden.

    It takes the largest product and the sides, and gives [..., blocks of queries, blocks of keys].
    """

    attention: Attention
    lengths: tuple[int, int]
    sizes: tuple[int, int]

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        largest, *sides = operands
        count = -(-self.lengths[1] // self.sizes[1])

        def needed(rows: list[jax.Array]) -> jax.Array:
            hidden = jnp.all(hidden_scores(self.attention, largest, rows), -2)
            hidden = jnp.broadcast_to(hidden, (*hidden.shape[:-1], self.lengths[1]))
            padding = [(0, 0)] * (hidden.ndim - 1) + [(0, count * self.sizes[1] - self.lengths[1])]
            return ~jnp.pad(hidden, padding, constant_values=True).reshape(*hidden.shape[:-1], count, -1).all(-1)

        return [jnp.moveaxis(map_rows(needed, sides, self.lengths[0], self.sizes[0]), 0, -2)]

    def differentiable(self) -> "NeededBlocks":
        return self

    def flops(self, shapes: Sequence[Shape]) -> int:
        return 0

    def held_bytes(self, shapes: Sequence[Shape]) -> int:
        return 0

    def while_tracing(self, sides: Sequence[np.ndarray]) -> np.ndarray:
        """[blocks of queries, blocks of keys], for sides that are constants."""

        def needed(*own: jax.Array) -> jax.Array:
            (blocks,) = self(jnp.full((1,) * own[0].ndim, LARGEST_PRODUCT), *own)
            return blocks.reshape(-1, *blocks.shape[-2:]).any(0)

        return computed_now(self, needed, sides)


def computed_now(key: Hashable, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> Any:
    """`function(*arrays)` as NumPy arrays, in the middle of a trace. `key` stands for the function in a cache."""
    digests = [(array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()) for array in arrays]
    if (key, *digests) not in _known:
        _known[key, *digests] = outside_traces(lambda: jax.device_get(jax.jit(function)(*arrays)))
    return _known[key, *digests]


def outside_traces(function: Callable[[], Result]) -> Result:
    """JAX keeps its trace, its mesh and its guards for each thread, so a new thread has none of the caller's."""
    has_x64 = jax.enable_x64.value

    def run() -> Result:
        with jax.enable_x64(has_x64), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            return function()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
