"""Finds a model's layers in its forward pass, before differentiation.

The body of a scan over weights is a layer, unless it has such scans of its own. Between those scans, unrolled layers
end where little passes (layer_ends.py). A layer's id is its place in the program. It starts the name of each value that
remat could keep there, and those names last through differentiation (`Keepable`).
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from optaxext._program import calls
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.layer_ends import find_layer_ends, independent_parts
from optaxext._program.versions import TILED_CALL


class Unrolled(NamedTuple):
    """Layers that follow each other in one program. A run has a `head` if it ends a call of a model."""

    layers: Sequence[Sequence[Op]]
    head: Sequence[Op] = ()


@dataclasses.dataclass(frozen=True)
class Layers:
    """The layers of one program.

    Attributes:
        graph: The program without its calls, and with the ops on weights alone just before their first reader.
        parts: All its ops in order. An op that stands alone has layers in its own programs, which `inside` finds.
        weights: The values that are made of parameters, and are no activations.
        activations: The values that pass between layers, or might.
        place: The positions of the ops and programs that this program lies in.
    """

    graph: Graph
    parts: Sequence[Unrolled | Op]
    weights: set[Value]
    activations: set[Value]
    place: str = ""

    def id_of(self, layer: Sequence[Op]) -> str:
        return f"{self.place}/{self.graph.positions[layer[0]]}"

    def read_outside(self, ops: Sequence[Op]) -> list[Value]:
        return _read_outside(self.graph, ops)

    def inside(self, op: Op, program: Graph) -> "Layers":
        """Finds the layers of one of the programs of `op`. In a `shard_map`, call it under that op's trace."""
        pairs = list(zip(program.inputs, op.inputs[-len(program.inputs) :], strict=True))
        weights = {inner for inner, outer in pairs if outer in self.weights}
        known = {inner for inner, outer in pairs if outer in self.activations}
        place = f"{self.id_of([op])}/{calls.programs(op).index(program)}"
        if op.name != "scan":
            return find_layers(program, weights, known, place)

        constants, carries = calls.scan_parts(op)
        carried, body = set(program.inputs[constants : constants + carries]), _without_calls(program, weights)
        stacks = body.descendants(weights) - body.descendants(known | carried)
        for inner in body.ops:
            if inner.name == "scan" and calls.has_product(inner) and not stacks.isdisjoint(calls.scanned_inputs(inner)):
                return find_layers(program, weights - carried, known | carried, place)
        return Layers(body, [Unrolled([body.ops])], weights, carried, place)


def find_layers(graph: Graph, params: Collection[Value], known: Collection[Value] = (), place: str = "") -> Layers:
    """Finds the layers of a forward pass. `known` are those of its inputs that are activations."""
    graph = _without_calls(graph, params)
    constants = [value for op in graph.ops for value in op.inputs if value.constant is not None and value.size > 1]
    data = [value for value in graph.inputs if value not in params]
    activations = find_activations(graph, [*data, *constants], known)
    # What is made of weights alone, such as their casts, belongs to the layer that reads it.
    graph = graph.rebuilt(sorted(graph.ops, key=lambda op: not op.effects and activations.isdisjoint(op.values)))
    activations &= graph.descendants([*params, *known])
    weights, computed = graph.descendants(params) - activations, graph.descendants(activations)

    holding = [op for op in graph.ops if _holds_layers(op, weights, computed)]
    feeding = graph.ancestors([value for op in holding for value in op.inputs])

    parts: list[Unrolled | Op] = []
    for stand_alone, group in itertools.groupby(graph.ops, set(holding).__contains__):
        ops = list(group)
        if stand_alone:
            parts += ops
            continue
        for run in [ops] if ops[-1] is graph.ops[-1] else independent_parts(ops, activations):
            layers = _split(graph, run, activations)
            # What no later scan reads ends the program, or one of several calls of a model, as in DPO.
            if any(value in feeding and value in activations for op in run for value in op.outputs):
                parts.append(Unrolled(layers))
            else:
                parts.append(Unrolled(layers[:-1], head=layers[-1]))
    return Layers(graph, parts, weights, activations, place)


def find_activations(graph: Graph, data: Iterable[Value], known: Iterable[Value] = ()) -> set[Value]:
    """Finds the arrays that a product or a lookup makes of `data`, the `known` ones, and what is made of those.

    An array that is larger than the activations that it is made of, such as a product with a mask, is none.
    """
    varying, activations = graph.descendants(data), set(known)
    for op in graph.ops:
        if varying.isdisjoint(op.inputs):
            continue
        is_origin = op.name == "gather" or calls.has_product(op)
        largest = max((value.size for value in op.inputs if value in activations), default=0)
        for value in op.outputs:
            if value.size > 1 and (is_origin or value.size <= largest):
                activations.add(value)
    return activations


def _without_calls(graph: Graph, params: Collection[Value]) -> Graph:
    """Inlines each jit, and each checkpoint that reads weights. A checkpoint around activations alone stays."""
    weights = set(params)

    def visit(op: Op) -> Graph | None:
        reads_weights = not weights.isdisjoint(op.inputs)
        if op.name == "jit" or (reads_weights and calls.remat_of(op)):
            return calls.inlined(op)
        if reads_weights and all(value in weights or value.size == 1 for value in op.inputs):
            weights.update(op.outputs)
        return None

    return graph.expanded(visit)


def _holds_layers(op: Op, weights: set[Value], computed: set[Value]) -> bool:
    """Whether the programs of `op` have layers. `computed` are the values that are made of activations.

    A scan over those alone, as over time or over the chunks of a loss, is part of a layer.
    """
    if op.name not in ("cond", "scan", "shard_map", TILED_CALL) or not calls.has_product(op):
        return False
    if op.name != "scan":
        return not weights.isdisjoint(op.inputs)
    arrays = [value for value in calls.scanned_inputs(op) if jnp.issubdtype(value.aval.dtype, jnp.inexact)]
    return not arrays or not computed.issuperset(arrays)


def _split(graph: Graph, ops: Sequence[Op], activations: set[Value]) -> list[Sequence[Op]]:
    ends = find_layer_ends(ops, activations, _read_outside(graph, ops))
    return [ops[start:end] for start, end in itertools.pairwise([0, *ends, len(ops)])]


def _read_outside(graph: Graph, ops: Sequence[Op]) -> list[Value]:
    """The results of `ops` that other ops read, or that the graph returns."""
    own, results = set(ops), set(graph.results)
    made = [value for op in ops for value in op.outputs]
    return [value for value in made if value in results or not own.issuperset(graph.users.get(value, ()))]
