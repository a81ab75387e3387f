"""XLA:CPU transposes an operand of any product that sums over several leading axes, as a weight's gradient does.

It computes that operand inside the slow transposing loop too. A product over one merged axis needs no transpose. Merged
axes cannot be tiled apart, so this comes after all other passes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from optaxext._program import calls
from optaxext._program.graph import Graph, Op


def with_flat_products(graph: Graph) -> Graph:
    """The new ops are functions, so the result serves only to be run."""
    graph, ops = graph.expanded(lambda op: calls.inlined(op) if _holds_such_product(op) else None), []
    for op in graph.ops:
        if _sums_leading_axes(op):
            op = Op(op.name, op.inputs, op.outputs, functools.partial(_flat_product, op))
        elif op.name == "scan" and _holds_such_product(op):
            body = with_flat_products(calls.programs(op)[0])
            op = Op(op.name, op.inputs, op.outputs, functools.partial(_scan, op, body), effects=op.effects)
        ops.append(op)
    return Graph(graph.inputs, ops, graph.results)


def _holds_such_product(op: Op) -> bool:
    return any(map(_sums_leading_axes, calls.nested_ops(op)))


def _sums_leading_axes(op: Op) -> bool:
    """Only in float32, for which XLA:CPU has a fast product of that kind, and off a mesh, where merging moves data."""
    if op.name != "dot_general" or op.equation is None:
        return False
    summed, batched = op.params["dimension_numbers"]
    leading = tuple(range(len(summed[0])))
    is_plain = all(value.aval.dtype == np.float32 and value.aval.sharding.mesh.empty for value in op.values)
    has_entries = all(value.size for value in op.inputs)
    return is_plain and has_entries and len(leading) > 1 and not batched[0] and tuple(summed) == (leading, leading)


def _flat_product(op: Op, *operands: Any) -> Sequence[Any]:
    count = len(op.params["dimension_numbers"][0][0])
    flat = [operand.reshape(-1, *operand.shape[count:]) for operand in operands]
    return op.run(flat, dimension_numbers=(((0,), (0,)), ((), ())))


def _scan(op: Op, body: Graph, *arguments: Any) -> Sequence[Any]:
    with op.source():
        return calls.run_programs(op, [body.run], arguments)
