"""What each primitive does to axes, so that a block of its results needs only that block of its operands.

An axis mapping takes positions in `op.values` to axes. An axis that no output keeps is reduced. A primitive that has no
rule is never run by blocks.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._program import indexing_rules
from optaxext._program.blocks import Block
from optaxext._program.calls import CUDNN, KERNEL
from optaxext._program.graph import Op
from optaxext._program.indexing_rules import AxisMapping
from optaxext._program.marks import DECIDED, DECIDED_BITS, MARK

Mappings = Callable[[Op], Iterator[AxisMapping]]
Run = Callable[[Op, AxisMapping, Block, Sequence[Any]], Sequence[Any]]

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj convert_element_type
    copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma fmuladd ge gt imag integer_pow
    is_finite layout_constraint le le_to lgamma log log1p log2 logistic lt lt_to max min mul mulhi name ne neg
    nextafter not one_minus_square optaxext_nan_if_nonfinite optaxext_old_if_nan or pmax pmin population_count pow psum
    psum_invariant pvary real reduce_precision rem reshard round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh split_product sqrt square stop_gradient sub tan tanh xla_metadata_value xor
"""
ELEMENTWISE = frozenset([*_ELEMENTWISE.split(), MARK, DECIDED])
# These give the numbers of their operand, in another type or order.
COPIES = frozenset({"convert_element_type", "copy", "name", "reshape", "sharding_constraint", "squeeze", "transpose"})


class Reduction(NamedTuple):
    """How the blocks' partial results combine: all at once along some axes, or two at a time."""

    along: Callable[[jax.Array, tuple[int, ...]], jax.Array]
    pair: Callable[[jax.Array, jax.Array], jax.Array]


_SUM = Reduction(lax.reduce_sum, lax.add)


class AxisRule(NamedTuple):
    """`run` gives a block of the results, which is partial along an axis that `combine` then reduces."""

    mappings: Mappings
    run: Run = lambda op, axes, block, arguments: op.run(arguments)
    combine: Reduction | None = None


def axis_mappings(op: Op) -> Iterator[AxisMapping]:
    return RULES[op.name].mappings(op) if op.name in RULES else iter(())


def reduction_of(op: Op) -> Reduction:
    combine = RULES[op.name].combine
    assert combine is not None
    return combine


def sum_dtype(dtype: Any) -> Any:
    """Partial sums are kept in float32 at least, or half precision would lose their small terms."""
    return jnp.dtype(jnp.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _elementwise(op: Op) -> Iterator[AxisMapping]:
    """An operand that is broadcast along an axis is read whole."""
    shape = op.outputs[0].shape
    if len(op.outputs) == 1 and all(len(value.shape) in (0, len(shape)) for value in op.inputs):
        for axis, size in enumerate(shape):
            yield {place: axis for place, value in enumerate(op.values) if value.shape[axis : axis + 1] == (size,)}


def _aligned(op: Op, skipped: Collection[int] = ()) -> Iterator[AxisMapping]:
    """The axes, `skipped` aside, along which all arrays have one size."""
    shapes = {place: value.shape for place, value in enumerate(op.values) if value.shape}
    for axis, sizes in enumerate(zip(*shapes.values(), strict=False)):
        if axis not in skipped and len(set(sizes)) == 1:
            yield dict.fromkeys(shapes, axis)


def _named(op: Op, parameter: str) -> tuple[int, ...]:
    axes = op.params.get(parameter, len(op.inputs[0].shape) - 1)
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _along(parameter: str) -> Mappings:
    return lambda op: _aligned(op, _named(op, parameter))


def _dropping(parameter: str) -> Mappings:
    def mappings(op: Op) -> Iterator[AxisMapping]:
        dropped = _named(op, parameter)
        kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in dropped]
        for new, old in enumerate(kept):
            yield {0: old} | dict.fromkeys(range(1, len(op.values)), new)
        if RULES[op.name].combine:
            yield from ({0: axis} for axis in dropped)

    return mappings


def _reduce(op: Op) -> Iterator[AxisMapping]:
    """Its operands are followed by their initial values, which are scalars."""
    count = len(op.outputs)
    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in op.params["dimensions"]]
    for new, old in enumerate(kept):
        yield dict.fromkeys(range(count), old) | dict.fromkeys(range(2 * count, 3 * count), new)


def _stack(op: Op) -> Iterator[AxisMapping]:
    count = len(op.inputs)
    for axis in range(len(op.inputs[0].shape)):
        yield dict.fromkeys(range(count), axis) | {count: axis + (axis >= op.params["axis"])}


def _pad(op: Op) -> Iterator[AxisMapping]:
    return _aligned(op, [axis for axis, widths in enumerate(op.params["padding_config"]) if any(widths)])


def _window(op: Op) -> Iterator[AxisMapping]:
    sizes = zip(op.params["window_dimensions"], op.params["window_strides"], op.params["padding"], strict=True)
    return _aligned(op, [axis for axis, (size, stride, pads) in enumerate(sizes) if size * stride > 1 or any(pads)])


