"""Makes XLA finish some arrays before it starts on what reads others.

Accelerators obey a barrier. XLA:CPU drops barriers before it fuses and schedules, so there a wait has to be a
dependence on data, through a call that may not be inlined.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._program.barriers import behind_barrier, varying_axes
from optaxext._program.blocks import on_mesh_of
from optaxext._program.graph import Op, Value
from optaxext._program.probes import apart, true_once_read


def wait_op(values: Sequence[Value], first: Sequence[Value], outputs: Sequence[Value], cpu_only: bool = False) -> Op:
    """Returns an op whose `outputs` are the `values`, which exist only once those in `first` do."""
    count = len(values)
    return Op(
        "wait", (*values, *first), tuple(outputs), lambda *flat: after(list(flat[:count]), flat[count:], cpu_only)
    )


def after(arrays: list[Any], first: Sequence[Any], cpu_only: bool = False) -> list[Any]:
    """Returns `arrays`, which exist only once those in `first` do."""
    if not (first := _awaitable(first, arrays)):
        return arrays
    elsewhere = (lambda same, _: same) if cpu_only else behind_barrier
    with on_mesh_of(arrays[0]):
        return list(lax.platform_dependent(arrays, first, cpu=_behind_probes, default=elsewhere))


def filled_after(like: jax.Array, value: Any, first: Sequence[Any]) -> jax.Array:
    """Fills an array like `like` once `first` exists. XLA would fill all buffers together, and too early."""
    with on_mesh_of(like):
        if not (first := _awaitable(first, [like])) or not (_is_numeric(like) or like.dtype == bool):
            return jnp.full_like(like, value)
        other = (value == 0).astype(value.dtype)
        return lax.platform_dependent(
            cpu=lambda: jnp.full_like(like, jnp.where(apart(true_once_read, first), value, other)),
            default=lambda: jnp.full_like(like, lax.optimization_barrier((value, first))[0]),
        )


def _awaitable(first: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """A value may not depend on one that differs between more devices of a shard_map, or that has another mesh."""
    common = frozenset.intersection(*map(varying_axes, arrays))
    meshes = _meshes(arrays)
    return [
        array
        for array in first
        if _is_numeric(array) and varying_axes(array) <= common and len(meshes | _meshes([array])) <= 1
    ]


def _meshes(arrays: Sequence[Any]) -> set[Any]:
    return {mesh for array in arrays if not (mesh := jax.typeof(array).sharding.mesh).empty}


def _is_numeric(array: Any) -> bool:
    kind = jax.typeof(array)
    return bool(kind.size) and jnp.issubdtype(kind.dtype, jnp.number) and kind.memory_space == jax.memory.Space.Device


def _behind_probes(values: list[Any], first: Sequence[Any]) -> list[Any]:
    always = apart(true_once_read, first)
    return [jnp.where(always, value, jnp.zeros_like(value)) for value in values]
