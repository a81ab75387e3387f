"""Reads and writes of one layer of a stack, in forms that give XLA no reason to copy the stack."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._math.hints import row_major
from optaxext._program.barriers import varying_axes
from optaxext._program.blocks import on_mesh_of
from optaxext._program.probes import apart, true_once_read

Starts = Mapping[int, Any]  # by axis


def read(stack: Any, starts: Starts, shape: tuple[int, ...], is_guarded: bool) -> jax.Array:
    """Unguarded, XLA:CPU repeats the read wherever it is used, also after a write, and widens a narrow stack whole."""

    def plain(stack: Any) -> jax.Array:
        with on_mesh_of(stack):
            return row_major(lax.dynamic_slice(stack, _corner(stack, starts), shape, allow_negative_indices=False))

    return (
        lax.platform_dependent(stack, cpu=lambda same: apart(plain, same), default=plain)
        if is_guarded
        else plain(stack)
    )


def write(stack: jax.Array, layer: jax.Array, starts: Starts) -> jax.Array:
    """XLA:CPU writes bfloat16 by way of a float32 copy of the stack, and integers directly."""

    def plain(stack: jax.Array, layer: jax.Array) -> jax.Array:
        with on_mesh_of(stack):
            return lax.dynamic_update_slice(
                stack, row_major(layer), _corner(stack, starts), allow_negative_indices=False
            )

    def as_bits(*arrays: jax.Array) -> jax.Array:
        return plain(*(array.view(jnp.uint16) for array in arrays)).view(stack.dtype)

    return (
        lax.platform_dependent(stack, layer, cpu=as_bits, default=plain)
        if stack.dtype == jnp.bfloat16
        else plain(stack, layer)
    )


def without_casts(index: jax.Array, stacks: Sequence[jax.Array]) -> jax.Array:
    """A TPU casts a stack to bfloat16 before the loop if only products read it. So the index reads each stack too."""
    wide = [
        stack
        for stack in stacks
        if stack.dtype == jnp.float32 and stack.ndim > 2 and stack.size and not varying_axes(stack)
    ]
    if not wide:
        return index

    def after_reads() -> jax.Array:
        return jnp.where(
            true_once_read([read(stack, {0: index}, (1, *stack.shape[1:]), False) for stack in wide]), index, 0
        )

    return lax.platform_dependent(tpu=after_reads, default=lambda: index)


def _corner(stack: Any, starts: Starts) -> list[Any]:
    return [starts.get(axis, jnp.int32(0)) for axis in range(stack.ndim)]
