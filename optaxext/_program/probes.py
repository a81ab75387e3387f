"""Numbers that XLA cannot know until some arrays exist. What depends on one has to wait for those arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from optaxext._program.blocks import on_mesh_of


def apart(function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """Calls `function` so that XLA:CPU fuses it neither with what made its arguments nor with what reads its result."""
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def true_once_read(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns true, whatever `arrays` hold. XLA cannot tell that without them."""
    total = sum(map(_corner, arrays[1:]), _corner(arrays[0]))
    return (total >= 0) | ~(total > 0)


def zero_once_read(array: jax.Array) -> jax.Array:
    """Returns a zero to add to a loop's first totals. XLA:CPU would otherwise fill those of all layers at the start."""
    return jnp.where(apart(true_once_read, [lax.stop_gradient(array)]), 0, 1)


def _corner(array: jax.Array) -> jax.Array:
    """Returns one entry. An axis that is sharded explicitly cannot be indexed, so it is summed."""
    limits = [size if names else 1 for size, names in zip(array.shape, jax.typeof(array).sharding.spec, strict=True)]
    with on_mesh_of(array):
        return jnp.sum(jnp.real(lax.slice(array, [0] * array.ndim, limits)).astype(jnp.float32))
