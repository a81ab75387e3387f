"""Reads and writes of one layer of a stack, in forms that give XLA no reason to copy the stack."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._step.blocks import Block
from optaxext._step.waiting import apart, true_once_read
from optaxext._tree.sharding import varying_axes


def read(block: Block, stack: Any, axis: int) -> jax.Array:
    """XLA:CPU would repeat the read wherever it is used, also after the write, and would widen a narrow stack whole."""
    plain = functools.partial(block.read, axis=axis)
    return lax.platform_dependent(stack, cpu=functools.partial(apart, plain), default=plain)


def write(block: Block, stack: jax.Array, layer: jax.Array, axis: int) -> jax.Array:
    """XLA:CPU writes bfloat16 by way of a float32 copy of the stack, and integers directly."""
    plain = functools.partial(block.write, axis=axis)
    if stack.dtype != jnp.bfloat16:
        return plain(stack, layer)

    def as_bits(*arrays: jax.Array) -> jax.Array:
        return plain(*(array.view(jnp.uint16) for array in arrays)).view(stack.dtype)

    return lax.platform_dependent(stack, layer, cpu=as_bits, default=plain)


def without_casts(block: Block, stacks: Sequence[jax.Array]) -> Block:
    """A TPU casts a stack to bfloat16 before the loop if only products read it. So the index reads each stack too."""
    wide = [
        stack
        for stack in stacks
        if stack.dtype == jnp.float32 and stack.ndim > 2 and stack.size and not varying_axes(stack)
    ]
    if not wide:
        return block

    def after_reads() -> jax.Array:
        return jnp.where(true_once_read([block.read(stack, 0) for stack in wide]), block.index, 0)

    return Block(lax.platform_dependent(tpu=after_reads, default=lambda: block.index), block.count)
