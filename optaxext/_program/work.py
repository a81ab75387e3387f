"""How much of each of a device's resources a program uses. `_plan/prices.py` turns that into seconds.

It takes XLA to fuse elementwise work into its reader, and to copy what a scan reads from its stacks or writes to them.
A `while` counts one iteration, and a branch its costliest side.
"""

import weakref
from collections.abc import Collection, Iterable
from typing import NamedTuple

import jax

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES
from optaxext._program.costs import ALIASING, device_bytes, find_fused, product_flops, without_calls
from optaxext._program.graph import Graph, Op, Value

# Arithmetic instructions for each entry of the result. Other primitives count as one.
_INSTRUCTIONS = {
    **dict.fromkeys(["div", "rsqrt", "sqrt"], 4),
    **dict.fromkeys(["erf", "erfc", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh"], 16),
    **dict.fromkeys(["cos", "erf_inv", "pow", "sin"], 32),
    **dict.fromkeys(["random_bits", "sort", "threefry2x32", "top_k"], 128),
    **dict.fromkeys(["broadcast_in_dim", "concatenate", "dynamic_slice", "slice", "split"], 0),
}
_READS_A_PART = frozenset({"dynamic_slice", "gather", "slice"})
_WRITES_A_PART = frozenset({"dynamic_update_slice", "scatter", "scatter-add"})
_COLLECTIVES = ("all_gather", "all_to_all", "pmax", "pmin", "ppermute", "psum", "reduce_scatter")


class Work(NamedTuple):
    """Amounts on one device. A device's rates have the same fields, in amounts a second.

    Attributes:
        half_flops: Of matrix products in half precision.
        single_flops: Of other matrix products.
        convolution_flops: Of convolutions, counted twice unless they are in half precision.
        kernel_flops: Of a vendor's attention kernel.
        block_flops: Of attention by blocks.
        instructions: Of all other arithmetic.
        moved_bytes: Read from the device's memory or written to it.
        host_bytes: Sent to the host's memory or fetched from it.
        exchanged_bytes: Sent to other devices by the program's own collectives.
        gathered_bytes: Sent to other devices for the sake of products, if the weights are split between them.
        launches: The number of kernels that run.
    """

    half_flops: float = 0
    single_flops: float = 0
    convolution_flops: float = 0
    kernel_flops: float = 0
    block_flops: float = 0
    instructions: float = 0
    moved_bytes: float = 0
    host_bytes: float = 0
    exchanged_bytes: float = 0
    gathered_bytes: float = 0
    launches: float = 0

    def times(self, count: float) -> "Work":
        return Work(*(amount * count for amount in self))


_known: weakref.WeakKeyDictionary[Graph, Work] = weakref.WeakKeyDictionary()


def total_work(parts: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


def graph_work(graph: Graph) -> Work:
    if graph not in _known:
        _known[graph] = total_work(work_by_op(without_calls(graph)).values())
    return _known[graph]


def work_by_op(graph: Graph) -> dict[Op, Work]:
    """For a graph whose calls have been inlined."""
    fused = find_fused(graph, set(graph.results))
    in_passing: set[Value] = set()  # without the views of stored arrays, which their readers still have to fetch
    works = {}
    for op in graph.ops:
        if op.name in ALIASING and not _is_stored_transpose(graph, op, fused):
            in_passing.update(new for old, new in zip(op.inputs, op.outputs, strict=False) if old in in_passing)
            works[op] = Work()
            continue
        in_passing.update(value for value in op.outputs if value in fused)
        works[op] = _op_work(op, in_passing)
    return works


def _is_stored_transpose(graph: Graph, op: Op, fused: Collection[Value]) -> bool:
    """A product reads a transposed matrix where it lies, and writes one too."""
    if op.name != "transpose" or op.outputs[0] in fused:
        return False
    return len(op.outputs[0].shape) > 2 and op.outputs[0] in graph.users


def _op_work(op: Op, in_passing: Collection[Value]) -> Work:
    if op.name == calls.TILES:
        return _tiles_work(op)
    if op.name in calls.PRODUCTS:
        return _product_work(op)
    if calls.programs(op):
        return _work_inside(op)
    if op.name == "device_put":
        crossing = [new for old, new in zip(op.inputs, op.outputs, strict=True) if _is_on_host(old) != _is_on_host(new)]
        return Work(host_bytes=sum(max(map(device_bytes, op.values)) for _ in crossing))
    if op.name.startswith(_COLLECTIVES):
        return Work(exchanged_bytes=max(map(device_bytes, op.values), default=0), launches=1)
    if op.name == "wait" or not op.outputs:
        return Work()

    read, written = op.inputs, op.outputs
    if op.name in _READS_A_PART:
        read = op.outputs
    elif op.name in _WRITES_A_PART:
        read = written = (max(op.inputs[1:], key=device_bytes),)
    is_stored = op.outputs[0] not in in_passing
    moved = sum(device_bytes(value) for value in (*read, *written) if value not in in_passing)
    entries = max(_device_entries(value) for value in (*read, *written))
    weight = 0 if op.name in COPIES else _INSTRUCTIONS.get(op.name, 1)
    return Work(instructions=weight * entries, moved_bytes=moved, launches=float(is_stored and entries > 1))


def _product_work(op: Op) -> Work:
    """Between devices, a product needs at least its smallest array gathered or summed."""
    arrays = [value for value in op.values if value.size]
    devices = max((value.nbytes / max(1, device_bytes(value)) for value in arrays), default=1)
    flops, moved = product_flops(op) / devices, sum(map(device_bytes, arrays))
    if op.name == calls.KERNEL:
        return Work(block_flops=flops, moved_bytes=moved, launches=1)
    if op.name in calls.CUDNN:
        return Work(kernel_flops=flops, launches=1)
    gathered = min((value.nbytes for value in arrays), default=0) * (1 - 1 / devices)
    work = Work(moved_bytes=moved, gathered_bytes=gathered, launches=1)
    is_half = op.inputs[0].aval.dtype.itemsize < 4
    if op.name == "conv_general_dilated":
        return work._replace(convolution_flops=flops if is_half else 2 * flops)
    return work._replace(half_flops=flops) if is_half else work._replace(single_flops=flops)


def _tiles_work(op: Op) -> Work:
    """Each tile adds to the sums, which it has to read and write whole."""
    tile, count = op.params["tile"], op.params["count"]
    sums = sum(
        2 * device_bytes(share)
        for share, whole in zip(tile.results, op.outputs, strict=True)
        if share.shape == whole.shape
    )
    parts = sum(2 * device_bytes(value) for value in (*tile.inputs, *tile.results) if _is_part(value, op))
    return total_work([graph_work(tile), Work(moved_bytes=sums + parts, launches=len(op.outputs))]).times(count)


def _is_part(value: Value, loop: Op) -> bool:
    return all(value.shape != whole.shape for whole in loop.values)


def _work_inside(op: Op) -> Work:
    if calls.runs_at_most_once(op):  # such a loop holds what seldom runs
        return Work(launches=1)
    inside = max(map(graph_work, calls.programs(op)), key=lambda work: (sum(work[:5]), work.moved_bytes))
    if op.name != "scan":
        return inside
    stacks = (*calls.scanned_inputs(op), *calls.stacked_outputs(op))
    copies = Work(moved_bytes=2 * sum(map(device_bytes, stacks)))
    return total_work([inside.times(op.params["length"]), copies])


def _is_on_host(value: Value) -> bool:
    return bool(value.aval.memory_space != jax.memory.Space.Device)


def _device_entries(value: Value) -> float:
    return value.size * device_bytes(value) / value.nbytes if value.nbytes else 0
