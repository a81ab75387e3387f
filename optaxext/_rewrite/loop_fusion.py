"""Joins the backward scans of independent calls of one model, as in DPO.

Each call gives a term of every layer's gradient. In separate scans the first call's terms wait as a whole stack for the
second's. In one scan a layer's gradient is complete in its own iteration, so the layer can step there.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES
from optaxext._program.graph import Graph, Op, Value
from optaxext._rewrite.loops import scans_arrays

Sum = Sequence[Value]  # values that are added up


def fuse_loops(graph: Graph, later_sums: Collection[Sum] = ()) -> Graph:
    """Rewrites a graph without calls. In a scan's body, `later_sums` are the results that are added up outside."""
    while (pair := next(_joinable(graph, later_sums), None)) is not None:
        first, second = pair
        joined = {first: [], second: _joined(first, second)}
        graph = graph.rebuilt([new for op in graph.ops for new in joined.get(op, [op])])
    sums = list(_summed_stacks(graph, later_sums))
    ops = [new for op in graph.ops for new in _with_fused_body(op, sums)]
    return graph if ops == list(graph.ops) else graph.rebuilt(ops)


def _summed_stacks(graph: Graph, later_sums: Collection[Sum]) -> Iterator[Sum]:
    """Yields the stacked results of scans that are terms of one gradient."""
    terms: dict[Value, list[Value]] = {}

    def terms_of(values: Sum) -> list[Value]:
        return [term for value in values for term in terms.get(value, ())]

    for op in graph.ops:
        if op.name == "scan":
            terms |= {stack: [stack] for stack in calls.stacked_outputs(op)}
        elif op.name in COPIES:
            terms[op.outputs[0]] = terms_of(op.inputs)
        elif op.name == "add_any":
            terms[op.outputs[0]] = terms_of(op.inputs)
            yield terms[op.outputs[0]]
    yield from map(terms_of, later_sums)


def _joinable(graph: Graph, later_sums: Collection[Sum]) -> Iterator[tuple[Op, Op]]:
    """Yields pairs of scans, in order, that make terms of one gradient, where the second does not need the first."""
    for stacks in _summed_stacks(graph, later_sums):
        scans = sorted({graph.producers[stack] for stack in stacks}, key=graph.positions.__getitem__)
        for first, second in itertools.pairwise(scans):
            is_alike = calls.scan_settings(first) == calls.scan_settings(second)
            if is_alike and graph.ancestors(second.inputs, graph.positions[first]).isdisjoint(first.outputs):
                yield first, second


def _with_fused_body(op: Op, sums: Sequence[Sum]) -> list[Op]:
    """Under nested remat, or in a model of blocks of layers, the layers' own scans lie in a joined one."""
    if op.name != "scan" or not any(map(scans_arrays, calls.programs(op)[0].ops)):
        return [op]
    body = calls.programs(op)[0].expanded(calls.inlined)
    rows = dict(zip(op.outputs, body.results, strict=True))
    inner_sums = [[rows[stack] for stack in stacks if stack in rows] for stacks in sums]
    fused = fuse_loops(body, inner_sums)
    return [op] if fused is body else calls.retraced(op, lambda *flat: calls.run_programs(op, [fused.run], flat))


class _Signature(NamedTuple):
    """The operands and results of a scan, or of its body, by their kind."""

    constants: tuple[Value, ...]
    first_carries: tuple[Value, ...]
    scanned: tuple[Value, ...]
    last_carries: tuple[Value, ...]
    stacked: tuple[Value, ...]

    @classmethod
    def of(cls, scan: Op, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> "_Signature":
        constants, carries = calls.scan_parts(scan)
        fixed = constants + carries
        return cls(inputs[:constants], inputs[constants:fixed], inputs[fixed:], outputs[:carries], outputs[carries:])

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.constants + self.first_carries + self.scanned

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.last_carries + self.stacked

    def beside(self, other: "_Signature") -> "_Signature":
        return _Signature(*(own + others for own, others in zip(self, other, strict=True)))


def _joined(first: Op, second: Op) -> list[Op]:
    """One scan that runs both bodies in each iteration."""
    (one,), (other,) = calls.programs(first), calls.programs(second)
    other = other.applied([value.fresh() for value in other.inputs])  # the two may be one program
    outer = _Signature.of(first, first.inputs, first.outputs).beside(
        _Signature.of(second, second.inputs, second.outputs)
    )
    inner = _Signature.of(first, one.inputs, one.results).beside(_Signature.of(second, other.inputs, other.results))
    body = Graph(inner.inputs, one.ops + other.ops, inner.outputs)
    counts, settings = (len(outer.constants), len(outer.first_carries)), calls.scan_settings(first)
    return calls.retraced(
        first.on(outer.inputs, outer.outputs), lambda *flat: calls.run_scan(body.run, flat, *counts, **settings)
    )
