"""Without remat, a forward loop stores each layer's cast weights for the backward one. They are cheaper to redo."""

from collections.abc import Collection

import jax

from optaxext._step.graph import Graph, Op, Value, scan_parts

_COPIES = ("convert_element_type", "name", "reshape", "transpose")


def drop_stored_weights(graph: Graph, params: Collection[Value]) -> None:
    """Turns a loop's results that are copies of a parameter into ops on the stack, which a later loop cuts up again."""
    replaced: dict[Value, Value] = {}
    for scan in [op for op in graph.ops if op.name == "scan" and op.turn is None]:
        body, (constants, carries) = Graph.of(scan.params["jaxpr"]), scan_parts(scan)
        stacks = dict(zip(body.inputs[constants + carries :], scan.inputs[constants + carries :], strict=True))
        producers = body.producers()
        for stored, result in zip(scan.outputs[carries:], body.results[carries:], strict=True):
            ops: list[Op] = []
            source = result
            while source in producers and producers[source].name in _COPIES:
                ops.insert(0, producers[source])
                source = ops[0].inputs[0]
            if ops and stacks.get(source) in params:
                mapped = jax.vmap(Graph([source], ops, [result]).run)
                whole = Graph.of(jax.make_jaxpr(mapped)([stacks[source].aval]), [stacks[source]])
                graph.ops += whole.ops
                replaced[stored] = whole.results[0]
    for op in graph.ops:
        op.inputs = [replaced.get(value, value) for value in op.inputs]
    graph.tidy()
