"""Runs a scan as a scan over groups of layers, each under a checkpoint, so that it keeps only the groups' inputs.

About the square root of the layers is the best size of a group (Chen and others, 2016, "Training Deep Nets with
Sublinear Memory Cost"). Equal groups keep a stack's layers in their order, so that they can step in the loop. A length
that has no such divisor needs a shorter last group, and then each stack's gradient is built whole.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._program import calls
from optaxext._program.graph import Function, Graph, Op
from optaxext._rewrite.kept_decisions import SAVE_DECISIONS

_LONG = 64  # iterations
_NEARLY = 1.25  # equal groups serve if they keep at most so many times the fewest inputs


def equal_group_size(length: int) -> int:
    """The divisor of `length` that keeps the fewest inputs. It is 1 for a prime number."""
    divisors = [size for size in range(length // 2, 1, -1) if length % size == 0]
    return min(divisors, key=lambda size: _kept_inputs(length, size), default=1)


def best_group_size(length: int) -> int:
    """The size of equal groups where they are nearly the best, and otherwise one that leaves a shorter last group."""
    equal, root = equal_group_size(length), max(1, round(math.sqrt(length)))
    return equal if _kept_inputs(length, equal) <= _NEARLY * _kept_inputs(length, root) else root


def has_uneven_scan(graph: Graph) -> bool:
    """Whether a scan of products would keep far fewer inputs with a shorter last group."""
    scans = (each for op in graph.ops for each in calls.nested_ops(op) if each.name == "scan")
    lengths = {scan.params["length"] for scan in scans if calls.has_product(scan)}
    return any(best_group_size(length) != equal_group_size(length) for length in lengths)


def _kept_inputs(length: int, size: int) -> int:
    return math.ceil(length / size) + size


def with_grouped_recurrences(layer: Graph) -> Graph:
    """Runs the long scans in a layer, such as an RNN's over time, in groups. Those without a product can be tiled."""
    ops: list[Op] = []
    for op in layer.ops:
        if op.name == "scan" and op.params["length"] >= _LONG and calls.has_product(op):
            body = jax.checkpoint(calls.programs(op)[0].run, policy=SAVE_DECISIONS)
            ops += calls.retraced(op, functools.partial(run_in_groups, op, body, best_group_size(op.params["length"])))
        else:
            ops.append(op)
    return Graph(layer.inputs, ops, layer.results)


def run_in_groups(scan: Op, body: Function, size: int, *arguments: Any) -> list[Any]:
    """Runs `scan` with another `body`, in groups of `size` layers."""
    constants, carries = calls.scan_parts(scan)
    fixed, stacks = arguments[: constants + carries], arguments[constants + carries :]
    groups, rest = divmod(scan.params["length"], size)
    settings = calls.scan_settings(scan)
    outer_settings = settings | {"length": groups, "unroll": 1}

    def run_layers(count: int, *flat: Any) -> list[Any]:
        return calls.run_scan(body, flat, constants, carries, **settings | {"length": count})

    if not rest:
        group = jax.checkpoint(lambda *flat: run_layers(size, *flat), policy=SAVE_DECISIONS)
        blocks = [stack.reshape(groups, size, *stack.shape[1:]) for stack in stacks]
        results = calls.run_scan(group, [*fixed, *blocks], constants, carries, **outer_settings)
        return [*results[:carries], *map(_ungrouped, results[carries:])]

    def run_rows(count: int, *flat: Any) -> list[Any]:
        """It takes its rows inside the checkpoint, since a slice of most of a stack would be a copy."""
        *own, start = flat
        rows = [lax.dynamic_slice_in_dim(stack, start, count, allow_negative_indices=False) for stack in stacks]
        return run_layers(count, *own, *rows)

    is_reversed = settings["reverse"]
    starts = (rest if is_reversed else 0) + size * jnp.arange(groups, dtype=jnp.int32)
    group = jax.checkpoint(lambda *flat: run_rows(size, *flat), policy=SAVE_DECISIONS)
    most = calls.run_scan(group, [*fixed, starts], constants, carries, **outer_settings)
    last = run_rows(rest, *fixed[:constants], *most[:carries], 0 if is_reversed else groups * size)
    parts: Sequence[Any] = [map(_ungrouped, most[carries:]), last[carries:]]
    in_order = parts[::-1] if is_reversed else parts
    return [*last[:carries], *(lax.concatenate(pair, 0) for pair in zip(*in_order, strict=True))]


def _ungrouped(stack: Any) -> Any:
    return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])
