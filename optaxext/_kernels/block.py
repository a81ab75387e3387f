"""What both kernels share: the arithmetic on a block of whole rows, and the type of their results."""

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._math.statistics import Normalizer, average

FLOPS_PER_ENTRY = 6  # three products here, and three sums


def sums_type(*shape: int) -> jax.ShapeDtypeStruct:
    """Inside `shard_map`, Pallas wants to be told along which axes a result varies."""
    return jax.ShapeDtypeStruct(shape, jnp.float32, manual_axis_type=jax.sharding.ManualAxisType())


def block_squares(
    block: jax.Array, old: jax.Array, numbers: Normalizer, width: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The row sums of g^2, then g^2 and g^2 / R. Padding must be 0 in `block` and 1 in `old`, which is a column."""
    block = block.astype(jnp.float32)
    squares = block * block
    by_row = jnp.sum(squares, 1, keepdims=True)
    # Scaled before it is squared, since g^2 may underflow or overflow where g^2 / R does not.
    scaled = block * lax.rsqrt(average(old, by_row / width, numbers))
    return by_row, squares, scaled * scaled
