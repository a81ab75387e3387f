"""Has each layer make its own copy of a large value that all layers share, such as T5's relative position bias.

Such a value is made once from small arrays, so it exists whole for the entire step, and so does the sum of its
gradient. Made inside each layer, it can go by tiles with the scores, and only the small arrays have gradients to add
up. That repeats work, so it is done only for a value that is larger than all the layers' inputs together.
"""

import math
import statistics
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from optaxext._program import calls
from optaxext._program.costs import product_flops
from optaxext._program.decisions import find_unsteady, is_float, jumps, runs_once
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.large_values import is_tileable

_LEAST_GROWTH = 8  # the value has so many times the entries of each array that it is made of
_LONGEST_SUM = 256  # in a product that is repeated, such as a lookup that is written with a one-hot matrix


def unshare_large_values(loss: Graph, params: Collection[Value]) -> Graph:
    """Rewrites a forward pass. Masks and other values that get no gradient are left to the tiles."""
    graph = calls.inline_jits(loss)
    sharing = _Sharing(graph, params)
    ops = [new for op in graph.ops for new in sharing.rewritten(op)]
    return loss if ops == list(graph.ops) else graph.rebuilt(ops)


class _Sharing:
    def __init__(self, graph: Graph, params: Collection[Value]) -> None:
        self._graph, self._learned, self._unsteady = graph, graph.descendants(params), find_unsteady(graph)
        self._recipes: dict[Value, Graph | None] = {}
        # What passes between unrolled layers is about as large as the typical result of a product.
        sizes = [op.outputs[0].nbytes for op in graph.ops if op.outputs and calls.has_product(op)]
        self._unrolled_input_bytes = statistics.median_low(sizes or [0])

    def rewritten(self, op: Op) -> list[Op]:
        if op.name == "scan":
            return self._scan_with_copies(op)
        ops, copies = list[Op](), dict[Value, Value]()
        for value in dict.fromkeys(op.inputs):
            layers = len(self._graph.users[value])
            if layers > 1 and (recipe := self._recipe(value, layers * self._unrolled_input_bytes)):
                copy = recipe.applied(recipe.inputs)
                ops += copy.ops
                copies[value] = copy.results[0]
        return [*ops, op.with_replaced(copies)]

    def _scan_with_copies(self, scan: Op) -> list[Op]:
        constants, carries = calls.scan_parts(scan)
        length = scan.params["length"]
        input_bytes = length * sum(value.nbytes for value in scan.inputs[constants : constants + carries])
        recipes = [recipe for value in scan.inputs[:constants] if (recipe := self._recipe(value, input_bytes))]
        if not recipes or not calls.has_product(scan):
            return [scan]
        ops = sorted({op for recipe in recipes for op in recipe.ops}, key=self._graph.positions.__getitem__)
        before, small = Graph.around(ops, scan.inputs[:constants]), {v for recipe in recipes for v in recipe.inputs}
        count = len(before.inputs)

        def iteration(*flat: Any) -> list[Any]:
            *own, index = flat[count:]
            pairs = zip(before.inputs, flat, strict=False)
            sources = [_tied(array, index) if value in small and is_float(value) else array for value, array in pairs]
            return calls.programs(scan)[0].run(*before.run(*sources), *own)

        def run(*arguments: Any) -> list[Any]:
            flat = [*arguments, jnp.arange(length, dtype=jnp.int32)]
            return calls.run_scan(iteration, flat, count, carries, **calls.scan_settings(scan))

        return calls.retraced(scan, run, [*before.inputs, *scan.inputs[constants:]])

    def _recipe(self, value: Value, least_bytes: int) -> Graph | None:
        """The ops that expand small arrays into `value`, if it is learned and larger than `least_bytes`."""
        if value.nbytes <= least_bytes or value not in self._learned or not is_float(value):
            return None
        if value not in self._recipes:
            self._recipes[value] = self._expansion(value)
        return self._recipes[value]

    def _expansion(self, value: Value) -> Graph | None:
        ops, pending = set[Op](), [value]
        while pending:
            op = self._graph.producers.get(pending.pop())
            if op is None or not self._is_repeatable(op):
                return None
            if op not in ops:
                ops.add(op)
                pending += [each for each in op.inputs if self._is_remade(each, value)]
        return Graph.around(sorted(ops, key=self._graph.positions.__getitem__), [value])

    def _is_remade(self, operand: Value, value: Value) -> bool:
        """A table of indices is made again too, since it lacks only the axis of the heads."""
        is_index = not is_float(operand) and operand in self._graph.producers
        return _LEAST_GROWTH * operand.size > value.size or (
            is_index and operand.size > math.prod(value.shape[-1:]) * _LEAST_GROWTH
        )

    def _is_repeatable(self, op: Op) -> bool:
        decides = any(map(jumps, calls.nested_ops(op))) and not self._unsteady.isdisjoint(op.inputs)
        is_cheap = product_flops(op) <= 2 * _LONGEST_SUM * op.outputs[0].size
        return is_tileable(op) and is_cheap and not decides and not runs_once(op)


def _tied(array: Any, index: Any) -> Any:
    """Returns `array`. Differentiation would hoist what is made of it out of the scan, unless it reads the index."""
    return jnp.where(index >= 0, array, jnp.zeros_like(array))