def _matrices(op: Op) -> Iterator[AxisMapping]:
    rank = len(op.inputs[0].shape)
    return _aligned(op, (rank - 2, rank - 1))


def _broadcast(op: Op) -> Iterator[AxisMapping]:
    old, new = op.inputs[0].shape, op.outputs[0].shape
    sources = {to: axis for axis, to in enumerate(op.params["broadcast_dimensions"]) if old[axis] == new[to]}
    return ({0: sources[axis], 1: axis} if axis in sources else {1: axis} for axis in range(len(new)))


def _reshape(op: Op) -> Iterator[AxisMapping]:
    """Two axes with as many entries before them split the array into the same blocks."""

    def starts(shape: tuple[int, ...]) -> dict[int, int]:
        return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}

    old, new = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
    if op.params["dimensions"] is None:
        yield from ({0: old[start], 1: new[start]} for start in old if start in new)


def _dot(op: Op) -> Iterator[AxisMapping]:
    summed, batched = op.params["dimension_numbers"]
    kept = [dict(enumerate(axes)) for axes in zip(*batched, strict=True)]
    for side, operand in enumerate(op.inputs):
        kept += [{side: axis} for axis in range(len(operand.shape)) if axis not in (*summed[side], *batched[side])]
    yield from (mapping | {2: axis} for axis, mapping in enumerate(kept))
    if op.outputs[0].aval.dtype != bool:  # partial results are added, which booleans cannot be
        yield from (dict(enumerate(axes)) for axes in zip(*summed, strict=True))


def _ragged_dot(op: Op) -> Iterator[AxisMapping]:
    """Its operands are the rows, the matrices and the sizes of the groups of rows.

    If the product sums over the rows, as a weight's gradient does, the result starts with an axis for the groups.
    """
    numbers, (rows, _, sizes) = op.params["ragged_dot_dimension_numbers"], op.inputs
    (summed, batched), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    if len(sizes.shape) > 1 or ragged in batched[0] or op.params["group_offset"] is not None:
        return
    kept = [{0: left, 1: right} for left, right in zip(*batched, strict=True)]
    kept += [{0: axis} for axis in range(len(rows.shape)) if axis not in (*summed[0], *batched[0])]
    gone = (*summed[1], *batched[1], *numbers.rhs_group_dimensions)
    kept += [{1: axis} for axis in range(len(op.inputs[1].shape)) if axis not in gone]
    for axis, mapping in enumerate(kept, 1 if ragged in summed[0] else 0):
        yield mapping | {3: axis}
    for left, right in zip(*summed, strict=True):
        yield {0: left, 1: right}


def _convolution(op: Op) -> Iterator[AxisMapping]:
    """Each of its specs starts with the batch axis (a kernel's output features) and the feature axis."""
    image, kernel, result = op.params["dimension_numbers"]
    whole_batch, whole_features = (op.params[name] == 1 for name in ("batch_group_count", "feature_group_count"))
    yield from [{0: image[0], 2: result[0]}] * whole_batch
    yield from [{1: kernel[0], 2: result[1]}] * (whole_batch and whole_features)
    yield from [{0: image[1], 1: kernel[1]}] * whole_features


def _packing(op: Op) -> Iterator[AxisMapping]:
    for axis, size in enumerate(op.inputs[0].shape):
        if axis != op.params["axis"] or size % 8 == 0:
            yield {0: axis, 1: axis}


def _kernel(op: Op) -> Iterator[AxisMapping]:
    """All axes but the last two are batch axes, along which an operand may be broadcast."""
    for axis in range(len(op.outputs[0].shape) - 2):
        size = max(value.shape[axis] for value in op.values)
        if size > 1 and all(value.shape[axis] == size for value in op.outputs):
            yield {place: axis for place, value in enumerate(op.values) if value.shape[axis] == size}


def _cudnn(op: Op) -> Iterator[AxisMapping]:
    """The batch comes first in all its arrays. It has empty ones for what is not given, and a mask may be shared."""
    size = op.inputs[0].shape[0]
    if all(value.shape[0] == size for value in op.outputs):
        yield {place: 0 for place, value in enumerate(op.values) if value.shape[:1] == (size,)}


def _barrier(op: Op) -> Iterator[AxisMapping]:
    """Operands of one shape are sliced together, or the rest of them would enter the loop whole."""
    for shape in dict.fromkeys(value.shape for value in op.inputs):
        places = [place for place, value in enumerate(op.values) if value.shape == shape]
        yield from (dict.fromkeys(places, axis) for axis in range(len(shape)))


def _transfer(op: Op) -> Iterator[AxisMapping]:
    """Between the host's memory and the device's. So offloaded state visits the device one layer at a time."""
    if len(op.inputs) == 1 and isinstance(op.params["devices"][0], jax.memory.Space):
        yield from _aligned(op)


