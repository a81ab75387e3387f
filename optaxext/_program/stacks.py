"""Which leaves are stacks of layers, and how the model takes the layers from them."""

import dataclasses
import enum
from collections.abc import Collection, Iterable, Iterator, Mapping

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES, ELEMENTWISE
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.layers import find_activations
from optaxext._program.marks import Label
from optaxext._program.slicing import slicing_into

_REARRANGING = ELEMENTWISE | COPIES | {"concatenate", "dynamic_slice", "pad", "rev", "slice", "split", "unstack"}


class Access(enum.Enum):
    SCANNED = enum.auto()
    REARRANGED = enum.auto()  # scanned, after its layers were sliced, joined or reordered
    INDEXED = enum.auto()  # as in `stack[i]`


@dataclasses.dataclass(frozen=True)
class Stack:
    """A leaf that holds several layers along an `axis`.

    `hidden_in` names the primitive around the loop over the layers, if there is one. No update can go there.
    """

    layers: int
    axis: int
    access: Access = Access.SCANNED
    hidden_in: str | None = None


def find_stacks(graph: Graph, params: Mapping[str, Value], data: Collection[Value]) -> dict[str, Stack]:
    """The stacks among `params`, as the ops of `graph` read them. Calls must have been inlined."""
    activations = find_activations(graph, data)
    found = _read_by_loops(graph, set(data), activations)
    indexed = _indexed(graph, params.values(), activations)
    return {leaf: stack for leaf, value in params.items() if (stack := indexed.get(value) or found.get(value))}


def _read_by_loops(graph: Graph, data: set[Value], activations: set[Value]) -> dict[Value, Stack]:
    """Follows what each loop scans back to where it comes from."""
    found: dict[Value, Stack] = {}
    varying = graph.descendants(data)

    def add(pairs: Iterable[tuple[Value, Stack]]) -> None:
        for value, stack in pairs:
            is_worse = stack.hidden_in or stack.access is not Access.SCANNED
            if value not in activations and (value not in found or is_worse):
                found[value] = stack

    for op in reversed(graph.ops):
        for value in op.outputs:
            if value in found:
                add(_traced_back(op, value, found[value]))
        if _loops_over_tiles(graph, op):
            continue
        add(_read_inside(op, varying, activations))
        if op.name == "scan" and op.params["length"] > 1:
            add((value, Stack(op.params["length"], 0)) for value in calls.scanned_inputs(op))
    return found


def _loops_over_tiles(graph: Graph, op: Op) -> bool:
    """Such a loop takes blocks of any array by index, and none of them is a layer."""
    makers = [graph.producers.get(value) for value in op.inputs] if op.name == "scan" else []
    return any(maker is not None and maker.label is Label.TILE_STARTS for maker in makers)


def _traced_back(op: Op, value: Value, stack: Stack) -> Iterator[tuple[Value, Stack]]:
    """Yields the operands of `op` that hold the layers of its result `value`."""
    if op.name == "fence":
        yield op.inputs[op.outputs.index(value)], stack
        return
    slicing = None
    if stack.access is not Access.REARRANGED:
        slicing = slicing_into(op, {op.values.index(value): stack.axis}, stack.layers)
    if slicing is not None:
        for place, operand in enumerate(op.inputs):
            if place in slicing.axes:
                yield operand, dataclasses.replace(stack, axis=slicing.axes[place])
    elif op.name in _REARRANGING:
        access = Access.REARRANGED if stack.access is Access.SCANNED else stack.access
        for operand in op.inputs:
            if operand.size > 1:
                yield operand, dataclasses.replace(stack, axis=0, access=access)


def _read_inside(op: Op, varying: set[Value], activations: set[Value]) -> Iterator[tuple[Value, Stack]]:
    """Yields the operands that a program of `op` scans or indexes. Those that `op` scans are blocks of layers."""
    if not any(each.name in ("scan", "while") for each in calls.nested_ops(op)):
        return
    for at, program in enumerate(calls.programs(op)):
        operands = [op.inputs[place] for place in calls.operand_places(op, at)]
        program = program.expanded(calls.inlined)
        pairs = list(zip(program.inputs, operands, strict=True))
        data = {inner for inner, outer in pairs if outer in varying}
        known = find_activations(program, data, [inner for inner, outer in pairs if outer in activations])
        inside = _read_by_loops(program, data, known)
        if op.name in ("scan", "while"):
            inside |= _indexed(program, program.inputs, known, in_loop=True)
        for inner, outer in pairs:
            if inner in inside and len(inner.shape) == len(outer.shape):
                yield outer, dataclasses.replace(inside[inner], hidden_in=op.name)


def _indexed(
    graph: Graph, arrays: Iterable[Value], activations: set[Value], in_loop: bool = False
) -> dict[Value, Stack]:
    """Finds those of `arrays` from which layers are taken by index: in a loop, or one after the other."""
    stacks, rows = _taken_by_index(graph, arrays)
    layered = _used_as_layers(graph, rows, in_loop) if rows else set()
    # Biases and scales take no part in a product, but lie beside the matrices that do.
    counts = {stacks[array].layers for array in layered if len(array.shape) > 2}
    return {array: stack for array, stack in stacks.items() if stack.layers in counts and array not in activations}


def _taken_by_index(graph: Graph, arrays: Iterable[Value]) -> tuple[dict[Value, Stack], dict[Value, Value]]:
    """Returns the `arrays` of which single rows are taken, and for each such row and its copies, the array."""
    wholes = {array: array for array in arrays}
    stacks: dict[Value, Stack] = {}
    rows: dict[Value, Value] = {}
    for op in graph.ops:
        first = op.inputs[0] if op.inputs else None
        if first in wholes and (axis := _index_axis(op)) is not None:
            stacks[wholes[first]] = Stack(first.shape[axis], axis, Access.INDEXED)
            rows |= dict.fromkeys(op.outputs, wholes[first])
        elif op.name == "fence" or op.name in COPIES:
            for old, new in zip(op.inputs, op.outputs, strict=False):
                if old in wholes:
                    wholes[new] = wholes[old]
                if old in rows:
                    rows[new] = rows[old]
    return stacks, rows


def _used_as_layers(graph: Graph, rows: Mapping[Value, Value], in_loop: bool) -> set[Value]:
    """Finds the arrays of which one row meets, in a product, what an earlier row has made. In a loop any product does.

    The halves of a gated layer's `kernel[0]` and `kernel[1]` are no layers, since neither reads what the other gives.
    """
    made_with: dict[Value, frozenset[Value]] = {}  # the arrays whose rows have gone into a value by a product
    layered = set[Value]()
    for op in graph.ops:
        earlier = frozenset[Value]().union(*(made_with.get(value, ()) for value in op.inputs if value not in rows))
        arrays = {rows[value] for value in op.inputs if value in rows}
        if arrays and calls.has_product(op):
            layered |= arrays if in_loop else arrays & earlier
            earlier |= arrays
        if earlier:
            made_with |= dict.fromkeys(op.outputs, earlier)
    return layered


def _index_axis(op: Op) -> int | None:
    """The axis along which `op` takes single rows, if it does."""
    if op.name == "unstack":
        return int(op.params["axis"])
    if op.name not in ("slice", "dynamic_slice", "split"):
        return None
    sizes = list(zip(op.inputs[0].shape, op.outputs[0].shape, strict=True))
    changed = [axis for axis, (old, new) in enumerate(sizes) if old != new]
    return changed[0] if len(changed) == 1 and sizes[changed[0]][1] == 1 else None
