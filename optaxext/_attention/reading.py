"""Turns the ops of a region into formulas, together with the ops that make its masks, biases and dropout."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxext._attention import formulas
from optaxext._attention.formulas import Formula, formula
from optaxext._attention.layouts import (
    Factor,
    Layout,
    Unsupported,
    factors_of,
    keeps_long_axes,
    reshaped,
    runs_along,
    size_of,
)
from optaxext._attention.tracking import EXTENDED, IDENTITIES, POINTWISE, REARRANGEMENTS, Region
from optaxext._program import calls
from optaxext._program.axis_rules import axis_mappings
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.indexing_rules import gather_windows

_OVER_KEYS = {"reduce_max": formulas.ROW_MAX, "reduce_sum": formulas.ROW_SUM, "dot_general": formulas.MIX}
_FIRST_TABLE = 2000  # the number of the first axis that a lookup indexes
# A lookup is repeated in each layer and pass. That only pays for a bias so many times as large as the queries or keys.
_LEAST_LOOKUP = 8


@dataclasses.dataclass(frozen=True)
class Scope:
    """What is known of a program's values, and of those of the programs around it.

    Attributes:
        producers: The op that makes each value.
        varying: The values that depend on an argument. The others are made of constants.
    """

    producers: Mapping[Value, Op]
    varying: Collection[Value]


class Window(NamedTuple):
    """The part of a value that the scores read: the factors of each axis, and where along it they start."""

    value: Value
    layout: Layout
    starts: tuple[int, ...]

    @classmethod
    def whole(cls, value: Value, layout: Layout) -> "Window":
        return cls(value, layout, (0,) * len(layout))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size_of(axis or ()) for axis in self.layout)


class Side(NamedTuple):
    """An array that the scores read. Of a random key, `half` says which of its two numbers."""

    window: Window
    half: int | None = None

    @property
    def entries(self) -> list[Factor]:
        """If it is the table of a lookup, the axis that the indices choose from."""
        return [factor for factor in factors_of(self.window.layout) if factor.axis >= _FIRST_TABLE]

    def cut_from(self, array: Any) -> Any:
        if self.half is not None:
            array = jax.random.key_data(array)[..., self.half]
        if self.window.sizes == array.shape:
            return array
        return array[
            tuple(slice(at, at + size) for at, size in zip(self.window.starts, self.window.sizes, strict=True))
        ]


class Reader:
    """Gives the formula of any value of a region, and collects the `sides` that these read."""

    def __init__(self, region: Region, scope: Scope, rows: Sequence[Factor]) -> None:
        """`rows` are the factors of the scores that come from the queries alone."""
        self.sides: list[Side] = []
        self._region, self._scope, self._rows = region, scope, rows
        self.of = functools.cache(self._of)
        self._beside = functools.cache(self._side_formula)
        self._positions = functools.cache(self._positions_formula)

    def _of(self, value: Value) -> Formula:
        op, dtype = self._scope.producers[value], value.aval.dtype
        if op is self._region.product:
            return formulas.argument(dtype)
        scores = [self.of(operand) for operand in op.inputs if operand in self._region.layouts]
        if op.name in IDENTITIES | REARRANGEMENTS | {"slice"}:
            return scores[0]
        if op.name in _OVER_KEYS:
            return formula(_OVER_KEYS[op.name], scores, dtype)

        operands = []
        for operand in op.inputs:
            is_score = operand in self._region.layouts
            window = _operand_window(operand, Window.whole(value, self._region.layouts[value]))
            operands.append(self.of(operand) if is_score else self._beside(window))
        if op.name == "concatenate":
            return formula(formulas.WITH_SINK, sorted(operands, key=lambda operand: not operand.is_score), dtype)
        if op.name == "bitcast_convert_type":
            raise Unsupported("It reads the bits of its scores.")
        return _custom_formula(op, operands) if op.name == "custom_jvp_call" else _op_formula(op, operands)

    def _side_formula(self, window: Window) -> Formula:
        """Goes back through the ops that spread small arrays over the scores, so that a block can repeat them."""
        value, op = window.value, self._scope.producers.get(window.value)
        if is_known(value) and value.size == 1:
            return formulas.constant(np.asarray(value.constant).reshape(()), value.aval.dtype)
        if op is None or op.effects or len(op.outputs) != 1:
            return self._stored(Side(window))
        if (earlier := window_before(op, window)) is not None:
            return self._beside(earlier)
        if op.name == "iota":
            axis = op.params["dimension"]
            return self._positions(window.layout[axis], window.starts[axis], 1, value.aval.dtype)
        is_spread = runs_along(window.layout, self._region.keys) and runs_along(window.layout, self._rows)
        if op.name == "random_bits" and is_spread and any(axis_mappings(op)):
            return self._random_bits(op, window)
        if op.name == "gather" and is_spread and (lookup := self._lookup(op, window)):
            return lookup
        is_elementwise = op.name in POINTWISE and all(_has_plain_numbers(each, value) for each in op.values)
        if is_elementwise and (is_spread or value not in self._scope.varying):
            return _op_formula(op, [self._beside(_operand_window(operand, window)) for operand in op.inputs])
        return self._stored(Side(window))

    def _lookup(self, op: Op, window: Window) -> Formula | None:
        """Reads `table[indices]`, as in a relative bias, so that neither it nor its gradient exists whole."""
        (table, indices), (result,), numbers = op.inputs, op.outputs, op.params["dimension_numbers"]
        is_large = result.size > _LEAST_LOOKUP * max(value.size for value in (table, *self._region.product.inputs))
        if not is_large or not formulas.is_real(table.aval.dtype) or not _takes_whole_rows(op):
            return None
        (indexed,), kept = numbers.start_index_map, gather_windows(op)
        if runs_along(tuple(window.layout[axis] for axis in kept.values()), self._region.keys):
            return None

        entries = (Factor(_FIRST_TABLE + len(self.sides), table.shape[indexed]),)
        layout = [window.layout[axis] for axis in kept.values()]
        starts = [window.starts[axis] for axis in kept.values()]
        layout.insert(indexed, entries)
        starts.insert(indexed, 0)
        looked_up = [axis for axis in range(len(result.shape)) if axis not in numbers.offset_dims]
        index_layout = (*(window.layout[axis] for axis in looked_up), ())
        index_starts = (*(window.starts[axis] for axis in looked_up), 0)
        operands = [
            self._stored(Side(Window(table, tuple(layout), tuple(starts)))),
            self._beside(Window(indices, index_layout, index_starts)),
        ]
        fill = op.params["fill_value"]
        detail = op.params["mode"], None if fill is None else formulas.constant(fill, table.aval.dtype)
        return formula(formulas.LOOKUP, operands, result.aval.dtype, detail)

    def _stored(self, side: Side) -> Formula:
        layout = side.window.layout
        if None in layout or any(factor.axis == EXTENDED for factor in factors_of(layout)):
            raise Unsupported("One of its masks or biases has an axis that its scores lack.")
        if side not in self.sides:
            self.sides.append(side)
        dtype = side.window.value.aval.dtype if side.half is None else np.uint32
        return formulas.side(self.sides.index(side), dtype, runs_along(layout, self._region.keys))

    def _positions_formula(self, axis: tuple[Factor, ...] | None, start: int, step: int, dtype: Any) -> Formula:
        positions = ((start + np.arange(size_of(axis or ()))) * step).astype(dtype)
        value = Value(jax.core.ShapedArray(positions.shape, dtype), positions)
        return self._stored(Side(Window.whole(value, (axis,))))

    def _random_bits(self, op: Op, window: Window) -> Formula:
        """Partitionable Threefry hashes the key with each number's position in the whole array."""
        key, shape = op.inputs[0], op.outputs[0].shape
        rank = len(key.shape)
        halves = [self._stored(Side(Window(key, window.layout[:rank], window.starts[:rank]), half)) for half in (0, 1)]
        position, step = formulas.constant(0, np.uint32), 1
        for axis in reversed(range(rank, len(shape))):
            if shape[axis] > 1:
                along = self._positions(window.layout[axis], window.starts[axis], step, np.uint32)
                position = formulas.op_formula(lax.add, [position, along])
            step *= shape[axis]
        return formula(formulas.BITS, [*halves, position], op.outputs[0].aval.dtype)