def _resizing(parameter: str) -> Run:
    """For a primitive with a parameter that has the size of each of the result's axes."""

    def run(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
        return op.run(arguments, **{parameter: block.shape(op.params[parameter], axes[len(op.inputs)])})

    return run


def _run_sum(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    return op.run(arguments if 1 in axes else [arguments[0].astype(sum_dtype(arguments[0].dtype))])


def _run_product(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    if len(op.inputs) in axes:
        return op.run(arguments)
    return op.run(arguments, preferred_element_type=sum_dtype(op.outputs[0].aval.dtype))


def _run_ragged_dot(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    """In a block of the rows, each group has only those of its rows that lie in the block."""
    (rows, matrices, sizes), (ragged,) = arguments, op.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
    if axes.get(0) == ragged:
        positions = block.to_whole(jnp.arange(rows.shape[ragged], dtype=jnp.int32), op.inputs[0].shape[ragged])
        ends = jnp.sum(positions[:, None] < jnp.cumsum(sizes, dtype=jnp.int32)[None], 0, dtype=sizes.dtype)
        sizes = jnp.diff(ends, prepend=jnp.zeros_like(ends[:1]))
    return _run_product(op, axes, block, [rows, matrices, sizes])


def _run_scatter(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    """A block of the updates gives a partial sum. The table's own entries count with the first block."""
    if 0 in axes:
        return indexing_rules.run_scatter(op, axes, block, arguments)
    (table, indices, updates), dtype = arguments, sum_dtype(op.inputs[0].aval.dtype)
    table = jnp.where(block.start == 0, table, jnp.zeros_like(table)).astype(dtype)
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    with op.source():
        return [lax.scatter_add(table, indices, updates.astype(dtype), numbers, mode=mode)]


def _run_constraint(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    sharding, axis = op.params["sharding"], axes[0]
    if block.shards == 1 and any(sharding.spec[axis : axis + 1]):  # the block is too short to split
        sharding = sharding.update(spec=jax.P(*sharding.spec[:axis], None, *sharding.spec[axis + 1 :]))
    return op.run(arguments, sharding=sharding)


RULES: dict[str, AxisRule] = {
    **dict.fromkeys(ELEMENTWISE, AxisRule(_elementwise)),
    **dict.fromkeys(["argmax", "argmin"], AxisRule(_dropping("axes"))),
    **dict.fromkeys(
        ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k"], AxisRule(_along("axis"))
    ),
    **dict.fromkeys(["bitcast_convert_type", "dynamic_update_slice", "threefry2x32", "tile"], AxisRule(_aligned)),
    **dict.fromkeys(["adafactor_statistics", "cholesky", "eigh", "qr", "svd", "triangular_solve"], AxisRule(_matrices)),
    **dict.fromkeys(
        ["reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add"], AxisRule(_window)
    ),
    **dict.fromkeys(indexing_rules.SCATTERS, AxisRule(indexing_rules.scatter_mappings, _run_scatter, _SUM)),
    DECIDED_BITS: AxisRule(_packing),
    **dict.fromkeys(CUDNN, AxisRule(_cudnn)),
    KERNEL: AxisRule(_kernel),
    "broadcast_in_dim": AxisRule(_broadcast, _resizing("shape")),
    "concatenate": AxisRule(_along("dimension")),
    "conv_general_dilated": AxisRule(_convolution, _run_product, _SUM),
    "device_put": AxisRule(_transfer),
    "dot_general": AxisRule(_dot, _run_product, _SUM),
    "dynamic_slice": AxisRule(_aligned, _resizing("slice_sizes")),
    "gather": AxisRule(indexing_rules.gather_mappings, indexing_rules.run_gather, _SUM),
    "iota": AxisRule(_aligned, indexing_rules.run_iota),
    "optimization_barrier": AxisRule(_barrier),
    "pad": AxisRule(_pad),
    "ragged_dot_general": AxisRule(_ragged_dot, _run_ragged_dot, _SUM),
    "random_bits": AxisRule(indexing_rules.random_mappings, indexing_rules.run_random),
    "reduce": AxisRule(_reduce),
    "reduce_and": AxisRule(_dropping("axes"), combine=Reduction(lax.reduce_and, lax.bitwise_and)),
    "reduce_max": AxisRule(_dropping("axes"), combine=Reduction(lax.reduce_max, lax.max)),
    "reduce_min": AxisRule(_dropping("axes"), combine=Reduction(lax.reduce_min, lax.min)),
    "reduce_or": AxisRule(_dropping("axes"), combine=Reduction(lax.reduce_or, lax.bitwise_or)),
    "reduce_prod": AxisRule(_dropping("axes"), combine=Reduction(lax.reduce_prod, lax.mul)),
    "reduce_sum": AxisRule(_dropping("axes"), _run_sum, _SUM),
    "reshape": AxisRule(_reshape, _resizing("new_sizes")),
    "rev": AxisRule(_along("dimensions")),
    "sharding_constraint": AxisRule(
        lambda op: _aligned(op) if hasattr(op.params["sharding"], "spec") else iter(()), _run_constraint
    ),
    "slice": AxisRule(_aligned, _resizing("limit_indices")),
    "sort": AxisRule(_along("dimension")),
    "squeeze": AxisRule(_dropping("dimensions")),
    "stack": AxisRule(_stack),
    "transpose": AxisRule(lambda op: ({0: old, 1: new} for new, old in enumerate(op.params["permutation"]))),
    "unstack": AxisRule(_dropping("axis")),
}
