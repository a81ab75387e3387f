"""What may leave the place where a gradient is complete, without costing as much memory as the gradient would."""

from collections.abc import Mapping

from optaxext._step.graph import Graph, Value
from optaxext._step.opening import same_type


def find_homes(graph: Graph, stored: int, buffers: Mapping[Value, Value]) -> dict[Value, Value]:
    """The argument that each value may overwrite. The first `stored` results replace the first `stored` arguments."""
    pairs = zip(graph.results[:stored], graph.inputs, strict=False)
    homes = {new: old for new, old in pairs if same_type(new, old)}
    users, live = graph.users(), graph.producers()
    gated = graph.descendants(value for op in graph.ops if op.name == "gate" for value in op.outputs)
    for value, home in buffers.items():
        # A buffer that is read again after the inner step cannot be overwritten before it.
        if value in live and all(gated.isdisjoint(op.outputs) for op in users[home]):
            homes[value] = home
    return homes
