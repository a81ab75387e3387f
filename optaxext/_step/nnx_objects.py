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
    """`call(run, fn, args, kwargs)`, which takes only pytrees. The objects are updated in place."""
    nnx = sys.modules["flax.nnx"]
    nodes, structure = jax.tree.flatten((args, kwargs), is_object)
    objects, others = list(filter(is_object, nodes)), [None if is_object(node) else node for node in nodes]
    (layout, state), leading = nnx.split(objects, graph=True), len(jax.tree.leaves(args[:1], is_object))
    after: dict[tuple[Any, ...], Any] = {}

    def stateless(params: tuple[Any, list[Any]], rest: list[Any]) -> tuple[Any, Any]:
        own = nnx.merge(layout, params[0])
        remaining = iter(own)
        filled = [next(remaining) if node is None else node for node in [*params[1], *rest]]
        own_args, own_kwargs = jax.tree.unflatten(structure, filled)
        result = fn(*own_args, **own_kwargs)
        after.update(nnx.graph.flatten(own, graph=True)[1])
        return list(after.values()), result

    def without_copies(graph: Graph, count: int, arrays: list[Any]) -> list[Any] | None:
        """A variable that only passed through calls and loops, as weights do under `nnx.scan`, keeps its array."""
        flat, given = Flat.of(graph), dict(zip(graph.inputs, arrays, strict=True))
        stored = sum(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(list(after.values())))
        sources = [flat.copied_input(value) if at < stored else None for at, value in enumerate(flat.graph.results)]
        computed = [value for value, source in zip(graph.results, sources, strict=True) if source is None]
        if (flat_results := run(graph.rebuilt(graph.ops, computed), count, arrays)) is None:
            return None
        results = iter(flat_results)
        return [next(results) if source is None else given[source] for source in sources]

    before = {path: _identities(node) for path, node in nnx.to_flat_state(state)}
    variables, result = call(without_copies, stateless, ((state, others[:leading]), others[leading:]), {})
    for (at, *path), node in zip(after, variables, strict=True):
        if before.get((at, *path)) != _identities(node):
            nnx.update(objects[at], nnx.from_flat_state([(tuple(path), node)]))
    return result


def _identities(variable: Any) -> list[int]:
    return list(map(id, jax.tree.leaves(variable)))
