"""Which leaves are scanned: those whose gradient a backward loop returns layer by layer."""

from optaxext._step.cuts import find_cut
from optaxext._step.graph import Graph, Op, Value, nested_equations, scan_parts
from optaxext._step.opening import Stack
from optaxext._step.threads import ELEMENTWISE

_REARRANGING = {"concatenate", "dynamic_slice", "pad", "reshape", "rev", "slice", "split", "squeeze", "unstack"}


def find_stacks(graph: Graph) -> dict[str, Stack]:
    stacked: dict[Value, Stack] = {}
    for op in graph.ops:
        known = {place: stacked[value] for place, value in enumerate(op.inputs) if value in stacked}
        if op.name == "scan" and op.turn is not None:
            if op.params["length"] > 1:
                stacked.update(dict.fromkeys(op.outputs[scan_parts(op)[1] :], Stack(op.params["length"], 0)))
        elif op.turn is not None:
            stacked.update(_passed_on(op, known) if known else {})
            stacked.update(_hidden(op))
    return {op.leaf: stacked[op.inputs[0]] for op in graph.ops if op.leaf is not None and op.inputs[0] in stacked}


def _passed_on(op: Op, known: dict[int, Stack]) -> dict[Value, Stack]:
    last = known[max(known)]
    wanted = {place: stack.axis for place, stack in known.items() if stack.axis is not None}
    if len(wanted) == len(known) and (cut := find_cut(op, wanted, last.layers)):
        outputs = {place: axis for place, axis in cut.axes.items() if place >= len(op.inputs)}
        return {op.values[place]: Stack(last.layers, axis, last.hidden_in) for place, axis in outputs.items()}
    is_same_data = op.name in ELEMENTWISE | _REARRANGING | {"transpose", "sharding_constraint"}
    return dict.fromkeys(op.outputs, Stack(last.layers, None, last.hidden_in)) if is_same_data else {}


def _hidden(op: Op) -> dict[Value, Stack]:
    """The results of an op that seem to be those of a loop inside it."""
    lengths = {inner.params["length"] for inner in nested_equations(op) if inner.primitive.name == "scan"} - {0, 1}
    return {value: Stack(value.shape[0], 0, op.name) for value in op.outputs if set(value.shape[:1]) & lengths}
