"""Keeps what a transformed function does to the NNX objects among its arguments, such as advancing dropout's counter.

Taken apart as pytrees, they would reach it as copies, and a variable that two layers share as two.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from optaxext._program.graph import Graph
from optaxext._roles.flat import Flat

# From a function's graph, the number of its inputs that are parameters, and its arguments, to its results.
Run = Callable[[Graph, int, list[Any]], Sequence[Any] | None]


def is_object(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and nnx.graph.is_graph_node(node)


def call_on_objects(
    call: Callable[..., Any], run: Run, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Does `call(run, fn, args, kwargs)`, which takes only pytrees, for arguments among which are NNX objects.

    The objects' variables go in as one state and come out as further results, which are then written to the objects.
    """
    nnx = sys.modules["flax.nnx"]
    nodes, structure = jax.tree.flatten((args, kwargs), is_object)
    objects = [node for node in nodes if is_object(node)]
    others = [None if is_object(node) else node for node in nodes]
    layout, state = nnx.split(objects, graph=True)
    leading = len(jax.tree.leaves(args[:1], is_object))  # the nodes of the first argument, which count as parameters
    after: dict[tuple[Any, ...], Any] = {}  # the variables when `fn` has run, by their paths

    def stateless(params: tuple[Any, list[Any]], rest: list[Any]) -> tuple[Any, Any]:
        own = nnx.merge(layout, params[0])
        remaining = iter(own)
        filled = [next(remaining) if node is None else node for node in [*params[1], *rest]]
        own_args, own_kwargs = jax.tree.unflatten(structure, filled)
        result = fn(*own_args, **own_kwargs)
        after.update(nnx.graph.flatten(own, graph=True)[1])
        return list(after.values()), result

    def without_copies(graph: Graph, count: int, arrays: list[Any]) -> list[Any] | None:
        """Calls `run`, but a variable that only passed through calls and loops (`nnx.scan`) keeps its array."""
        flat, given = Flat.of(graph), dict(zip(graph.inputs, arrays, strict=True))
        variable_count = sum(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(list(after.values())))
        unchanged = {}
        for at, value in enumerate(flat.graph.results[:variable_count]):
            if (source := flat.copied_input(value)) is not None:
                unchanged[at] = given[source]
        needed = [value for at, value in enumerate(graph.results) if at not in unchanged]
        computed = run(graph.rebuilt(graph.ops, needed), count, arrays)
        if computed is None:
            return None
        remaining = iter(computed)
        return [unchanged[at] if at in unchanged else next(remaining) for at in range(len(graph.results))]

    before = {path: _identities(node) for path, node in nnx.to_flat_state(state)}
    variables, result = call(without_copies, stateless, ((state, others[:leading]), others[leading:]), {})
    for (at, *path), node in zip(after, variables, strict=True):
        if before.get((at, *path)) != _identities(node):
            nnx.update(objects[at], nnx.from_flat_state([(tuple(path), node)]))
    return result


def _identities(variable: Any) -> list[int]:
    return list(map(id, jax.tree.leaves(variable)))
