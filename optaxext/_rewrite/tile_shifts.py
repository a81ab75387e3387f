"""Removes the slices, pads and other shifts that keep a large value from going by tiles.

The shift is moved to small arrays, in one of two directions:

- **Earlier.** Row `i` of `(x @ w)[1:]` is row `i` of `x[1:] @ w`. So a shift passes back through the ops that treat
  each row alone, until it reaches arrays that are stored. This always works, but it repeats those ops.
- **Later.** After a slice that only trims an axis, the following ops run on all rows, and their small results are
  trimmed. The pad in the backward pass then becomes a mask, and the program costs what it would without the slice.

A row that the result does not use holds a copy of some other row. It is dropped by a slice or a `where`, and never by
arithmetic, so it does no harm even if it is NaN.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxext._program import calls
from optaxext._program.blocking_shifts import find_blocking_shifts, is_trimming
from optaxext._program.blocks import Block
from optaxext._program.costs import device_bytes
from optaxext._program.decisions import ORDERS
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.indexing_rules import AxisMapping
from optaxext._program.large_values import find_pinned, find_recomputable, is_tileable
from optaxext._program.shift_rules import ABSENT, SHIFTS, find_shift
from optaxext._program.slicing import Slicing, find_slicing, run_block

# For each row of a new array, the row of the old one that it holds, or ABSENT if any will do.
Rows = np.ndarray | Value


def remove_shifts(graph: Graph, max_bytes: float) -> Graph:
    """Returns `graph` itself if no shift is in the way of tiles of `max_bytes`. A new graph must be sealed again."""
    moving = (op for outer in graph.ops for op in _ops_of(outer) if op.name in SHIFTS or op.name == "split")
    if not any(device_bytes(value) > max_bytes for op in moving for value in op.values):
        return graph
    sliced = graph.expanded(_opened)
    recomputable = find_recomputable(sliced, max_bytes, find_pinned(sliced, sliced.results))
    large = {value for value, facts in recomputable.items() if not facts.is_view}
    blocking = find_blocking_shifts(sliced, large, max_bytes)
    if blocking:
        return _Removal(sliced, set(recomputable), max_bytes).without(blocking)
    return sliced if any(_is_uneven_split(op, max_bytes) for op in graph.ops) else graph


def _ops_of(op: Op) -> Iterable[Op]:
    return calls.nested_ops(op) if calls.is_call(op) else [op]


def _is_uneven_split(op: Op, max_bytes: float) -> bool:
    """An op is recomputed with all its results or with none, so a small piece would keep a large one whole."""
    sizes = [device_bytes(value) for value in op.outputs]
    return op.name == "split" and min(sizes) <= max_bytes < max(sizes)


def _opened(op: Op) -> Graph | None:
    """Turns a split into slices, and shows the shifts that are sealed with an argmax or a sort.

    Other sealed calls stay closed, since they may compare an entry with itself, and a shift would repeat one side.
    """
    if calls.is_call(op) and any(last.name in ORDERS for last in calls.programs(op)[0].ops[-1:]):
        return calls.inlined(op)
    return _as_slices(op) if op.name == "split" else None


def _as_slices(op: Op) -> Graph:
    ends = np.cumsum(op.params["sizes"]).tolist()

    def pieces(array: jax.Array) -> list[jax.Array]:
        bounds = zip([0, *ends], ends, strict=False)
        return [lax.slice_in_dim(array, start, end, axis=op.params["axis"]) for start, end in bounds]

    with op.source(), op.context():
        return Graph.traced(pieces, op.inputs)


class _Trimmed(NamedTuple):
    """A value is the `rows` of `whole` along `axis`."""

    whole: Value
    axis: int
    rows: np.ndarray


class _Removal:
    """Adds new ops beside the old ones, and says which old values they replace. What nothing reads goes at the end."""

    def __init__(self, graph: Graph, recomputable: set[Value], max_bytes: float) -> None:
        self._graph, self._recomputable, self._max_bytes = graph, recomputable, max_bytes
        self._ops: list[Op] = []
        self._producers = dict(graph.producers)
        self._replaced: dict[Value, Value] = {}
        self._trimmed: dict[Value, _Trimmed] = {}
        self._moves: dict[Hashable, Value] = {}

    def without(self, blocking: dict[Op, int]) -> Graph:
        for op in self._graph.ops:
            self._ops.append(op)
            with op.source(), op.context():
                self._visit(op, blocking.get(op))
        read = {value: self._final(value) for value in self._replaced}
        ops = [op.with_replaced(read) for op in self._ops]
        return self._graph.rebuilt(ops, map(self._final, self._graph.results))

    def _final(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def _replace(self, old: Value, new: Value) -> None:
        if not new.has_type_of(old):
            raise TypeError(f"{new.aval} cannot take the place of {old.aval}")
        self._replaced[old] = new

    def _visit(self, op: Op, blocked_axis: int | None) -> None:
        place = next((place for place, value in enumerate(op.inputs) if value in self._trimmed), None)
        if blocked_axis is not None:
            shift = find_shift(op, len(op.inputs), blocked_axis)
        else:
            shift = None if place is None else find_shift(op, place, self._trimmed[op.inputs[place]].axis)
        if shift is not None and not self._recomputable.isdisjoint(op.values):
            self._remove(op, shift)
        elif place is not None:
            self._run_on_all_rows(op, place)

    def _remove(self, op: Op, shift: AxisMapping) -> None:
        (result,), axis = op.outputs, shift[len(op.inputs)]
        self._replace(result, self._unshifted(op, shift, np.arange(result.shape[axis], dtype=np.int32)))
        if is_trimming(op, axis) and result in self._recomputable:
            rows = SHIFTS[op.name].positions(op, shift, ())[0]
            whole = self._unshifted(op, shift, _inverse(rows, op.inputs[0].shape[axis]))
            self._trimmed[result] = _Trimmed(whole, axis, rows)

    def _run_on_all_rows(self, op: Op, place: int) -> None:
        """Repeats `op`, which reads a trimmed value at `place`, at the full length, if it treats each row alone."""
        whole, axis, rows = self._trimmed[op.inputs[place]]
        is_small = all(device_bytes(value) <= self._max_bytes for value in op.values)
        if op.label is not None or not is_tileable(op) or not (is_small or op.inputs[place] in self._recomputable):
            return
        slicing = _row_slicing(op, place, axis)
        results = slicing and self._on_rows(op, slicing, _inverse(rows, whole.shape[axis]))
        if not slicing or not results:
            return
        for at, (old, new) in enumerate(zip(op.outputs, results, strict=True), len(op.inputs)):
            trimmed = self._trimmed[old] = _Trimmed(new, slicing.axes[at], rows)
            if old not in self._recomputable:  # a large value keeps its old op, for readers that mix the rows
                self._replace(old, self._trim(trimmed))

    def _trim(self, trimmed: _Trimmed) -> Value:
        start, end = int(trimmed.rows[0]), int(trimmed.rows[-1]) + 1
        return self._add(lambda whole: [lax.slice_in_dim(whole, start, end, axis=trimmed.axis)], [trimmed.whole])[0]

    def _moved(self, value: Value, axis: int, rows: Rows) -> Value:
        """Returns a value that holds these `rows` of `value`, and shifts no large array to get them."""
        if isinstance(rows, np.ndarray) and len(rows) == value.shape[axis] and _offset(rows) == 0:
            return value
        if value in self._trimmed and self._trimmed[value].axis == axis:
            whole, _, own_rows = self._trimmed[value]
            return self._moved(whole, axis, self._composed(own_rows, rows))
        key = value, axis, rows.tobytes() if isinstance(rows, np.ndarray) else rows
        if key not in self._moves:
            self._moves[key] = self._recomputed(value, axis, rows) or self._looked_up(value, axis, rows)
        return self._moves[key]

    def _recomputed(self, value: Value, axis: int, rows: Rows) -> Value | None:
        if value not in self._recomputable:
            return None
        op = self._producers[value]
        place = op.values.index(value)
        with op.source(), op.context():
            slicing, shift = _row_slicing(op, place, axis), find_shift(op, place, axis)
            # A gather could also take its rows from the whole table, which must then be a stored one.
            if shift and (not slicing or op.inputs[0] in self._recomputable):
                return self._unshifted(op, shift, rows)
            results = slicing and self._on_rows(op, slicing, rows)
        return results[place - len(op.inputs)] if results else None

    def _looked_up(self, value: Value, axis: int, rows: Rows) -> Value:
        """A gather goes by blocks of its result, which a pad or a slice does not."""
        spec = value.aval.sharding.spec
        options = {"mode": "clip", "wrap_negative_indices": False, "out_sharding": spec if any(spec) else None}
        return self._add(lambda array, at: [array.at[(slice(None),) * axis + (at,)].get(**options)], [value, rows])[0]

    def _unshifted(self, op: Op, shift: AxisMapping, rows: Rows) -> Value:
        """Returns these `rows` of the result of `op`, whose operands are moved along the axes in `shift`."""
        rule, operands = SHIFTS[op.name], list(op.inputs)
        positions = {place: self._composed(own, rows) for place, own in self._positions(op, shift).items()}
        for place, value in enumerate(op.inputs):
            if place in shift:
                operands[place] = self._moved(value, shift[place], positions.get(place, rows))

        def rest(*arrays: Any) -> list[Any]:
            own_positions = dict(zip(positions, arrays[len(operands) :], strict=True))
            return [rule.rest(op, shift, arrays[: len(operands)], own_positions)]

        return self._add(rest, [*operands, *positions.values()], op.outputs[0] in self._recomputable)[0]

    def _positions(self, op: Op, shift: AxisMapping) -> dict[int, Rows]:
        rule, places = SHIFTS[op.name], list[int]()
        if rule.is_static:
            return rule.positions(op, shift, ())

        def positions(*operands: Any) -> list[Any]:
            found = rule.positions(op, shift, operands)
            places.extend(found)
            return list(found.values())

        values = self._add(positions, op.inputs)
        return dict(zip(places, values, strict=True))

    def _on_rows(self, op: Op, slicing: Slicing, rows: Rows) -> Sequence[Value] | None:
        """Returns these `rows` of the results of `op`, or None if it counts its rows and they are not consecutive."""
        offset = _offset(rows) if isinstance(rows, np.ndarray) else None
        start = _as_value(np.int32(offset or 0))
        operands = list(op.inputs)
        for place, value in enumerate(op.inputs):
            if place in slicing.axes:
                operands[place] = self._moved(value, slicing.axes[place], rows)

        def run(first: Any, *arrays: Any) -> Sequence[Any]:
            return run_block(op, slicing, Block(first, rows.size, slicing.length), arrays)

        traced = _traced(run, [start, *operands])
        if offset is None and start in traced.users:
            return None
        return self._adopt(traced, op.outputs[0] in self._recomputable)

    def _composed(self, first: Rows, then: Rows) -> Rows:
        """Returns the rows that result from taking the rows `first`, and of those the rows `then`."""
        if isinstance(first, np.ndarray) and isinstance(then, np.ndarray):
            return np.where(then == ABSENT, ABSENT, first[then]).astype(np.int32)
        return self._add(lambda outer, inner: [jnp.where(inner == ABSENT, ABSENT, outer[inner])], [first, then])[0]

    def _add(self, function: Callable[..., Any], inputs: Sequence[Rows], is_large: bool = False) -> Sequence[Value]:
        return self._adopt(_traced(function, [_as_value(each) for each in inputs]), is_large)

    def _adopt(self, traced: Graph, is_large: bool) -> Sequence[Value]:
        self._ops += traced.ops
        self._producers |= traced.producers
        if is_large:
            self._recomputable.update(traced.producers)
        return traced.results


def _traced(function: Callable[..., Any], inputs: Sequence[Value]) -> Graph:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        graph = calls.inline_jits(Graph.traced(function, inputs))
    return graph.rebuilt(graph.ops)


def _as_value(array: Any) -> Value:
    return array if isinstance(array, Value) else Value(jax.core.ShapedArray(array.shape, array.dtype), array)


def _row_slicing(op: Op, place: int, axis: int) -> Slicing | None:
    """Returns how `op` runs on any number of rows along this axis of `op.values[place]`, if it treats each alone."""
    slicing = find_slicing(op, {place: axis})
    if (
        slicing is None
        or slicing.shards > 1
        or not all(at in slicing.axes for at in range(len(op.inputs), len(op.values)))
    ):
        return None
    if any(op.values[at].shape[own] != slicing.length for at, own in slicing.axes.items()):
        return None
    reads_constant = any(isinstance(value, Value) and value.constant is not None for _, value in slicing.inner_axes)
    return None if reads_constant else slicing


def _inverse(rows: np.ndarray, length: int) -> np.ndarray:
    inverse = np.full(length, ABSENT, np.int32)
    inverse[rows] = np.arange(len(rows))
    return inverse


def _offset(rows: np.ndarray) -> int | None:
    """Returns `k` if each row `i` that is present is row `i + k`."""
    offsets = np.unique((rows - np.arange(len(rows)))[rows != ABSENT])
    if len(offsets) > 1:
        return None
    return int(offsets[0]) if len(offsets) else 0
