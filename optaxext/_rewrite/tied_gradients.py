"""A tied head's share of the embedding's gradient is computed last, and the lookup's is added to it in place."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from optaxext._program import calls
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.zeros import is_literal_zero
from optaxext._rewrite.xla.waiting import filled_after, wait_op

_SUMMING = frozenset({"add_any", "convert_element_type", "reshape", "transpose"})


def early_terms(graph: Graph) -> Iterator[tuple[list[Op], Op]]:
    """Yields, for each result that is a sum, the products that could wait for its last term, and that term."""
    for result in graph.results:
        terms = sorted(_terms(graph, result), key=graph.positions.__getitem__)
        if early := [op for op in terms[:-1] if op.name in ("dot_general", calls.TILES) and len(op.outputs) == 1]:
            needed = graph.ancestors(terms[-1].inputs, graph.positions[early[0]])
            yield [op for op in early if op.outputs[0] not in needed], terms[-1]


def defer_early_terms(graph: Graph) -> Graph:
    """Keeps a product's operands, and not its larger result, until the last term is due."""
    deferred: dict[Op, list[Op]] = {}
    for early, last in early_terms(graph):
        for op in early:
            arrays = [value for value in op.inputs if value.size > 1 and value in graph.producers]
            is_smaller = op.name == calls.TILES or sum(value.nbytes for value in op.inputs) < op.outputs[0].nbytes
            if arrays and is_smaller and op not in deferred:
                operand = min(arrays, key=lambda value: value.size)
                wait = wait_op([operand], [v for v in last.inputs if v.size < op.outputs[0].size], [operand.fresh()])
                deferred[op] = [wait, op.with_replaced({operand: wait.outputs[0]})]
    moved = graph.descendants(op.outputs[0] for op in deferred)
    ops: list[Op] = []
    for op in graph.ops:
        ops += deferred.get(op) or _scattered_onto(graph, op, moved) or _with_late_zeros(graph, op)
    late = {op for own in deferred.values() for op in own}
    late.update(op for op in ops if op.name in _SUMMING - {"add_any"} and op.outputs[0] in moved)
    # An op at the end of the list runs just before its first reader.
    return graph.rebuilt(sorted(ops, key=lambda op: op in late))


def _terms(graph: Graph, total: Value) -> set[Op]:
    """Finds the ops whose results are added up to `total`."""
    terms, pending = set(), [total]
    while pending:
        if (op := graph.producers.get(pending.pop())) is not None:
            if op.name in _SUMMING:
                pending += op.inputs
            else:
                terms.add(op)
    return terms


def _scattered_onto(graph: Graph, op: Op, moved: set[Value]) -> list[Op]:
    """Turns `total + scatter(zeros)` into one scatter, but not in half precision, which would lose small updates."""
    if op.name == "add_any" and op.outputs[0].aval.dtype in (jnp.float32, jnp.float64):
        for total, term in (op.inputs, op.inputs[::-1]):
            scatter = graph.producers.get(term)
            if scatter and _starts_empty(graph, scatter) and total in moved and total.has_type_of(scatter.inputs[0]):
                return [scatter.on([total, *scatter.inputs[1:]], op.outputs)]
    return []


def _with_late_zeros(graph: Graph, op: Op) -> list[Op]:
    """Has the zeros of a scatter wait for its updates, since XLA would fill them at the start of the step."""
    if not _starts_empty(graph, op):
        return [op]
    zeros, indices, updates = op.inputs
    fill = Op(
        "fill",
        (zeros, updates),
        (zeros.fresh(),),
        lambda like, first: [filled_after(like, np.zeros((), like.dtype), [first])],
    )
    return [fill, op.on([*fill.outputs, indices, updates])]


def _starts_empty(graph: Graph, op: Op) -> bool:
    zeros = graph.producers.get(op.inputs[0]) if op.name == "scatter-add" else None
    return zeros is not None and zeros.name == "broadcast_in_dim" and is_literal_zero(zeros.inputs[0])
