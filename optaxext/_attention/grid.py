"""Splits the scores into blocks, and loops over those that are needed."""

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._attention.definition import Shape

Totals = TypeVar("Totals")

# Which axes of the scores the last two axes of an array run along.
OF_QUERIES, OF_KEYS, OF_SCORES, OF_KEYS_LAST = (-2, None), (-1, None), (-2, -1), (None, -1)
Kind = tuple[int | None, int | None]

ALL_BLOCKS = sys.maxsize  # as a known count


@dataclasses.dataclass(frozen=True)
class Blocking:
    """The size of a block.

    Attributes:
        queries: Its queries.
        keys: Its keys.
        heads: About how many heads and sequences it takes at once. With None it takes all, so that none of a sharded
            axis must move between devices.
    """

    queries: int
    keys: int
    heads: int | None

    @classmethod
    def of(cls, shape: Shape, platform: str, is_sharded: bool) -> "Blocking":
        """XLA:CPU shares a product between cores from about 512 rows on. An accelerator needs more to be busy.

        A short sequence gets smaller blocks, so that its mask can still hide some.
        """
        length, entries = (512, 3 * 2**18) if platform == "cpu" else (1024, 2**25)
        queries, keys = (
            _even_part(size, length if size >= 2 * length else max(length // 4, size // 3)) for size in shape[-2:]
        )
        return cls(queries, keys, None if is_sharded else entries // (queries * keys))

    def sizes(self, shape: Shape) -> Shape:
        """Of a block of scores of this `shape`. Along a leading axis it is a divisor."""
        sizes, heads_left = [], self.heads or math.inf
        for whole in reversed(shape[:-2]):
            sizes.append(
                max(size for size in range(1, whole + 1) if whole % size == 0 and size <= max(1, 1.5 * heads_left))
            )
            heads_left /= sizes[-1]
        return (*reversed(sizes), self.queries, self.keys)


def _even_part(whole: int, most: int) -> int:
    """Products are fastest on multiples of 16."""
    return min(whole, 16 * math.ceil(whole / math.ceil(whole / most) / 16))


@dataclasses.dataclass(frozen=True)
class Block:
    """One block of scores of the given `shape`.

    Where no size divides an axis, the last block ends with that axis, and overlaps the one before it.
    """

    shape: Shape
    sizes: Shape
    numbers: Sequence[jax.Array]  # along each axis

    def read(self, array: jax.Array, kind: Kind) -> jax.Array:
        starts, sizes = self._window(array.shape, kind)
        return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)

    def write(self, array: jax.Array, kind: Kind, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(array, new, self._window(array.shape, kind)[0], allow_negative_indices=False)

    def add(self, array: jax.Array, kind: Kind, term: jax.Array) -> jax.Array:
        return self.write(array, kind, self.read(array, kind) + term.astype(array.dtype))

    def without_overlap(self, scores: jax.Array, fill: float) -> jax.Array:
        """`scores`, with `fill` for those that belong to another block."""
        for axis in (-2, -1):
            if self.shape[axis] % self.sizes[axis]:
                positions = self._start(axis) + lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim + axis)
                scores = jnp.where(positions >= self.numbers[axis] * self.sizes[axis], scores, fill)
        return scores

    def _start(self, axis: int) -> jax.Array:
        return jnp.minimum(self.numbers[axis] * self.sizes[axis], self.shape[axis] - self.sizes[axis])

    def _window(self, shape: Shape, kind: Kind) -> tuple[list[Any], list[int]]:
        starts, sizes = [], []
        for size, axis in zip(shape, [*range(len(shape) - 2), *kind], strict=True):
            is_split = axis is not None and size > self.sizes[axis]
            starts.append(self._start(axis) if axis is not None and is_split else jnp.int32(0))
            sizes.append(self.sizes[axis] if axis is not None and is_split else size)
        return starts, sizes


def loop_over_blocks(
    step: Callable[[Block, Totals], Totals],
    totals: Totals,
    shape: Shape,
    sizes: Shape,
    needed: jax.Array,
    known_count: int | None,
) -> Totals:
    """Runs `step` on each block that is `needed`, which is [..., blocks of queries, blocks of keys].

    `known_count` says how many blocks each head needs, if that is known while tracing.
    """
    for axis, size in enumerate(sizes[:-2]):
        if needed.shape[axis] > 1:
            needed = needed.reshape(*needed.shape[:axis], -1, size, *needed.shape[axis + 1 :]).any(axis + 1)
    counts = [math.ceil(whole / size) for whole, size in zip(shape, sizes, strict=True)]
    needed = jnp.broadcast_to(needed, counts).ravel()
    order = jnp.argsort(~needed, stable=True).astype(jnp.int32)
    numbers = jnp.stack([order // math.prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts)], 1)
    if known_count is None:
        count: Any = jnp.sum(needed, dtype=jnp.int32)
    else:
        count = min(known_count * math.prod(counts[:-2]), len(order))
    return lax.fori_loop(0, count, lambda at, totals: step(Block(shape, sizes, list(numbers[at])), totals), totals)
