"""What may leave the place where a gradient is complete, without costing as much memory as the gradient would."""

from collections.abc import Mapping

from optaxext._step.graph import Graph, Value
from optaxext._step.opening import same_type

# Values that cost no memory of their own, each with the argument that it may overwrite, if one has its type.
Homes = Mapping[Value, Value | None]


def find_homes(graph: Graph, stored: int, buffers: Mapping[Value, Value]) -> Homes:
    """The first `stored` results replace the first `stored` arguments."""
    pairs = zip(graph.results[:stored], graph.inputs, strict=False)
    homes = {new: old if same_type(new, old) else None for new, old in pairs}
    users, live = graph.users(), graph.producers()
    gated = graph.descendants(value for op in graph.ops if op.name == "gate" for value in op.outputs)
    for value, home in buffers.items():
        # A buffer that is read again after the inner step cannot be overwritten before it.
        if value in live and all(gated.isdisjoint(op.outputs) for op in users[home]):
            homes[value] = home
    return homes
