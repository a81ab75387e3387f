"""XLA folds a transpose into the product that reads it, but not across a loop: there it copies the matrix."""

from optaxext._program.costs import device_bytes
from optaxext._program.graph import Graph, Op


def fold_transposes(graph: Graph, min_bytes: float) -> Graph:
    """Products read each transposed matrix above `min_bytes`, such as a tied head, where it is stored."""

    def folded(op: Op) -> Op:
        for side in (0, 1) if op.name == "dot_general" else ():
            source, (summed, batch) = graph.producers.get(op.inputs[side]), op.params["dimension_numbers"]
            is_matrix = source is not None and source.name == "transpose" and source.params["permutation"] == (1, 0)
            if source and is_matrix and len(summed[side]) == 1 and not batch[side]:
                if device_bytes(source.outputs[0]) <= min_bytes:
                    continue
                inputs = [source.inputs[0] if at == side else value for at, value in enumerate(op.inputs)]
                axes = tuple((1 - own[0],) if at == side else own for at, own in enumerate(summed))
                new, *padding = Graph.traced(
                    lambda *same, op=op, numbers=(axes, batch): op.run(same, dimension_numbers=numbers), inputs
                ).ops
                if not padding:
                    op = new.on(inputs, op.outputs)
        return op

    return graph.rebuilt(list(map(folded, graph.ops)))
