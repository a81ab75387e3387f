"""Finds the parts of a fused kernel, from how the model splits it or its product."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from optaxext._program.axis_rules import COPIES, ELEMENTWISE
from optaxext._program.graph import Graph, Op, Value
from optaxext._roles.uses import Piece

_PASSING = ELEMENTWISE | COPIES | {"broadcast_in_dim", "slice", "split"}
_NEARBY = 12  # ops, which is more than any rotary embedding takes


def find_parts(graph: Graph, pieces: Sequence[Piece], axis: int, length: int) -> list[int]:
    """The lengths into which a leaf's `axis` is split. `pieces` are in the program's order."""
    by_source = collections.defaultdict(list)
    for piece in pieces:
        if piece.after[axis] != piece.before[axis]:
            by_source[piece.source, piece.before[axis]].append(piece)
    bounds = {0, length}
    for (source, whole), own in by_source.items():
        ranges = sorted({(piece.after[axis].start, piece.after[axis].stop) for piece in own})
        starts, stops = zip(*ranges, strict=True)
        covers_whole = (*starts, whole.stop) == (whole.start, *stops)
        if covers_whole and {whole.start, whole.stop} <= bounds and not _are_rejoined(graph, source, own):
            bounds.update(starts)
    return [stop - start for start, stop in itertools.pairwise(sorted(bounds))]


def _are_rejoined(graph: Graph, source: Value, pieces: Sequence[Piece]) -> bool:
    """Whether two pieces are soon put together again, as the halves of a head are under a rotary embedding."""
    joined: dict[Op, set[tuple[Value, Value]]] = collections.defaultdict(set)  # the pieces, and what they became
    for piece in pieces:
        for op, operand in _nearby_reads(graph, piece.value):
            if op.name in ("concatenate", "stack") and op.outputs[0].size <= source.size:
                joined[op].add((piece.value, operand))
    for pairs in joined.values():
        origins, operands = zip(*pairs, strict=True)
        if len(set(origins)) > 1 and len(set(operands)) > 1:
            return True
    return False


def _nearby_reads(graph: Graph, start: Value) -> Iterator[tuple[Op, Value]]:
    """Yields the ops that soon read what elementwise work makes of `start`, each with that operand."""
    values = {start}
    for _ in range(_NEARBY):
        reads = [(op, value) for value in values for op in graph.users.get(value, ())]
        yield from reads
        values = {made for op, _ in reads if op.name in _PASSING for made in op.outputs}
