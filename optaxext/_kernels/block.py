"""What the kernels share: the arithmetic on whole rows, and the type of their results."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._math.statistics import Normalizer, average


def sums_type(*shape: int) -> jax.ShapeDtypeStruct:
    """Describes a result of a kernel. Inside `shard_map`, Pallas must be told along which axes it varies."""
    return jax.ShapeDtypeStruct(shape, jnp.float32, manual_axis_type=jax.sharding.ManualAxisType())


def widened(block: jax.Array, factors: Sequence[jax.Array]) -> jax.Array:
    """Casts a part of the gradient to float32, and multiplies it by a clip's factors."""
    return functools.reduce(jnp.multiply, factors, block.astype(jnp.float32))


def row_factor(old: jax.Array, row_sums: jax.Array, numbers: Normalizer, width: int) -> jax.Array:
    """Computes the new 1 / sqrt(R). It scales g before the square, since g^2 may overflow where g^2 / R does not."""
    return lax.rsqrt(average(old, row_sums / width, numbers))
