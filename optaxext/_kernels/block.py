"""What the kernels share: the arithmetic on a block of whole rows, and the type of their results."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from optaxext._math.statistics import Normalizer, average

FLOPS_PER_ENTRY = 6  # three products here, and three sums

_GPU_PROGRAMS = 256  # about two a multiprocessor
_MIN_BAND_HEIGHT = 64  # each band writes two rows of sums, which XLA reads again


def sums_type(*shape: int) -> jax.ShapeDtypeStruct:
    """Inside `shard_map`, Pallas wants to be told along which axes a result varies."""
    return jax.ShapeDtypeStruct(shape, jnp.float32, manual_axis_type=jax.sharding.ManualAxisType())


def gpu_band_height(count: int, height: int) -> int:
    """The rows that one program walks down, for `count` matrices: a power of two."""
    return max(_MIN_BAND_HEIGHT, pl.next_power_of_2(pl.cdiv(height, pl.cdiv(_GPU_PROGRAMS, count))))


def widened(block: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
    """A part of the gradient in float32, times a clip's factors."""
    return functools.reduce(jnp.multiply, factors, block.astype(jnp.float32))


def row_factor(old: jax.Array, row_sums: jax.Array, numbers: Normalizer, width: int) -> jax.Array:
    """The new 1 / sqrt(R). It scales g before the square, since g^2 may leave float32 where g^2 / R does not."""
    return lax.rsqrt(average(old, row_sums / width, numbers))


def block_squares(
    block: jax.Array, old: jax.Array, numbers: Normalizer, width: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The row sums of g^2, then g^2 and g^2 / R. Padding must be 0 in `block` and 1 in `old`, which is a column."""
    squares = block * block
    by_row = jnp.sum(squares, 1, keepdims=True)
    scaled = block * row_factor(old, by_row, numbers, width)
    return by_row, squares, scaled * scaled
