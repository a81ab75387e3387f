"""Optimizer state that waits in host memory between steps.

Left alone, XLA fetches every array at the start of the step, which saves nothing. So the traced update is replayed one
result at a time, and each fetch is made to wait until an earlier result has gone back to the host.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import optax

from optaxext._math.hints import held_until
from optaxext._program.graph import Graph, Op, Value
from optaxext._protocol.wrapping import as_transformation
from optaxext._tree.checks import is_traced
from optaxext._tree.memory import is_on_host, on_device
from optaxext._tree.sizes import as_bytes

# So many results may be on their way back while the next arrays are fetched.
_IN_FLIGHT = 2


def offload(
    inner: optax.GradientTransformation, *, min_bytes: int | str = 2**20
) -> optax.GradientTransformationExtraArgs:
    """Keeps the large arrays of `inner`'s state in pinned host memory. Results and the state's structure stay the same.

    Each step copies them to the device and back, a few at a time, so this trades time for device memory. Call `init`
    under `jax.jit`, or the whole state is made on the device first.

    ```python
    import optax, optaxext as ox

    tx = ox.offload(optax.adamw(1e-3))
    ```

    Args:
        inner: Any transformation.
        min_bytes: Smaller arrays stay on the device, as scalars always do. A number, or a text such as "1MiB".

    Returns:
        A transformation whose updates are those of `inner`.
    """
    inner = as_transformation("inner", inner)
    least = as_bytes("min_bytes", min_bytes, least=0)

    def stored(node: Any) -> Any:
        is_large = isinstance(node, jax.Array) and node.ndim and node.size * node.dtype.itemsize >= least
        return jax.device_put(node, jax.memory.Space.Host) if is_large else node

    def to_host(state: Any) -> Any:
        return jax.tree.map(stored, state)

    def update(updates: optax.Updates, state: Any, params: optax.Params = None, **extra: Any) -> tuple[Any, Any]:
        leaves, treedef = jax.tree.flatten(state)
        away = {place: leaf for place, leaf in enumerate(leaves) if is_on_host(leaf)}

        def step(away: dict[int, jax.Array]) -> tuple[Any, Any]:
            here = jax.tree.unflatten(treedef, [on_device(away.get(place, leaf)) for place, leaf in enumerate(leaves)])
            steps, new = inner.update(updates, here, params, **extra)
            return steps, to_host(new)

        if not any(map(is_traced, away.values())):
            return step(away)
        closed, shapes = jax.make_jaxpr(step, return_shape=True)(away)
        return jax.tree.unflatten(jax.tree.structure(shapes), _one_by_one(Graph.of(closed), list(away.values())))

    return optax.GradientTransformationExtraArgs(lambda params: to_host(inner.init(params)), update)


def _one_by_one(graph: Graph, arguments: Sequence[jax.Array]) -> list[Any]:
    """The results of a program whose arguments are all on the host. The updates come first among them."""
    unfetched, known = dict(zip(graph.inputs, arguments, strict=True)), dict[Value, Any]()
    sends = [
        op
        for op in graph.ops
        if any(getattr(v.aval, "memory_space", None) == jax.memory.Space.Host for v in op.outputs)
    ]
    left = set(graph.ops)
    sent: list[jax.Array] = []

    def read(value: Value) -> Any:
        if value in unfetched:
            known[value] = held_until(unfetched.pop(value), sent[-2 * _IN_FLIGHT : -_IN_FLIGHT])
        return known.get(value, value.constant)

    def missing(values: Iterable[Value]) -> set[Op]:
        return {graph.producers[value] for value in values if value in graph.producers} & left

    def run(ops: Iterable[Op]) -> None:
        for op in sorted(ops, key=graph.positions.__getitem__):
            known.update(zip(op.outputs, op.run(list(map(read, op.inputs))), strict=True))
            left.remove(op)

    for result in graph.results:
        needed = newest = missing([result])
        while newest := missing(value for op in newest for value in op.inputs) - needed:
            needed = needed | newest
        run(needed)
        run(ready := [op for op in sends if op in left and not missing(op.inputs)])
        sent += [known[value] for op in ready for value in op.outputs]
    run(left)
    return list(map(read, graph.results))
