"""What a program costs: arithmetic, and an estimate of memory. Only a compiler's figure is exact."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from optaxext._program import calls, versions
from optaxext._program.axis_rules import COPIES, ELEMENTWISE, RULES
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import MARK
from optaxext._program.slicing import explicit_shards

ALIASING = (COPIES - {"convert_element_type"}) | {"fence", "optimization_barrier", "xla_metadata_value", MARK}
_VIEWS = ALIASING - {"fence", "optimization_barrier"}
_EXPANDING = {"broadcast_in_dim", "iota", "pad", "random_bits", "threefry2x32"}
_FUSING = ELEMENTWISE | COPIES | _EXPANDING | {"bitcast_convert_type", "dynamic_slice", "slice", "split"}


class Peak(NamedTuple):
    """The temporaries at their largest, each with the program that makes it."""

    nbytes: int = 0
    arrays: tuple[tuple[Value, Graph], ...] = ()


def auto_devices(value: Value) -> int:
    """The number of devices between which the compiler may split `value` as it likes."""
    mesh = value.aval.sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def device_bytes(value: Value) -> int:
    """One device's share, if the compiler splits it along every Auto axis of the mesh."""
    if not value.shape or not hasattr(value.aval, "sharding"):
        return value.nbytes
    if value.aval.memory_space != jax.memory.Space.Device:
        return 0
    shards = auto_devices(value)
    if not value.aval.sharding.mesh.empty:
        shards *= math.prod(explicit_shards(value, at) for at in range(len(value.shape)))
    return value.nbytes // shards


def product_flops(op: Op) -> int:
    """Of the matrix products and convolutions in `op`."""
    if op.name == "dot_general":
        summed = op.params["dimension_numbers"][0][0]
        return 2 * op.outputs[0].size * math.prod(op.inputs[0].shape[axis] for axis in summed)
    if op.name == "conv_general_dilated":
        kernel, features = op.inputs[1], op.params["dimension_numbers"].rhs_spec[0]
        return 2 * op.outputs[0].size * kernel.size // max(1, kernel.shape[features])
    if op.name == "ragged_dot_general":  # each row meets one group's matrix
        numbers = op.params["ragged_dot_dimension_numbers"]
        summed, batched = numbers.dot_dimension_numbers
        shared = {*summed[1], *batched[1], *numbers.rhs_group_dimensions}
        columns = [size for axis, size in enumerate(op.inputs[1].shape) if axis not in shared]
        return 2 * op.inputs[0].size * math.prod(columns)
    if op.name == calls.KERNEL:
        return int(op.params["function"].flops([value.shape for value in op.inputs]))
    if op.name in calls.CUDNN:  # two products forward and five backward, of which a causal mask hides half
        products = 2 if op.name == calls.CUDNN[0] else 5
        flops = 2 * products * op.inputs[0].size * op.inputs[1].shape[1]
        return flops // 2 if "CAUSAL" in str(op.params["mask_type"]) else flops
    # A `while` counts one iteration, and a branch its costliest side.
    inside = max((sum(map(product_flops, program.ops)) for program in calls.programs(op)), default=0)
    return inside * int(op.params["length"] if op.name == "scan" else 1)


def flops_per_byte(op: Op) -> int:
    """The arithmetic that takes as long as moving one byte. Products run faster in half precision."""
    return 128 if op.inputs[0].aval.dtype.itemsize < 4 else 16


def compiled_bytes(compiled: Any, closed: Any = None) -> int:
    """The compiler's peak on one device, with its code and the arrays that the `closed` jaxpr holds."""
    use = compiled.memory_analysis()
    if use is None:
        raise ValueError("This back end gives no memory figures. Measure the use, and pass it to a BatchSizer.")
    buffers = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return int(buffers + use.generated_code_size_in_bytes) + (0 if closed is None else constant_bytes(closed))


def lowered_bytes(lower: Callable[[], Any], closed: Any = None) -> float:
    """Compiles a program and returns its peak, or infinity if it could not run whatever the device had free."""
    try:
        compiled = lower().compile()
    except jax.errors.JaxRuntimeError as error:
        # An accelerator's compiler refuses a program that its device cannot hold.
        if "RESOURCE_EXHAUSTED" in str(error):
            return math.inf
        raise
    compiled = getattr(compiled, "compiled", compiled)  # Equinox wraps JAX's
    peak = compiled_bytes(compiled, closed)
    return math.inf if _exceeds_pinned_memory(compiled.memory_analysis()) else peak


def _exceeds_pinned_memory(use: Any) -> bool:
    """XLA pins at most 64 GiB of host memory for a GPU, unless its environment variable allows another amount."""
    arrays = use.host_argument_size_in_bytes + use.host_output_size_in_bytes - use.host_alias_size_in_bytes
    if not (needed := arrays + use.host_temp_size_in_bytes) or jax.default_backend() != "gpu":
        return False
    return bool(needed > int(os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "64")) * 2**30)


def traced_bytes(traced: Any) -> float:
    return lowered_bytes(traced.lower, traced.jaxpr)


def constant_bytes(closed: Any) -> int:
    graph = Graph.of(versions.without_dead_code(closed))
    read = (value for op in graph.ops for each in calls.nested_ops(op) for value in each.inputs)
    sizes = {id(value.constant): value.nbytes for value in read if value.constant is not None and value.size > 1}
    return sum(sizes.values()) if versions.embeds_constants() else 0


