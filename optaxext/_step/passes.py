"""Repeats the backward pass where a step needs a figure of the whole gradient, so that no gradient waits for it.

A value that a gradient reaches by way of arrays alone is *bulk*: each pass that needs it computes it again. One that
it reaches only by way of single numbers is a *figure*: it is computed once, in the first pass that can.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from optaxext._step.graph import Graph, Op, Value
from optaxext._step.waiting import wait_op

# Fewer numbers than this, reduced from a larger array, count as figures: a few sums returned side by side.
FEW = 4


@dataclasses.dataclass
class Needs:
    """The first pass in which each bulk op can run, and in which each leaf can step. Passes count from 0."""

    ops: dict[Op, int] = dataclasses.field(default_factory=dict)
    leaves: dict[str, int] = dataclasses.field(default_factory=dict)
    owners: dict[Value, frozenset[str]] = dataclasses.field(default_factory=dict)  # of each bulk value
    gated: set[str] = dataclasses.field(default_factory=set)  # leaves whose gradient is added into a buffer

    def is_frozen(self, leaf: str, new: Value) -> bool:
        """Whether the gradient of `leaf` serves only for figures, and does not reach its `new` value."""
        return new.size > 1 and leaf not in self.gated and leaf not in self.owners.get(new, ())


def find_needs(graph: Graph, scanned: Collection[str], stored: Collection[Value], new: Mapping[str, Value]) -> Needs:
    """`stored` are the parameters and the state, and `new` the parameters after the step."""
    needs = Needs()
    owners: dict[Value, tuple[frozenset[str], int]] = {}  # of a bulk value: its leaves, and its first pass
    reads: dict[Value, dict[str, int]] = {}  # of a figure: the last pass that it reads of each leaf
    remembering = graph.descendants(value for value in stored if value.size > 1)
    of_gradient: set[Value] = set()  # bulk values that are made of gradients and single numbers alone
    plain_reads: dict[Value, dict[str, int]] = {}  # `reads`, of such values only

    for op in graph.ops:
        bulk = [value for value in op.inputs if value in owners]
        read, plainly = (_merged(table.get(value, {}) for value in op.inputs) for table in (reads, plain_reads))
        if op.name == "gate":
            needs.gated.update(*(owners[value][0] for value in bulk))
            continue
        if op.leaf is None and not bulk:
            reads.update(dict.fromkeys(op.outputs, read) if read else {})
            plain_reads.update(dict.fromkeys(op.outputs, plainly) if plainly else {})
            continue
        leaves = frozenset([op.leaf]) if op.leaf is not None else frozenset().union(*(owners[v][0] for v in bulk))
        # A leaf's own figure needs no further pass, unless the leaf comes layer by layer. Then one is spent only on a
        # figure of the gradient itself: it may be the model's only leaf, and the figure a global norm.
        waits = [turn + (leaf not in leaves) for leaf, turn in read.items()]
        waits += [turn + 1 for leaf, turn in plainly.items() if leaf in scanned]
        turn = needs.ops[op] = max([0, *waits, *(owners[value][1] for value in bulk)])
        needs.leaves |= {leaf: max(turn, needs.leaves.get(leaf, 0)) for leaf in leaves}
        is_plain = op.leaf is not None or all(
            value in of_gradient or value not in remembering or value.size == 1 for value in op.inputs
        )
        own = dict.fromkeys(leaves, turn)
        least = min([FEW, *(value.size for value in bulk)]) if op.leaf is None and leaves.isdisjoint(scanned) else 0
        for value in op.outputs:
            if value.size >= max(2, least):
                owners[value] = leaves, turn
                of_gradient.update([value] if is_plain else [])
            else:
                reads[value], plain_reads[value] = _merged([read, own]), own if is_plain else {}

    for leaf, value in new.items():
        if leaf in needs.leaves and value.size == 1 and reads.get(value, {}).keys() - {leaf}:
            needs.leaves[leaf] = 1
    needs.owners = {value: leaves for value, (leaves, _) in owners.items()}
    return needs


def _merged(tables: Iterable[dict[str, int]]) -> dict[str, int]:
    filled = [table for table in tables if table]
    if len(filled) == 1:
        return filled[0]
    merged: dict[str, int] = {}
    for table in filled:
        merged |= {leaf: turn for leaf, turn in table.items() if turn >= merged.get(leaf, 0)}
    return merged


def repeat_backward(graph: Graph, seed: Value, needs: Needs, buffers: dict[Value, Value]) -> int:
    """Gives each pass its own copy of the backward and bulk ops, and returns the number of passes."""
    last = max(needs.ops.values(), default=0)
    ops = [op for op in graph.ops if op.turn is None and op not in needs.ops]
    users = graph.users()
    passes: list[Op] = []
    copies: dict[Value, Value] = {}
    figures: list[Value] = []
    for turn in range(last + 1):
        copies = {}
        if turn:
            # The wait also hides from XLA that the passes are alike, or it would merge them.
            copies[seed] = Value(seed.aval)
            passes.append(dataclasses.replace(wait_op([seed], figures, [copies[seed]]), turn=turn))
        figures = []
        for op in graph.ops:
            if op.turn is None and needs.ops.get(op, last + 1) > turn:
                continue
            kept = [value for value in op.outputs if needs.ops.get(op) == turn and value not in needs.owners]
            copies |= {value: Value(value.aval) for value in op.outputs if value not in kept and op.turn is not None}
            copies |= {value: Value(value.aval) for value in op.outputs if value in needs.owners}
            outputs = [value if value in kept else copies.get(value, Value(value.aval)) for value in op.outputs]
            inputs = [copies.get(value, value) for value in op.inputs]
            passes.append(
                dataclasses.replace(op, inputs=inputs, outputs=outputs, turn=None if op.turn is None else turn)
            )
            figures += [value for value in kept if value in users]
    for op in ops:
        op.inputs = [copies.get(value, value) for value in op.inputs]
    graph.ops, graph.results = passes + ops, [copies.get(value, value) for value in graph.results]
    buffers |= {copies[value]: home for value, home in buffers.items()}
    graph.tidy()
    return last + 1
