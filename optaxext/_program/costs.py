"""What a program costs: arithmetic, and an estimate of memory. Only a compiler's figure is exact."""

import math
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax

from optaxext._program import calls, versions
from optaxext._program.axis_rules import COPIES, ELEMENTWISE, RULES
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import MARK
from optaxext._program.slicing import explicit_shards

_ALIASING = (COPIES - {"convert_element_type"}) | {"fence", "optimization_barrier", "xla_metadata_value", MARK}
_VIEWS = _ALIASING - {"fence", "optimization_barrier"}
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
    return value.nbytes // (
        auto_devices(value) * math.prod(explicit_shards(value, at) for at in range(len(value.shape)))
    )


def product_flops(op: Op) -> int:
    """Of the matrix products and convolutions in `op`."""
    if op.name == "dot_general":
        summed = op.params["dimension_numbers"][0][0]
        return 2 * op.outputs[0].size * math.prod(op.inputs[0].shape[axis] for axis in summed)
    if op.name == "conv_general_dilated":
        kernel, features = op.inputs[1], op.params["dimension_numbers"].rhs_spec[0]
        return 2 * op.outputs[0].size * kernel.size // max(1, kernel.shape[features])
    if op.name == calls.KERNEL:
        return int(op.params["function"].flops([value.shape for value in op.inputs]))
    return int(_cost_inside(op, product_flops))


def flops_per_byte(op: Op) -> int:
    """The arithmetic that takes as long as moving one byte. Products run faster in half precision."""
    return 128 if op.inputs[0].aval.dtype.itemsize < 4 else 16


def product_work(op: Op) -> float:
    """`product_flops` with their memory traffic, which is what makes small tiles slow."""
    if op.name == calls.TILES:
        return float(op.params["product_work"])
    if op.name in calls.PRODUCTS:
        return product_flops(op) + flops_per_byte(op) * sum(value.nbytes for value in op.values)
    return _cost_inside(op, product_work)


def _cost_inside(op: Op, cost: Callable[[Op], float]) -> float:
    """A `while` counts one trip, and a branch its costliest side."""
    inside = max((sum(map(cost, program.ops)) for program in calls.programs(op)), default=0)
    return inside * int(op.params["length"] if op.name == "scan" else 1)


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
    kept = [at for at, value in enumerate(graph.results) if value not in transient]
    free = [at for at, value in enumerate(graph.results) if value in in_place]
    graph = graph.expanded(_inlined)
    lasting, costless = {graph.results[at] for at in kept}, {graph.results[at] for at in free}
    fleeting = set(graph.results) - lasting
    fused: set[Value] = set()  # what its readers compute in passing
    for op in reversed(graph.ops):
        for value in op.outputs if op.name in _FUSING else ():
            users = graph.users.get(value, ())
            if users and value not in lasting and all(_fuses(user, fused) for user in users):
                fused.add(value)
        if op.name in COPIES or op.name == "add_any":
            fleeting.update(op.inputs if op.outputs[0] in fleeting else ())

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
    peak, total = Peak(), 0
    for position, op in enumerate(graph.ops):
        new = [value for value in op.outputs if value in last]
        live |= dict.fromkeys(new, graph)
        total += sum(map(device_bytes, new))
        inside = _peak_inside(op, fleeting)
        if total + inside.nbytes > peak.nbytes:
            peak = Peak(total + inside.nbytes, (*live.items(), *inside.arrays))
        for value in endings.get(position, ()):
            total -= device_bytes(value)
            del live[value]
    return peak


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
    if op.name in _ALIASING or op.name in ("dynamic_update_slice", "fill", "scatter-add"):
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
