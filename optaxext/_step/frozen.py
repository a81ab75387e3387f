"""Tells a frozen model from the batch among a step's further arguments, for the rows of the report.

Nothing marks either, so the loss is read. A weight is multiplied with an activation, or is a table whose rows are
looked up, and on its way there it may be cast, dequantised or sliced. An argument is a frozen model if most of its
bytes are such weights, so that its norms and scales count too. A wrong reading only moves bytes between two rows.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax

from optaxext._program import calls
from optaxext._program.graph import Graph, Op, Value
from optaxext._roles.flat import Flat
from optaxext._step.tracing import Call


def find_frozen_arguments(call: Call) -> set[int]:
    """Returns the places of frozen weights among the call's flat arguments, other than those in `params`."""

    def loss(*flat: Any) -> list[Any]:
        own = call.on(flat)
        return jax.tree.leaves(own.output(own.params))

    flat = Flat.of(Graph.of(jax.make_jaxpr(loss)(*map(jax.typeof, jax.tree.leaves(call.traced)))))
    inputs = jax.tree.unflatten(jax.tree.structure(call.traced), flat.graph.inputs)
    params, _, args, keywords = inputs
    weights = _find_weights(flat, jax.tree.leaves(params))
    frozen: set[Value] = set()
    for argument in (*args, *keywords.values()):
        leaves = jax.tree.leaves(argument)
        if 2 * _nbytes(weights.intersection(leaves)) > _nbytes(leaves):
            frozen.update(leaves)
    return {at for at, value in enumerate(flat.graph.inputs) if value in frozen}


def _find_weights(flat: Flat, params: Sequence[Value]) -> set[Value]:
    """Returns all values from which a weight is made."""
    products = [op for op in flat.graph.ops if op.name in calls.PRODUCTS and len(op.inputs) > 1]
    tables = [op for op in flat.graph.ops if _looks_up_rows(op)]
    trained = flat.descendants(params)
    data = flat.descendants(value for value in flat.graph.inputs if value not in trained)

    def sources(values: Sequence[Value]) -> set[Value]:
        return flat.ancestors(values, stops=calls.PRODUCTS)

    # An activation comes out of a product or a lookup. LoRA may merge its own product into a weight, so one of
    # parameters alone does not count.
    activations = flat.descendants(op.outputs[0] for op in [*products, *tables] if op.outputs[0] in data)
    # An argument that is multiplied with parameters alone is an input of the model, and so an activation too.
    model_inputs = []
    for operand, other in _operand_pairs(products):
        if operand not in trained and operand not in activations and other not in data:
            model_inputs.append(operand)
    activations |= flat.descendants(sources(model_inputs).intersection(flat.graph.inputs))

    weights = [op.inputs[0] for op in tables]
    for operand, other in _operand_pairs(products):
        if other in activations:
            weights.append(operand)
    return sources([value for value in weights if value not in activations])


def _looks_up_rows(op: Op) -> bool:
    """Says whether `op` is an embedding's lookup. That of a quantised weight's levels gives single entries."""
    return op.name == "gather" and len(op.inputs[0].shape) == 2 and op.params["slice_sizes"][1] > 1


def _operand_pairs(products: Sequence[Op]) -> list[tuple[Value, Value]]:
    """Returns each operand of each product, with the operand that it is multiplied by."""
    pairs = []
    for op in products:
        pairs += [(op.inputs[0], op.inputs[1]), (op.inputs[1], op.inputs[0])]
    return pairs


def _nbytes(values: Collection[Value]) -> int:
    return sum(value.nbytes for value in values)