def is_known(value: Value) -> bool:
    """Whether the numbers of `value` can be read while tracing."""
    if value.constant is None or isinstance(value.constant, jax.core.Tracer):
        return False
    is_here = getattr(value.constant, "is_fully_addressable", True)
    return is_here and not jnp.issubdtype(value.aval.dtype, jax.dtypes.extended)


def _takes_whole_rows(gather: Op) -> bool:
    """Whether each index picks one of several positions along one axis of the table, and all of its other axes."""
    numbers, shape = gather.params["dimension_numbers"], gather.inputs[0].shape
    if len(numbers.start_index_map) != 1 or numbers.collapsed_slice_dims != numbers.start_index_map:
        return False
    (axis,) = numbers.start_index_map
    is_whole = gather.params["slice_sizes"] == (*shape[:axis], 1, *shape[axis + 1 :])
    return is_whole and shape[axis] > 1 and not numbers.operand_batching_dims


def _has_plain_numbers(value: Value, result: Value) -> bool:
    """Random keys are left out, and so is a bit cast that changes the number of entries."""
    is_key = jnp.issubdtype(value.aval.dtype, jax.dtypes.extended)
    return not is_key and len(value.shape) in (0, len(result.shape))


def _operand_window(operand: Value, result: Window) -> Window:
    """The window of an elementwise op's operand, which may be a scalar or have axes of size 1."""
    layout = tuple(axis if size > 1 else () for axis, size in zip(result.layout, operand.shape, strict=False))
    starts = tuple(start if size > 1 else 0 for start, size in zip(result.starts, operand.shape, strict=False))
    return Window(operand, layout, starts)


