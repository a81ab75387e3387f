"""The two halves of the plain step as graphs: the model's forward and backward pass, and the optimizer."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from optaxext._attention.fusion import AttentionSite
from optaxext._plan.measures import Measures
from optaxext._program import versions
from optaxext._program.gradients import PASS_START
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import GradientOf, Label, mark
from optaxext._step.differentiation import Traced, trace_gradients
from optaxext._step.tracing import Call


@dataclasses.dataclass(frozen=True)
class Halves:
    """Both graphs read the call's flat arguments, then what they captured from outer traces.

    Attributes:
        model: Gives the loss, `loss_fn`'s flat output, and the gradients of `leaves`. Its last input is the seed.
        optimizer: Gives the new parameters and state, and the flags of `guarded_update`. Its last inputs are the loss
            and those gradients.
        leaves: The leaves whose gradients the optimizer reads.
        captured: The values of outer traces.
        structure: The tree of the results: the parameters, the state, the flags and `loss_fn`'s output.
        attention: The places in the model that compute attention.
    """

    model: Graph
    optimizer: Graph
    leaves: Sequence[str]
    captured: Sequence[Any]
    structure: Any
    attention: tuple[AttentionSite, ...]

    @property
    def output_count(self) -> int:
        return len(self.model.results) - len(self.leaves)

    def joined(self, model: Graph) -> Graph:
        """Returns the whole step, with `model` for its first half. A gradient that is always zero loses its mark."""
        *inputs, seed = model.inputs
        loss, *outputs = model.results[: self.output_count]
        optimizer = self.optimizer.applied([*inputs, loss, *model.results[self.output_count :]])
        backward = model.descendants([seed])

        def unmarked_if_zero(op: Op) -> Graph | None:
            is_zero = op.leaf is not None and op.inputs[0] not in backward
            return Graph([], [], op.inputs) if is_zero else None

        one = Value(seed.aval, np.float32(1))
        start = Op(PASS_START, (one,), (seed,), lambda same: [same], {"index": 0})
        graph = Graph(inputs, (*model.ops, *optimizer.ops), [*optimizer.results, *outputs]).expanded(unmarked_if_zero)
        return graph.rebuilt([*graph.ops, start])  # which moves the start to just before its first reader


def trace_halves(call: Call, measures: Measures) -> Halves:
    traced, count = trace_gradients(call, measures), len(call.types)
    stepped, new = call.remembered("optimizer", lambda: _trace_optimizer(call, traced))
    optimizer, optimizer_captured = Graph.of(stepped).closed_over()
    arguments, loss, rest = optimizer.inputs[:count], optimizer.inputs[count], optimizer.inputs[count + 1 :]
    gradients = dict(zip(call.leaf_positions, rest, strict=False))
    read = {leaf: value for leaf, value in gradients.items() if value in optimizer.users}
    model, model_captured = _model_graph(call, traced, read)

    # Each half gets unread inputs for what the other has captured.
    *model_inputs, seed = model.inputs
    optimizer_extras, model_extras = rest[len(gradients) :], model_inputs[count:]
    model_inputs += [*map(Value.fresh, optimizer_extras), seed]
    optimizer_inputs = [*arguments, *map(Value.fresh, model_extras), *optimizer_extras, loss, *read.values()]
    _, output, _ = traced.shapes
    return Halves(
        Graph(model_inputs, model.ops, model.results),
        Graph(optimizer_inputs, optimizer.ops, optimizer.results),
        list(read),
        [*model_captured, *optimizer_captured],
        jax.tree.structure((*new, output)),
        traced.attention,
    )


def trace_model(call: Call, measures: Measures, leaves: Collection[str]) -> Graph:
    """Returns `Halves.model` alone, with the gradients of those `leaves`."""
    return _model_graph(call, trace_gradients(call, measures), leaves)[0]


def _trace_optimizer(call: Call, model: Traced) -> tuple[Any, Any]:
    """Returns the optimizer's jaxpr, and the shapes of its results."""
    _, _, grads = model.shapes
    paths, types = list(call.leaf_positions), model.closed.out_avals

    def update(flat: Sequence[Any], loss: Any, arrays: Sequence[Any]) -> Any:
        marked = [mark(array, GradientOf(path)) for path, array in zip(paths, arrays, strict=True)]
        return call.on(flat).updated(jax.tree.unflatten(jax.tree.structure(grads), marked), mark(loss, Label.LOSS))

    closed, shapes = jax.make_jaxpr(update, return_shape=True)(call.types, types[0], types[len(types) - len(paths) :])
    return versions.without_dead_code(closed), shapes


def _model_graph(call: Call, traced: Traced, leaves: Collection[str]) -> tuple[Graph, list[Any]]:
    """Returns the graph without the other leaves' gradients, and the values that it captured from outer traces."""
    loss, output, _ = traced.shapes
    used = [True] * len(jax.tree.leaves((loss, output))) + [path in leaves for path in call.leaf_positions]
    graph = Graph.of(versions.without_dead_code(traced.closed, used))
    seed = graph.inputs[-1]
    graph, captured = graph.closed_over()
    inputs = [value for value in graph.inputs if value is not seed]
    return Graph([*inputs, seed], graph.ops, graph.results), captured
