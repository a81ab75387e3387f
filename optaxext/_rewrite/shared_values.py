"""Has each layer make its own copy of a large value that all layers share, such as T5's relative position bias.

Such a value is made once from small arrays, so it exists whole for the entire step, and so does the sum of its
gradient. Made inside each layer, it can go by tiles with the scores, and only the small arrays have gradients to add
up. That repeats work, so it is done only for a value that is larger than all the layers' inputs together.
"""

import statistics
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from optaxext._program import calls
from optaxext._program.decisions import find_unsteady, is_float, jumps, runs_once
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.large_values import is_tileable

_LEAST_GROWTH = 8  # the value has so many times the entries of each array that it is made of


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
        self._copies: dict[tuple[Value, int], Value] = {}
        self._products_before: dict[Op, int] = {}  # readers with the same number lie in one layer
        sizes: list[int] = []
        for op in graph.ops:
            self._products_before[op] = len(sizes)
            if op.outputs and calls.has_product(op):
                sizes.append(op.outputs[0].nbytes)
        # What passes between unrolled layers is about as large as the typical result of a product.
        self._unrolled_input_bytes = statistics.median_low(sizes or [0])
        self._layer_counts: dict[Value, int] = {}
        for value, readers in graph.users.items():
            self._layer_counts[value] = len({self._products_before[op] for op in readers})

    def rewritten(self, op: Op) -> list[Op]:
        """Returns `op`, after the copies that it is the first in its layer to read."""
        if op.name == "scan":
            return self._scan_with_copies(op)
        ops, copies = list[Op](), dict[Value, Value]()
        for value in op.inputs:
            layers, key = self._layer_counts[value], (value, self._products_before[op])
            if layers < 2 or (recipe := self._recipe(value, layers * self._unrolled_input_bytes)) is None:
                continue
            if key not in self._copies:
                copy = recipe.applied(recipe.inputs)
                ops += copy.ops
                self._copies[key] = copy.results[0]
            copies[value] = self._copies[key]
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
        """Whether a copy of `value` makes this `operand` again, and does not read it."""
        if _LEAST_GROWTH * operand.size > value.size:
            return True
        # A matrix of indices lacks only the axis of the heads.
        is_matrix = len([size for size in operand.shape if size > 1]) > 1
        return is_matrix and not is_float(operand) and operand in self._graph.producers

    def _is_repeatable(self, op: Op) -> bool:
        """The only product that counts is a lookup that is written with a one-hot matrix, which is no smaller."""
        if calls.has_product(op):
            fixed = [value for value in op.inputs if value not in self._learned]
            if not any(_LEAST_GROWTH * value.size > op.outputs[0].size for value in fixed):
                return False
        decides = any(map(jumps, calls.nested_ops(op))) and not self._unsteady.isdisjoint(op.inputs)
        return is_tileable(op) and not decides and not runs_once(op)


def _tied(array: Any, index: Any) -> Any:
    """Returns `array`. Differentiation would hoist what is made of it out of the scan, unless it reads the index."""
    return jnp.where(index >= 0, array, jnp.zeros_like(array))
