"""Estimates for a whole traced step, and the sizes of its arguments on one device."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from optaxext._plan.accelerators import has_bfloat16
from optaxext._plan.prices import Prices, prices_of
from optaxext._program import calls
from optaxext._program.costs import Peak, estimate_peak
from optaxext._program.graph import Graph, Value
from optaxext._program.slicing import explicit_shards
from optaxext._program.versions import TILED_CALL, equations_in
from optaxext._program.work import Work, graph_work, total_work
from optaxext._rewrite.tiles import tile_graph
from optaxext._step.tracing import Call


def step_peak(closed: Any, call: Call) -> Peak:
    graph = _tiled_graph(closed)
    return estimate_peak(graph, in_place=set(graph.results[: len(jax.tree.leaves((call.params, call.state)))]))


def step_seconds(closed: Any, call: Call, temp_bytes: int, backward_passes: int = 1) -> float:
    work = total_work([graph_work(_tiled_graph(closed)), gradient_exchange(call).times(backward_passes)])
    return prices_for(call).seconds(work, temp_bytes)


def prices_for(call: Call) -> Prices:
    prices = prices_of(call.device, _are_weights_split(call))
    uses_bfloat16 = any(jax.typeof(leaf).dtype == jnp.bfloat16 for leaf in jax.tree.leaves(call.traced))
    if uses_bfloat16 and not has_bfloat16(call.device):
        return dataclasses.replace(prices, rates=prices.rates._replace(half_flops=prices.rates.single_flops))
    return prices


def gradient_exchange(call: Call) -> Work:
    """Devices that each hold all weights add up their gradients after each backward pass."""
    leaves = jax.tree.leaves(call.traced)
    if _are_weights_split(call) or all(
        shard_shape(jax.typeof(leaf), sharding_of(leaf)) == jax.typeof(leaf).shape for leaf in leaves
    ):
        return Work()
    return Work(exchanged_bytes=2 * sum(shard_bytes(leaves[at]) for at in call.leaf_positions.values()))


def sharding_of(leaf: Any) -> Any:
    return None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)


def shard_shape(kind: Any, sharding: Any) -> tuple[int, ...]:
    """Of an array of the type `kind`."""
    if kind.sharding.mesh.manual_axes:  # inside `shard_map` or `pmap`, where JAX will not say
        return tuple(size // explicit_shards(Value(kind), axis) for axis, size in enumerate(kind.shape))
    return tuple(sharding.shard_shape(kind.shape) if sharding else kind.shape)


def shard_bytes(leaf: Any) -> int:
    if (kind := jax.typeof(leaf)).memory_space != jax.memory.Space.Device:
        return 0
    return packed_bytes(shard_shape(kind, sharding_of(leaf)), kind.dtype)


def packed_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    """Returns the size of an array on a device, where two entries of int4 share a byte."""
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    bits = 8 * dtype.itemsize if is_key else jax.dtypes.itemsize_bits(dtype)
    return math.ceil(math.prod(shape) * bits / 8)


def _are_weights_split(call: Call) -> bool:
    kinds = [(jax.typeof(leaf), sharding_of(leaf)) for leaf in jax.tree.leaves(call.params)]
    return any(shard_shape(kind, sharding) != kind.shape for kind, sharding in kinds)


def _tiled_graph(closed: Any) -> Graph:
    """The plain step leaves the user's `tile` to the lowering."""
    graph = calls.graph_of(closed)
    has_tile = any(equation.primitive.name == TILED_CALL for equation in equations_in(closed))
    return tile_graph(graph, math.inf) if has_tile else graph