def window_before(op: Op, window: Window) -> Window | None:
    """The same entries in the operand of an op that only moves them, or None."""
    if op.name not in IDENTITIES | REARRANGEMENTS | {"slice"}:
        return None
    operand, (_, layout, starts) = op.inputs[0], window
    if op.name in IDENTITIES:
        return Window(operand, layout, starts)
    if op.name in ("transpose", "broadcast_in_dim"):
        axes = op.params["broadcast_dimensions"] if op.name != "transpose" else np.argsort(op.params["permutation"])
        picked = Window(operand, tuple(layout[axis] for axis in axes), tuple(starts[axis] for axis in axes))
        return _operand_window(operand, picked)
    if op.name == "slice":
        moved = tuple(start + offset for start, offset in zip(starts, op.params["start_indices"], strict=True))
        return Window(operand, layout, moved) if set(op.params["strides"] or ()) <= {1} else None
    if op.name == "reshape" and op.params["dimensions"]:
        return None
    earlier = None
    if keeps_long_axes(window.value.shape, operand.shape) or window.sizes == window.value.shape:
        earlier = reshaped(layout, window.value.shape, operand.shape)
    long_starts = iter(start for start, size in zip(starts, window.value.shape, strict=True) if size > 1)
    own_starts = tuple(next(long_starts, 0) if size > 1 else 0 for size in operand.shape)
    return None if earlier is None else Window(operand, earlier, own_starts)


def _op_formula(op: Op, operands: Sequence[Formula]) -> Formula:
    dtype = op.outputs[0].aval.dtype
    if op.name == "convert_element_type":
        return formulas.cast(operands[0], dtype)
    return formulas.primitive_formula(op.equation.primitive, operands, dtype, op.params)


def _custom_formula(op: Op, operands: Sequence[Formula]) -> Formula:
    """For an elementwise function with a derivative rule of its own, such as `relu`."""
    count, inputs = len(op.inputs), [value.fresh() for value in op.inputs]
    if not all(formulas.is_real(value.aval.dtype) for value in op.values):
        raise Unsupported("Its scores go through a function with its own derivative that takes more than floats.")

    def tangent(*flat: Any) -> Sequence[Any]:
        return jax.jvp(lambda *same: op.run(same), flat[:count], flat[count:])[1]

    derivative = Graph.traced(tangent, [*inputs, *(value.fresh() for value in inputs)])
    rules = _program_formula(calls.programs(op)[0]), _program_formula(derivative)
    return formula(formulas.CUSTOM, operands, op.outputs[0].aval.dtype, rules)


def _program_formula(program: Graph) -> Formula:
    program = program.expanded(calls.inlined)
    known = {value: formulas.argument(value.aval.dtype, at) for at, value in enumerate(program.inputs)}

    def read(value: Value) -> Formula:
        if value not in known and not (is_known(value) and value.size == 1):
            raise Unsupported("Its scores go through a function with its own derivative that holds an array.")
        return known.get(value) or formulas.constant(np.asarray(value.constant).reshape(()), value.aval.dtype)

    for op in program.rebuilt(program.ops).ops:
        if op.name in IDENTITIES or (op.name == "broadcast_in_dim" and op.inputs[0].size == 1):
            known[op.outputs[0]] = read(op.inputs[0])
        elif op.name in POINTWISE:
            known[op.outputs[0]] = _op_formula(op, list(map(read, op.inputs)))
        else:
            raise Unsupported(f'Its scores go through a function with its own derivative that uses "{op.name}".')
    return read(program.results[0])
