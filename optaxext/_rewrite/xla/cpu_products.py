"""Writes products in the forms for which XLA:CPU has fast code.

It transposes an operand of any product that sums over several leading axes, as a weight's gradient does, and computes
that operand inside the slow transposing loop too. A product over one merged axis needs no transpose.

Its library takes convolutions with the features last. XLA brings others into that form, but not inside a loop, where
they run many times slower. Every kernel's gradient is such a convolution.

Merged axes cannot be tiled apart, so this comes after all other passes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from optaxext._program import calls
from optaxext._program.graph import Graph, Op


def with_fast_products(graph: Graph, is_in_loop: bool = False) -> Graph:
    """The new ops are functions, so the result serves only to be run."""
    graph, ops = graph.expanded(lambda op: calls.inlined(op) if _holds_slow_product(op, is_in_loop) else None), []
    for op in graph.ops:
        function: Callable[..., Sequence[Any]] | None = None
        if _sums_leading_axes(op):
            function = functools.partial(_flat_product, op)
        elif is_in_loop and _has_other_layout(op):
            function = functools.partial(_features_last, op)
        elif op.name == "scan" and _holds_slow_product(op, is_in_loop=True):
            function = functools.partial(_scan, op, with_fast_products(calls.programs(op)[0], is_in_loop=True))
        ops.append(op if function is None else Op(op.name, op.inputs, op.outputs, function, effects=op.effects))
    return Graph(graph.inputs, ops, graph.results)


def _holds_slow_product(op: Op, is_in_loop: bool) -> bool:
    inside = list(calls.nested_ops(op))
    may_loop = is_in_loop or any(each.name == "scan" for each in inside)
    return any(map(_sums_leading_axes, inside)) or (may_loop and any(map(_has_other_layout, inside)))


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


def _library_layout(rank: int) -> lax.ConvDimensionNumbers:
    """NHWC and HWIO, for any number of spatial axes."""
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _has_other_layout(op: Op) -> bool:
    if op.name != "conv_general_dilated" or op.equation is None or op.params.get("out_sharding") is not None:
        return False
    return bool(op.params["dimension_numbers"] != _library_layout(len(op.outputs[0].shape)))


def _features_last(op: Op, image: Any, kernel: Any) -> Sequence[Any]:
    old, new = op.params["dimension_numbers"], _library_layout(image.ndim)

    def moved(array: Any, sources: Sequence[int], targets: Sequence[int]) -> Any:
        return lax.transpose(array, [sources[targets.index(axis)] for axis in range(array.ndim)])

    operands = [moved(image, old.lhs_spec, new.lhs_spec), moved(kernel, old.rhs_spec, new.rhs_spec)]
    (result,) = op.run(operands, dimension_numbers=new)
    return [moved(result, new.out_spec, old.out_spec)]


def _scan(op: Op, body: Graph, *arguments: Any) -> Sequence[Any]:
    with op.source():
        return calls.run_programs(op, [body.run], arguments)
