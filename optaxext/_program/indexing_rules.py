"""The axis rules of primitives whose results depend on positions: gathers, scatters, counters and random bits."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p

from optaxext._program.blocks import Block
from optaxext._program.graph import Op

AxisMapping = dict[int, int]

SCATTERS = ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub")

_DROPPING = lax.GatherScatterMode.FILL_OR_DROP


def gather_mappings(op: Op) -> Iterator[AxisMapping]:
    """Each index is looked up alone. A block of an indexed axis gives the entries that it has, and zeros elsewhere."""
    numbers, (table, _), sizes = op.params["dimension_numbers"], op.inputs, op.params["slice_sizes"]
    batches = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    looked_up = [axis for axis in range(len(op.outputs[0].shape)) if axis not in numbers.offset_dims]
    for axis, to in enumerate(looked_up):
        yield {1: axis, 2: to} | ({0: batches[axis]} if axis in batches else {})
    for axis, to in gather_windows(op).items():
        if sizes[axis] == table.shape[axis]:
            yield {0: axis, 2: to}
    if jnp.issubdtype(table.aval.dtype, jnp.number):
        yield from ({0: axis} for axis in numbers.start_index_map if sizes[axis] == 1 < table.shape[axis])


def gather_windows(op: Op) -> AxisMapping:
    """For each axis of the table that the result keeps, its axis in the result."""
    numbers = op.params["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in gone]
    return dict(zip(kept, numbers.offset_dims, strict=True))


def run_gather(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    (table, indices), sizes, indexed = (
        arguments,
        op.params["slice_sizes"],
        op.params["dimension_numbers"].start_index_map,
    )
    if 1 in axes:
        return op.run(arguments)
    if 2 in axes:
        return op.run(arguments, slice_sizes=block.shape(sizes, axes[0]))
    indices = widened(indices)
    local = _localized(op, indices, indexed, sizes, axes[0], block)
    (found,) = op.run([table, local], mode=_DROPPING, fill_value=0, indices_are_sorted=False, unique_indices=False)
    if op.params["mode"] == _DROPPING:  # what lies outside the table is filled in once
        along = indices[..., indexed.index(axes[0])]
        outside = jnp.where((along < 0) | (along >= op.inputs[0].shape[axes[0]]), table.shape[axes[0]], 0)
        probes = local.at[..., indexed.index(axes[0])].set(outside)
        (filled,) = op.run([jnp.zeros_like(table), probes], indices_are_sorted=False, unique_indices=False)
        found += jnp.where(block.start == 0, filled, jnp.zeros_like(filled))
    return [found]


def scatter_mappings(op: Op) -> Iterator[AxisMapping]:
    """A block of an indexed axis takes the updates that fall inside it."""
    numbers, (table, _, updates) = op.params["dimension_numbers"], op.inputs
    scattered = [axis for axis in range(len(updates.shape)) if axis not in numbers.update_window_dims]
    for axis, index_axis in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        yield {0: axis, 1: index_axis, 2: scattered[index_axis], 3: axis}
    for axis, (source, size) in enumerate(scatter_windows(op)):
        if source is not None and size == table.shape[axis]:
            yield {0: axis, 2: source, 3: axis}
        elif size == 1 and axis in numbers.scatter_dims_to_operand_dims:
            yield {0: axis, 3: axis}
    # Each block of the updates then gives a whole table, which only pays if the table is the smaller.
    if op.name == "scatter-add" and table.aval.dtype != bool and table.size < updates.size:
        for index_axis, axis in enumerate(scattered):
            if index_axis not in numbers.scatter_indices_batching_dims:
                yield {1: index_axis, 2: axis}


def run_scatter(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    if 2 in axes:
        return op.run(arguments)
    (table, indices, updates), indexed = arguments, op.params["dimension_numbers"].scatter_dims_to_operand_dims
    local = _localized(op, widened(indices), indexed, [size for _, size in scatter_windows(op)], axes[0], block)
    return op.run([table, local, updates], mode=_DROPPING, indices_are_sorted=False, unique_indices=False)


def scatter_windows(op: Op) -> list[tuple[int | None, int]]:
    """For each axis of the operand: the axis of the updates that spans it, and how many entries one update covers."""
    numbers, (table, _, updates) = op.params["dimension_numbers"], op.inputs
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sources = iter(numbers.update_window_dims)
    spans = [None if axis in gone else next(sources) for axis in range(len(table.shape))]
    return [(source, 1 if source is None else updates.shape[source]) for source in spans]


def widened(indices: Any) -> Any:
    """Gives indices a signed type that holds the table's size. One that is too large for it stays out of bounds."""
    dtype = jnp.dtype(jnp.int64 if indices.dtype.itemsize > 4 else jnp.int32)
    if jnp.iinfo(indices.dtype).max > jnp.iinfo(dtype).max:
        indices = jnp.minimum(indices, indices.dtype.type(jnp.iinfo(dtype).max))
    return indices.astype(dtype)


