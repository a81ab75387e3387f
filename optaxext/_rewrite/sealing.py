"""Seals an op that jumps into one call with all that it computes from a value that it reads along several paths.

So `z == z.max(1)` becomes a call that reads only `z`, and finds the maximum itself. Later passes move, split and repeat
a call only as a whole, so both sides of the comparison come from one rounding of `z`.
"""

from collections.abc import Callable
from typing import Any

import jax

from optaxext._program import calls
from optaxext._program.decisions import SEALED_ONCE, Mixing, find_mixing
from optaxext._program.graph import Graph, Op, Value


def seal_decisions(graph: Graph, is_recomputed: Callable[[Value], bool], only_selections: bool = False) -> Graph:
    """Seals the ops that mix a value which `is_recomputed`, or with `only_selections` those that pick its entries."""
    sealed: dict[Op, list[Op]] = {}
    for op in graph.ops:
        mixing = find_mixing(graph, op, is_recomputed)
        if mixing.ops and (mixing.selects or not only_selections):
            sealed[op] = _sealed(mixing)
    return graph.rebuilt([new for op in graph.ops for new in sealed.get(op, [op])]) if sealed else graph


def _sealed(mixing: Mixing) -> list[Op]:
    last = mixing.ops[-1]
    inside = Graph.around(mixing.ops, last.outputs)

    def decide(*arguments: Any) -> list[Any]:
        return inside.run(*arguments)

    if mixing.selects:  # the winners of a maximum are counted too, and the count has to fit them
        decide.__name__ = SEALED_ONCE
    with last.source():
        return calls.retraced(last, lambda *arguments: jax.jit(decide)(*arguments), inside.inputs)
