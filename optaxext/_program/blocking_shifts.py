"""Finds the slices, pads and other shifts that stand between a large value and tiles that are small enough.

Most shifts do no harm. Rotary embeddings slice the features, and go by tokens. But in `logits[:, :-1].argmax(-1)` the
slice rules out the tokens and the argmax rules out the vocabulary, so the slice has to go.
"""

from collections.abc import Mapping

from optaxext._program import calls
from optaxext._program.costs import device_bytes
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.indexing_rules import AxisMapping
from optaxext._program.shift_rules import SHIFTS, find_shift
from optaxext._program.slicing import find_slicing

# The shifts that must go before a value can be computed by blocks along an axis, each with the axis of its result.
Obstacles = frozenset[tuple[Op, int]]


def find_blocking_shifts(graph: Graph, large: set[Value], max_bytes: float) -> dict[Op, int]:
    """Returns the ops to remove, each with the shifted axis of its result. `large` are the values to be tiled."""
    obstacles: dict[Value, dict[int, Obstacles]] = {}  # an axis that is not listed is ruled out by some other op
    blocking: set[tuple[Op, int]] = set()
    for op in graph.ops:
        if op.name not in SHIFTS and not any(value in obstacles for value in op.inputs):
            continue
        is_recomputed = not large.isdisjoint(op.outputs)
        for place, value in enumerate(op.values):
            if value not in large:
                continue
            if not is_recomputed:
                blocking |= _needed_by(op, place, _obstacles_by_axis(op, place, large, obstacles), max_bytes)
            elif place >= len(op.inputs):
                obstacles[value] = _obstacles_by_axis(op, place, large, obstacles)
    # An op loses one shift at a time. If a tile is still too large, it is tiled again.
    return dict(sorted(blocking, key=lambda shift: -shift[1]))


def is_trimming(op: Op, axis: int) -> bool:
    """Whether `op` is a slice that keeps most of an axis, in one piece."""
    return op.name == "slice" and 2 * op.outputs[0].shape[axis] > op.inputs[0].shape[axis] + 1


def _obstacles_by_axis(
    op: Op, place: int, large: set[Value], known: Mapping[Value, Mapping[int, Obstacles]]
) -> dict[int, Obstacles]:
    found = {}
    for axis in range(len(op.values[place].shape)):
        slicing, shift = find_slicing(op, {place: axis}), find_shift(op, place, axis)
        if slicing and (earlier := _obstacles_of_operands(op, slicing.axes, large, known)) is not None:
            found[axis] = earlier
        elif shift and (earlier := _obstacles_of_operands(op, shift, large, known)) is not None:
            found[axis] = earlier | {(op, shift[len(op.inputs)])}
    return found


def _obstacles_of_operands(
    op: Op, axes: AxisMapping, large: set[Value], known: Mapping[Value, Mapping[int, Obstacles]]
) -> Obstacles | None:
    """Returns None if some large operand would be needed whole in any case."""
    found: Obstacles = frozenset()
    for place, value in enumerate(op.inputs):
        if value in large and place not in axes:
            return None
        if value in known:
            if axes[place] not in known[value]:
                return None
            found |= known[value][axes[place]]
    return found


def _needed_by(op: Op, place: int, obstacles: Mapping[int, Obstacles], max_bytes: float) -> set[tuple[Op, int]]:
    """Returns the shifts that must go for `op` to read its operand at `place` in tiles of `max_bytes`."""
    value, needed = op.inputs[place], set[tuple[Op, int]]()
    free = [axis for axis in obstacles if not obstacles[axis]]
    blocked = [axis for axis in obstacles if obstacles[axis]]

    def suffice(axes: list[int]) -> bool:
        smallest_tile = float(device_bytes(value))
        for axis in axes:
            smallest_tile /= value.shape[axis]
        return smallest_tile <= max_bytes

    # Along the axis that it reduces, a softmax needs a loop for each step. A single trimming slice goes at no cost.
    if not calls.has_product(op) and not suffice([axis for axis in free if not _reduces(op, place, axis)]):
        for axis in blocked:
            if (
                len(obstacles[axis]) == 1
                and is_trimming(*next(iter(obstacles[axis])))
                and not _reduces(op, place, axis)
            ):
                return set(obstacles[axis])
    for axis in blocked:
        if not suffice(free) and value.shape[axis] > 1:
            needed |= obstacles[axis]
            free.append(axis)
    return needed


def _reduces(op: Op, place: int, axis: int) -> bool:
    slicing = find_slicing(op, {place: axis})
    return slicing is not None and slicing.reduces