def _localized(op: Op, indices: Any, indexed: Sequence[int], sizes: Sequence[int], axis: int, block: Block) -> Any:
    """Index vectors into a block, for a mode that drops what is out of bounds."""
    shape = op.inputs[0].shape
    parts = [indices[..., at : at + 1] for at in range(len(indexed))]
    is_clamped = op.params["mode"] == lax.GatherScatterMode.CLIP or (
        op.name == "gather" and op.params["mode"] != _DROPPING
    )
    if is_clamped:
        parts = [jnp.clip(part, 0, shape[at] - sizes[at]) for part, at in zip(parts, indexed, strict=True)]
    parts = [block.to_local(part, shape[axis]) if at == axis else part for part, at in zip(parts, indexed, strict=True)]
    return jnp.concatenate(parts, -1)


def run_iota(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    whole, axis = op.outputs[0].shape, axes[0]
    if op.params["dimension"] != axis:
        return op.run(arguments, shape=block.shape(whole, axis))
    (local,) = op.run(arguments, shape=block.shape(whole, axis), dtype=jnp.dtype(jnp.int32))
    return [block.to_whole(local, whole[axis]).astype(op.params["dtype"])]


def random_mappings(op: Op) -> Iterator[AxisMapping]:
    """Partitionable Threefry hashes the key with each number's position. Other generators stay whole."""
    keys, bits = op.inputs[0], op.outputs[0]
    with op.context():
        is_hash = keys.aval.dtype == jax.random.key_dtype("threefry2x32") and jax.threefry_partitionable.value
    if is_hash and op.params.get("num_streams", 1) == 1 and op.params["bit_width"] <= 32 and bits.size <= 2**32:
        yield from ({0: axis, 1: axis} for axis in range(len(keys.shape)))
        yield from ({1: axis} for axis in range(len(keys.shape), len(bits.shape)))


def run_random(op: Op, axes: AxisMapping, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    if 0 in axes:
        return op.run(arguments)
    whole, batch = op.outputs[0], len(op.inputs[0].shape)
    shape, spec = block.shape(whole.shape, axes[1]), whole.aval.sharding.spec
    sharding = spec if any(spec) else None
    position = jnp.zeros(shape, jnp.uint32, out_sharding=sharding)
    for axis in range(batch, len(shape)):
        along = lax.broadcasted_iota(jnp.uint32, shape, axis, out_sharding=sharding)
        along = block.to_whole(along, whole.shape[axis]) if axis == axes[1] else along
        position = position * jnp.uint32(whole.shape[axis]) + along
    key, zeros = jax.random.key_data(arguments[0]), jnp.zeros_like(position)
    halves = [zeros + jnp.expand_dims(key[..., half], range(batch, len(shape))) for half in (0, 1)]
    high, low = threefry2x32_p.bind(*halves, zeros + 0 * halves[0], position + 0 * halves[0])
    return [(high ^ low).astype(whole.aval.dtype)]