def estimate_peak(graph: Graph, transient: Collection[Value] = (), in_place: Collection[Value] = ()) -> Peak:
    """Runs the ops in order, and takes it that XLA fuses elementwise work into its reader.

    Args:
        graph: A program. Its inputs cost nothing.
        transient: Results that are used up where they are made, layer by layer if a scan makes them.
        in_place: Results that overwrite an input.
    """
    peak = Peak()
    for total, live, inside in _held_at_each_op(graph, transient, in_place):
        if total + inside.nbytes > peak.nbytes:
            peak = Peak(total + inside.nbytes, (*live.items(), *inside.arrays))
    return peak


def memory_profile(graph: Graph, transient: Collection[Value]) -> list[int]:
    """The temporaries while each op runs, as in `estimate_peak`, for a graph that is `without_calls`."""
    return [total + inside.nbytes for total, _, inside in _held_at_each_op(graph, transient, ())]


def without_calls(graph: Graph) -> Graph:
    return graph.expanded(_inlined)


def find_fused(graph: Graph, stored: Collection[Value]) -> set[Value]:
    """The values that their readers compute in passing, if the `stored` ones have to exist."""
    fused: set[Value] = set()
    for op in reversed(graph.ops):
        for value in op.outputs if op.name in _FUSING else ():
            users = graph.users.get(value, ())
            if op.name == "convert_element_type" and value.nbytes > op.inputs[0].nbytes:
                users = [user for user in users if user.name != "gather"] or users  # a lookup can widen what it finds
            if users and value not in stored and all(_fuses(user, fused) for user in users):
                fused.add(value)
    return fused


def _held_at_each_op(
    graph: Graph, transient: Collection[Value], in_place: Collection[Value]
) -> Iterator[tuple[int, dict[Value, Graph], Peak]]:
    """Yields the bytes that are alive, the arrays that take them, and the peak inside the op."""
    kept = [at for at, value in enumerate(graph.results) if value not in transient]
    free = [at for at, value in enumerate(graph.results) if value in in_place]
    graph = without_calls(graph)
    lasting, costless = {graph.results[at] for at in kept}, {graph.results[at] for at in free}
    fleeting, fused = set(graph.results) - lasting, find_fused(graph, lasting)
    for op in reversed(graph.ops):
        if (op.name in COPIES or op.name == "add_any") and op.outputs[0] in fleeting:
            fleeting.update(op.inputs)

    storage: dict[Value, frozenset[Value]] = {}  # the buffers that a value occupies, or is computed from on the fly
    last: dict[Value, int] = {}
    for position, op in enumerate(graph.ops):
        read = [storage.get(value, frozenset()) for value in op.inputs]
        last |= dict.fromkeys(frozenset().union(*read), position)
        for at, value in enumerate(op.outputs):
            if (source := _overwritten(op, at)) is not None:
                storage[value] = read[source]
            elif value in fused:
                storage[value] = frozenset().union(*read)
            elif value not in costless and not (
                op.name == "scan" and value in fleeting and value in calls.stacked_outputs(op)
            ):
                storage[value], last[value] = frozenset([value]), position
    last |= {buffer: len(graph.ops) for value in lasting for buffer in storage.get(value, ())}

    endings: dict[int, list[Value]] = {}
    for value, position in last.items():
        endings.setdefault(position, []).append(value)
    live: dict[Value, Graph] = {}
    total = 0
    for position, op in enumerate(graph.ops):
        new = [value for value in op.outputs if value in last]
        live |= dict.fromkeys(new, graph)
        total += sum(map(device_bytes, new))
        yield total, live, _peak_inside(op, fleeting)
        for value in endings.get(position, ()):
            total -= device_bytes(value)
            del live[value]


def _inlined(op: Op) -> Graph | None:
    if op.params.get("branches_platforms"):  # the last one is the default
        return calls.programs(op)[-1].applied(op.inputs[1:])
    return calls.inlined(op)


def _fuses(op: Op, fused: Collection[Value]) -> bool:
    if op.name in _VIEWS:
        return op.outputs[0] in fused
    is_reduction = op.name in RULES and op.name.startswith(("reduce", "arg"))
    return is_reduction or op.name == "dynamic_update_slice" or op.name in _FUSING


def _overwritten(op: Op, at: int) -> int | None:
    """The operand whose buffer result number `at` has."""
    if op.name in ALIASING or op.name in ("dynamic_update_slice", "fill", "scatter-add", "wait"):
        return at
    if op.name == "scan" and at < calls.scan_parts(op)[1]:
        return calls.scan_parts(op)[0] + at
    return len(op.inputs) - len(op.outputs) + at if op.name == "while" else None


def _peak_inside(op: Op, fleeting: Collection[Value]) -> Peak:
    def peaks() -> Iterable[Peak]:
        for program in calls.programs(op):
            pairs = list(zip(op.outputs, program.results, strict=False))
            shared = [inner for outer, inner in pairs if inner.shape == outer.shape]
            yield estimate_peak(
                program, [inner for outer, inner in pairs if outer in fleeting and _is_stack(program, inner)], shared
            )

    if op.name == calls.TILES:
        return Peak(op.params["held_bytes"])
    if op.name == calls.KERNEL:
        return Peak(op.params["function"].held_bytes([value.shape for value in op.inputs]))
    return max(peaks(), key=lambda peak: peak.nbytes, default=Peak())


def _is_stack(program: Graph, value: Value) -> bool:
    return any(op.name == "scan" or calls.is_call(op) for op in filter(None, [program.producers.get(value)]))
