"""Explains why a large intermediate exists whole, by naming the ops that rule out tiles and the user's lines.

An intermediate such as the logits grows out of smaller arrays and shrinks into smaller ones again. Tiles need one axis
that every op in between can split. This follows each axis in both directions, and collects the ops at which they end.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from optaxext._program import calls
from optaxext._program.axis_rules import RULES
from optaxext._program.costs import device_bytes
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.shift_rules import find_shift
from optaxext._program.slicing import find_slicing
from optaxext._program.sources import source_line

UNTILED = "untiled"  # stands for the op in its parameter "op", which failed to run by blocks

# What passes through one of these is stored on purpose, as a layer's input is.
_BOUNDARIES = frozenset({"cond", "device_put", "fence", "optimization_barrier", "scan", "shard_map", "while"})


class WholeArray(NamedTuple):
    """An intermediate that cannot go by tiles. `holders` is a text such as '"fft" at model.py:12'."""

    shape: tuple[int, ...]
    nbytes: int
    holders: str


def find_whole_arrays(graph: Graph, min_bytes: float) -> list[WholeArray]:
    """Returns the largest such array above `min_bytes` for each cause in a tiled graph, largest first."""
    found: dict[str, WholeArray] = {}
    for array in sorted(_whole_arrays(graph, min_bytes), key=lambda array: -array.nbytes):
        found.setdefault(array.holders, array)
    return list(found.values())


def find_holders(graph: Graph, value: Value) -> str | None:
    """Names the ops that keep `value` from going by tiles along any axis. Returns None if nothing does."""
    holders: list[Op] = []
    for axis, size in enumerate(value.shape):
        if size > 1:
            if (holder := _end_of_axis(graph, value, axis)) is None:
                return None
            holders.append(holder)
    return " and ".join(dict.fromkeys(map(_described, holders))) or None


def _whole_arrays(graph: Graph, min_bytes: float) -> Iterator[WholeArray]:
    looped = (op.params["ops"] if op.name == calls.TILES else [op] for op in graph.ops)
    without_loops = Graph(graph.inputs, dict.fromkeys(op for ops in looped for op in ops), graph.results)
    for op in graph.ops:
        if op.name == calls.TILES:
            yield from _whole_arrays(op.params["tile"], min_bytes)
        elif not calls.is_call(op):
            for program in calls.programs(op):
                yield from _whole_arrays(program, min_bytes)
        for value in op.outputs:
            if device_bytes(value) > min_bytes and (holders := find_holders(without_loops, value)):
                yield WholeArray(value.shape, device_bytes(value), holders)


def _end_of_axis(graph: Graph, start: Value, axis: int) -> Op | None:
    """Returns the nearest op that cannot split this axis, among those that make or read arrays of about this size."""
    reached, pending, scan = {start}, [(start, axis)], None
    for value, own_axis in pending:
        producer = graph.producers.get(value)
        if producer is None or producer.name in _BOUNDARIES:
            return None  # it is as large as an array that is stored in any case
        for op in (producer, *graph.users.get(value, ())):
            if op.name == "scan" and value in calls.scanned_inputs(op):
                scan = scan or op  # unless this turns out to be a stored stack, such as the weights, in another shape
            if op.name in _BOUNDARIES or op.name in calls.ATTENTION or not _is_written_by_the_user(op):
                continue
            if (axes := _axes_through(op, op.values.index(value), own_axis)) is None:
                return op
            for place, next_axis in axes.items():
                other = op.values[place]
                if other not in reached and 2 * other.size >= start.size and not calls.has_product(op):
                    reached.add(other)
                    pending.append((other, next_axis))
    return scan


def _is_written_by_the_user(op: Op) -> bool:
    """Other ops are made by a pass, and only order the work or fill a buffer."""
    return op.equation is not None or op.name == UNTILED


def _axes_through(op: Op, place: int, axis: int) -> dict[int, int] | None:
    if (slicing := find_slicing(op, {place: axis})) and slicing.length > 1:
        return slicing.axes
    # A reshape that merges this axis into an earlier one splits it once a tile has one entry of that axis.
    if op.name == "reshape" and _merges_axes(op):
        return {}
    return find_shift(op, place, axis)


def _merges_axes(op: Op) -> bool:
    """Whether one side of a reshape only joins neighbouring axes of the other."""
    before, after = ({1, *itertools.accumulate(value.shape, operator.mul)} for value in op.values)
    return before <= after or after <= before


def _described(op: Op) -> str:
    if op.name == UNTILED:
        op = op.params["op"]
    line = source_line(op)
    while calls.is_call(op) and (inside := calls.programs(op)[0].ops):
        without_rule = (each for each in inside if each.name not in RULES)
        op = next(without_rule, inside[-1])
        line = source_line(op) or line
    return f'"{op.name}" at {line}' if line else f'"{op.name}"'
