"""Which axes pass through each primitive, so that a block of its results needs only that block of its operands.

A thread maps positions in `op.values` to axes. One that reaches no result is summed away. A primitive that is not
listed has no threads, and so is never moved into a loop.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from jax import lax

from optaxext._step.graph import Op

Thread = dict[int, int]

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj convert_element_type
    copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma fmuladd ge gt imag integer_pow
    is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul mulhi name ne neg nextafter not
    one_minus_square or pmax pmin population_count pow psum psum_invariant pvary real reduce_precision rem reshard round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan
    tanh xla_metadata_value xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())

# How the results of the blocks combine, where a thread ends in a primitive.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": lax.reduce_sum,
    "reduce_prod": lax.reduce_prod,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
    "dot_general": lax.reduce_sum,
}

# The parameter that spells out the shape of the result.
SHAPE_PARAMETERS = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "dynamic_slice": "slice_sizes",
}


def threads(op: Op) -> Iterator[Thread]:
    rule = _elementwise if op.name in ELEMENTWISE else _RULES.get(op.name)
    return rule(op) if rule else iter(())


def _elementwise(op: Op) -> Iterator[Thread]:
    """An operand that is broadcast along an axis is read whole."""
    shape = op.outputs[0].shape
    if len(op.outputs) == 1 and all(len(value.shape) in (0, len(shape)) for value in op.inputs):
        for axis, size in enumerate(shape):
            yield {place: axis for place, value in enumerate(op.values) if value.shape[axis : axis + 1] == (size,)}


def _aligned(op: Op, skipped: Collection[int] = ()) -> Iterator[Thread]:
    """The axes, `skipped` aside, along which all arrays have one size."""
    shapes = {place: value.shape for place, value in enumerate(op.values) if value.shape}
    for axis, sizes in enumerate(zip(*shapes.values(), strict=False)):
        if axis not in skipped and len(set(sizes)) == 1:
            yield dict.fromkeys(shapes, axis)


def _named(op: Op, parameter: str) -> tuple[int, ...]:
    axes = op.params.get(parameter, len(op.inputs[0].shape) - 1)
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _along(parameter: str) -> Callable[[Op], Iterator[Thread]]:
    return lambda op: _aligned(op, _named(op, parameter))


def _dropping(parameter: str) -> Callable[[Op], Iterator[Thread]]:
    def rule(op: Op) -> Iterator[Thread]:
        dropped = _named(op, parameter)
        kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in dropped]
        for new, old in enumerate(kept):
            yield {0: old} | dict.fromkeys(range(1, len(op.values)), new)
        if op.name in REDUCTIONS:
            yield from ({0: axis} for axis in dropped)

    return rule


def _reduce(op: Op) -> Iterator[Thread]:
    """Its operands are followed by their initial values, which are scalars."""
    count = len(op.outputs)
    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in op.params["dimensions"]]
    for new, old in enumerate(kept):
        yield dict.fromkeys(range(count), old) | dict.fromkeys(range(2 * count, 3 * count), new)


def _stack(op: Op) -> Iterator[Thread]:
    count = len(op.inputs)
    for axis in range(len(op.inputs[0].shape)):
        yield dict.fromkeys(range(count), axis) | {count: axis + (axis >= op.params["axis"])}


def _pad(op: Op) -> Iterator[Thread]:
    return _aligned(op, [axis for axis, widths in enumerate(op.params["padding_config"]) if any(widths)])


def _matrices(op: Op) -> Iterator[Thread]:
    rank = len(op.inputs[0].shape)
    return _aligned(op, (rank - 2, rank - 1))


def _broadcast(op: Op) -> Iterator[Thread]:
    old, new = op.inputs[0].shape, op.outputs[0].shape
    sources = {to: axis for axis, to in enumerate(op.params["broadcast_dimensions"]) if old[axis] == new[to]}
    return ({0: sources[axis], 1: axis} if axis in sources else {1: axis} for axis in range(len(new)))


def _reshape(op: Op) -> Iterator[Thread]:
    """Two axes with as many entries before them split the array into the same blocks."""

    def starts(shape: tuple[int, ...]) -> dict[int, int]:
        return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}

    old, new = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
    if op.params["dimensions"] is None:
        yield from ({0: old[start], 1: new[start]} for start in old if start in new)


def _dot(op: Op) -> Iterator[Thread]:
    summed, batched = op.params["dimension_numbers"]
    kept = [dict(enumerate(axes)) for axes in zip(*batched, strict=True)]
    for side, operand in enumerate(op.inputs):
        kept += [{side: axis} for axis in range(len(operand.shape)) if axis not in (*summed[side], *batched[side])]
    yield from (thread | {2: axis} for axis, thread in enumerate(kept))
    yield from (dict(enumerate(axes)) for axes in zip(*summed, strict=True))


def _gather(op: Op) -> Iterator[Thread]:
    """Each index is looked up alone, in the whole table or in its own batch of it."""
    numbers = op.params["dimension_numbers"]
    batches = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    looked_up = [axis for axis in range(len(op.outputs[0].shape)) if axis not in numbers.offset_dims]
    for axis, to in enumerate(looked_up):
        yield {1: axis, 2: to} | ({0: batches[axis]} if axis in batches else {})


def _barrier(op: Op) -> Iterator[Thread]:
    """Operands of one shape are cut together, or the rest of them would enter the loop whole."""
    for shape in dict.fromkeys(value.shape for value in op.inputs):
        places = [place for place, value in enumerate(op.values) if value.shape == shape]
        yield from (dict.fromkeys(places, axis) for axis in range(len(shape)))


def _transfer(op: Op) -> Iterator[Thread]:
    """Between the host's memory and the device's. So offloaded state visits the device one layer at a time."""
    if len(op.inputs) == 1 and isinstance(op.params["devices"][0], jax.memory.Space):
        yield from _aligned(op)


_RULES: dict[str, Callable[[Op], Iterator[Thread]]] = {
    **dict.fromkeys([*REDUCTIONS, "argmax", "argmin"], _dropping("axes")),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"], _along("axis")),
    **dict.fromkeys(["bitcast_convert_type", "slice", "dynamic_slice", "dynamic_update_slice", "tile"], _aligned),
    **dict.fromkeys(["adafactor_statistics", "cholesky", "eigh", "qr", "svd", "triangular_solve"], _matrices),
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "device_put": _transfer,
    "dot_general": _dot,
    "gather": _gather,
    "iota": _aligned,
    "optimization_barrier": _barrier,
    "pad": _pad,
    "reduce": _reduce,
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "sharding_constraint": lambda op: _aligned(op) if hasattr(op.params["sharding"], "spec") else iter(()),
    "sort": _along("dimension"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "transpose": lambda op: ({0: old, 1: new} for new, old in enumerate(op.params["permutation"])),
    "unstack": _dropping("axis"),
}
