"""XLA:CPU multiplies bfloat16 into float32 only in some layouts, and fails at run time once it has chosen another."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from optaxext._program.graph import Graph, Op


def widen_on_cpu(tile: Graph) -> Graph:
    """Has a CPU cast the operands of a tile's partial products to float32, as it does for any other in bfloat16."""
    ops = []
    for op in tile.ops:
        types = [value.aval.dtype for value in op.values] if op.name == "dot_general" else []
        if types == [jnp.bfloat16, jnp.bfloat16, jnp.float32] and op.outputs[0] in tile.results:
            op = dataclasses.replace(op, function=functools.partial(_product, op))
        ops.append(op)
    return Graph(tile.inputs, ops, tile.results)


def _product(op: Op, *operands: Any) -> Sequence[Any]:
    def widened(*operands: Any) -> Sequence[Any]:
        return op.run([operand.astype(jnp.float32) for operand in operands])

    with op.context():
        return lax.platform_dependent(*operands, cpu=widened, default=lambda *same: op.run(same))
