"""Takes the arrays that change in each iteration out of a checkpoint's barrier in a backward loop.

The barrier keeps XLA from replacing a recomputed layer with the forward pass's. That cannot happen if the forward pass
is another loop. There the barrier only forces a copy of each kept value out of its stack, which its readers could
otherwise read in place. The loop's constants stay behind it, or XLA might move work on them out of the loop.
"""

from optaxext._program import calls
from optaxext._program.graph import Graph, Op


def without_needless_barriers(graph: Graph) -> Graph:
    ops = []
    for op in graph.ops:
        is_loop = op.name == "scan" and op.params["length"] > 1 and op.params["unroll"] == 1
        if is_loop and (body := _without_barrier(op)) is not None:
            ops += calls.with_programs(op, lambda _, body=body: body.run)  # type: ignore[misc]
        else:
            ops.append(op)
    return Graph(graph.inputs, ops, graph.results)


def _without_barrier(scan: Op) -> Graph | None:
    """The scan's new body, or None unless its products begin with its only checkpoint."""
    (body,) = calls.programs(scan)
    checkpoints = [op for op in body.ops if (remat := calls.remat_of(op)) and any(remat.fenced)]
    if len(checkpoints) != 1 or next(filter(calls.has_product, body.ops), None) is not checkpoints[0]:
        return None
    (checkpoint,) = checkpoints
    inside = calls.inlined(checkpoint)
    assert inside is not None
    barrier, *rest = inside.ops
    changing = body.descendants(body.inputs[calls.scan_parts(scan)[0] :])
    pairs = list(zip(barrier.inputs, barrier.outputs, strict=True))
    bypassed = {new: old for old, new in pairs if old in changing}
    constants = [(old, new) for old, new in pairs if new not in bypassed]
    ops = [barrier.on(*zip(*constants, strict=True))] if constants else []
    ops += [op.with_replaced(bypassed) for op in rest]
    opened = Graph([], ops, [bypassed.get(value, value) for value in inside.results])
    return body.expanded(lambda op: opened if op is checkpoint else None)
