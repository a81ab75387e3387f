"""The ops that move entries along an axis: slices, pads, concatenations, reversals and updates of a window.

Such an op has no axis rule along that axis, since a block of its result needs another block of its operand. But it
splits into two steps. First each operand's entries are moved to where the result has them. The rest of the op then
treats every position alone. `_rewrite/tile_shifts.py` uses this to take the first step on small arrays.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxext._program.graph import Op
from optaxext._program.indexing_rules import SCATTERS, AxisMapping, gather_windows, scatter_windows, widened

ABSENT = -1  # the position of an entry that does not come from this operand

# Both take the op, a shift, and operands. The first gives, for some operands, the position of each entry of the result.
Positions = Callable[[Op, AxisMapping, Sequence[Any]], dict[int, Any]]
Rest = Callable[[Op, AxisMapping, Sequence[Any], Mapping[int, Any]], Any]


class ShiftRule(NamedTuple):
    """How a primitive with one result splits into moves and a rest.

    Attributes:
        shifts: Yields an axis mapping for each axis along which entries move.
        positions: Where the operands have the result's entries. An operand that is mapped but not listed stays put.
        rest: The result, from the moved operands and their positions.
        is_static: Whether the positions are NumPy arrays, for which no operand is read.
    """

    shifts: Callable[[Op], Iterator[AxisMapping]]
    positions: Positions
    rest: Rest
    is_static: bool = True


def find_shift(op: Op, place: int, axis: int) -> AxisMapping | None:
    """Returns the mapping along which `op` moves entries, if one has this axis of `op.values[place]`."""
    shifts = SHIFTS[op.name].shifts(op) if op.name in SHIFTS and op.equation else ()
    return next((shift for shift in shifts if shift.get(place) == axis), None)


def _with_entry(entries: Sequence[Any], at: int, new: Any) -> tuple[Any, ...]:
    return (*entries[:at], new, *entries[at + 1 :])


def _where_present(positions: Any, axis: int, present: Any, otherwise: Any) -> Any:
    shape = _with_entry([1] * present.ndim, axis, len(positions))
    return jnp.where((positions != ABSENT).reshape(shape), present, otherwise)


def _resized_axes(op: Op) -> Iterator[AxisMapping]:
    for axis, size in enumerate(op.inputs[0].shape):
        if size != op.outputs[0].shape[axis]:
            yield {0: axis, len(op.inputs): axis}


def _slice_positions(op: Op, shift: AxisMapping, _: Sequence[Any]) -> dict[int, Any]:
    axis, strides = shift[0], op.params["strides"]
    start, limit = op.params["start_indices"][axis], op.params["limit_indices"][axis]
    return {0: np.arange(start, limit, strides[axis] if strides else 1, dtype=np.int32)}


def _slice_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], _: Mapping[int, Any]) -> Any:
    axis, strides = shift[0], op.params["strides"]
    if len(list(_resized_axes(op))) == 1:
        return moved[0]
    return op.run(
        moved,
        start_indices=_with_entry(op.params["start_indices"], axis, 0),
        limit_indices=_with_entry(op.params["limit_indices"], axis, moved[0].shape[axis]),
        strides=_with_entry(strides, axis, 1) if strides else None,
    )[0]


def _padded_axes(op: Op) -> Iterator[AxisMapping]:
    for axis, widths in enumerate(op.params["padding_config"]):
        if any(widths) and op.inputs[0].size:
            yield {0: axis, 2: axis}


def _pad_positions(op: Op, shift: AxisMapping, _: Sequence[Any]) -> dict[int, Any]:
    axis = shift[0]
    low, _high, interior = op.params["padding_config"][axis]
    positions, gaps = np.divmod(np.arange(op.outputs[0].shape[axis], dtype=np.int32) - low, interior + 1)
    is_present = (gaps == 0) & (positions >= 0) & (positions < op.inputs[0].shape[axis])
    return {0: np.where(is_present, positions, ABSENT)}


def _pad_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], positions: Mapping[int, Any]) -> Any:
    widths = _with_entry(op.params["padding_config"], shift[0], (0, 0, 0))
    padded = op.run(moved, padding_config=widths)[0] if any(map(any, widths)) else moved[0]
    return _where_present(positions[0], shift[0], padded, moved[1])


_MOST_PIECES = 4  # each piece of a concatenation is computed at the full length


def _joined_axis(op: Op) -> Iterator[AxisMapping]:
    if len(op.inputs) <= _MOST_PIECES and all(value.size for value in op.inputs):
        yield dict.fromkeys(range(len(op.values)), op.params["dimension"])


def _concatenation_positions(op: Op, shift: AxisMapping, _: Sequence[Any]) -> dict[int, Any]:
    axis, found = shift[0], {}
    positions = np.arange(op.outputs[0].shape[axis], dtype=np.int32)
    for place, piece in enumerate(op.inputs):
        found[place] = np.where((positions >= 0) & (positions < piece.shape[axis]), positions, ABSENT)
        positions = positions - piece.shape[axis]
    return found


def _concatenation_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], positions: Mapping[int, Any]) -> Any:
    result = moved[0]
    for place in range(1, len(moved)):
        result = _where_present(positions[place], shift[0], moved[place], result)
    return result


def _reversed_axes(op: Op) -> Iterator[AxisMapping]:
    return ({0: axis, 1: axis} for axis in op.params["dimensions"])


def _reversal_positions(op: Op, shift: AxisMapping, _: Sequence[Any]) -> dict[int, Any]:
    return {0: np.arange(op.inputs[0].shape[shift[0]], dtype=np.int32)[::-1]}


def _reversal_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], _: Mapping[int, Any]) -> Any:
    others = tuple(axis for axis in op.params["dimensions"] if axis != shift[0])
    return op.run(moved, dimensions=others)[0] if others else moved[0]


def _clamped(start: Any, window: int, length: int) -> Any:
    return jnp.clip(widened(start), 0, length - window).astype(jnp.int32)


def _read_positions(start: Any, window: int, length: int) -> Any:
    return _clamped(start, window, length) + jnp.arange(window, dtype=jnp.int32)


def _written_positions(start: Any, window: int, length: int) -> Any:
    positions = jnp.arange(length, dtype=jnp.int32) - _clamped(start, window, length)
    return jnp.where((positions >= 0) & (positions < window), positions, ABSENT)


def _dynamic_slice_positions(op: Op, shift: AxisMapping, operands: Sequence[Any]) -> dict[int, Any]:
    axis = shift[0]
    return {0: _read_positions(operands[1 + axis], op.outputs[0].shape[axis], op.inputs[0].shape[axis])}


def _dynamic_slice_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], _: Mapping[int, Any]) -> Any:
    """The window now spans the axis, so the op clamps its start to zero."""
    return op.run(moved, slice_sizes=_with_entry(op.params["slice_sizes"], shift[0], moved[0].shape[shift[0]]))[0]


def _updated_axes(op: Op) -> Iterator[AxisMapping]:
    for axis, size in enumerate(op.inputs[0].shape):
        if 0 < op.inputs[1].shape[axis] < size:
            yield {0: axis, 1: axis, len(op.inputs): axis}


def _update_positions(op: Op, shift: AxisMapping, operands: Sequence[Any]) -> dict[int, Any]:
    axis = shift[0]
    return {1: _written_positions(operands[2 + axis], op.inputs[1].shape[axis], op.inputs[0].shape[axis])}


def _update_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], positions: Mapping[int, Any]) -> Any:
    return _where_present(positions[1], shift[0], op.run(moved)[0], moved[0])


def _indexed_axes(op: Op) -> Sequence[int]:
    """The axes at which a gather or a scatter of a single window starts. With more windows there are none."""
    numbers = op.params["dimension_numbers"]
    indexed = numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims
    return indexed if op.inputs[1].size == len(indexed) else ()


def _window_of(op: Op, shift: AxisMapping, indices: Any) -> tuple[Any, int, int]:
    """Where the window of a gather or a scatter starts, its size, and the length of its axis."""
    start = indices.reshape(-1)[_indexed_axes(op).index(shift[0])]
    return start, op.values[2].shape[shift[2]], op.inputs[0].shape[shift[0]]


def _indices_after_move(op: Op, shift: AxisMapping, indices: Any) -> Any:
    """The window now spans the axis. Its start is zero, unless it was out of bounds and the op has to see that."""
    start, window, length = _window_of(op, shift, indices)
    is_outside = widened(start) != _clamped(start, window, length)
    return indices.at[..., _indexed_axes(op).index(shift[0])].set(is_outside.astype(indices.dtype))


def _gathered_axes(op: Op) -> Iterator[AxisMapping]:
    for axis, to in gather_windows(op).items():
        if axis in _indexed_axes(op) and 0 < op.outputs[0].shape[to] < op.inputs[0].shape[axis]:
            yield {0: axis, 2: to}
    if shift := _listed_rows(op):
        yield shift


def _listed_rows(op: Op) -> AxisMapping | None:
    """The mapping of a gather such as `x[:, rows]`, which takes whole rows at one list of positions."""
    (table, indices), numbers = op.inputs, op.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or indices.size == 1 or indices.size not in indices.shape:
        return None
    (axis,) = numbers.start_index_map
    if op.params["slice_sizes"] != _with_entry(table.shape, axis, 1):
        return None
    looked_up = [to for to in range(len(op.outputs[0].shape)) if to not in numbers.offset_dims]
    return {0: axis, 1: indices.shape.index(indices.size), 2: looked_up[indices.shape.index(indices.size)]}


def _gather_positions(op: Op, shift: AxisMapping, operands: Sequence[Any]) -> dict[int, Any]:
    if 1 in shift:
        return {0: _clamped(operands[1].ravel(), 1, op.inputs[0].shape[shift[0]])}
    return {0: _read_positions(*_window_of(op, shift, operands[1]))}


def _listed_rows_rest(op: Op, shift: AxisMapping, table: Any, indices: Any) -> Any:
    """Gives the rows the layout of the result, and fills those whose index is out of bounds."""
    shape = _with_entry(op.outputs[0].shape, shift[2], indices.size)
    others = shape[: shift[2]] + shape[shift[2] + 1 :]
    rows = jnp.moveaxis(jnp.moveaxis(table, shift[0], 0).reshape(indices.size, *others), 0, shift[2])
    if op.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return rows
    indices = widened(indices.ravel())
    positions = jnp.where(indices < op.inputs[0].shape[shift[0]], jnp.maximum(indices, ABSENT), ABSENT)
    return _where_present(positions, shift[2], rows, jnp.asarray(op.params["fill_value"], rows.dtype))


def _gather_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], _: Mapping[int, Any]) -> Any:
    if 1 in shift:
        return _listed_rows_rest(op, shift, *moved)
    sizes = _with_entry(op.params["slice_sizes"], shift[0], moved[0].shape[shift[0]])
    return op.run([moved[0], _indices_after_move(op, shift, moved[1])], slice_sizes=sizes)[0]


def _scattered_axes(op: Op) -> Iterator[AxisMapping]:
    for axis, (source, size) in enumerate(scatter_windows(op)):
        if source is not None and axis in _indexed_axes(op) and 0 < size < op.inputs[0].shape[axis]:
            yield {0: axis, 2: source, 3: axis}


def _scatter_positions(op: Op, shift: AxisMapping, operands: Sequence[Any]) -> dict[int, Any]:
    return {2: _written_positions(*_window_of(op, shift, operands[1]))}


def _scatter_rest(op: Op, shift: AxisMapping, moved: Sequence[Any], positions: Mapping[int, Any]) -> Any:
    (updated,) = op.run([moved[0], _indices_after_move(op, shift, moved[1]), moved[2]])
    return _where_present(positions[2], shift[0], updated, moved[0])


SHIFTS: dict[str, ShiftRule] = {
    "concatenate": ShiftRule(_joined_axis, _concatenation_positions, _concatenation_rest),
    "dynamic_slice": ShiftRule(_resized_axes, _dynamic_slice_positions, _dynamic_slice_rest, is_static=False),
    "dynamic_update_slice": ShiftRule(_updated_axes, _update_positions, _update_rest, is_static=False),
    "gather": ShiftRule(_gathered_axes, _gather_positions, _gather_rest, is_static=False),
    "pad": ShiftRule(_padded_axes, _pad_positions, _pad_rest),
    "rev": ShiftRule(_reversed_axes, _reversal_positions, _reversal_rest),
    "slice": ShiftRule(_resized_axes, _slice_positions, _slice_rest),
    **dict.fromkeys(SCATTERS, ShiftRule(_scattered_axes, _scatter_positions, _scatter_rest, is_static=False)),
}
