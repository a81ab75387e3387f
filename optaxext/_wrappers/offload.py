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
    """Runs a program whose arguments are all on the host, one result at a time. The updates are the first results."""
    replay = _Replay(graph, arguments)
    for result in graph.results:
        replay.compute(result)
        replay.send_finished()
    replay.run(replay.pending)
    return list(map(replay.read, graph.results))


class _Replay:
    """A program that is partly run. An argument is fetched when an op first reads it."""

    def __init__(self, graph: Graph, arguments: Sequence[jax.Array]) -> None:
        self.graph = graph
        self.pending = set(graph.ops)
        self._unfetched = dict(zip(graph.inputs, arguments, strict=True))
        self._known: dict[Value, Any] = {}
        self._sends = [op for op in graph.ops if any(map(_is_in_host_memory, op.outputs))]
        self._sent: list[jax.Array] = []

    def read(self, value: Value) -> Any:
        if value in self._unfetched:
            earlier_sends = self._sent[-2 * _IN_FLIGHT : -_IN_FLIGHT]
            self._known[value] = held_until(self._unfetched.pop(value), earlier_sends)
        return self._known.get(value, value.constant)

    def run(self, ops: Iterable[Op]) -> None:
        for op in sorted(ops, key=self.graph.positions.__getitem__):
            results = op.run(list(map(self.read, op.inputs)))
            self._known.update(zip(op.outputs, results, strict=True))
            self.pending.remove(op)

    def compute(self, result: Value) -> None:
        """Runs just the ops that `result` still needs."""
        needed, waiting = set(), self._pending_producers([result])
        while waiting:
            op = waiting.pop()
            needed.add(op)
            waiting |= self._pending_producers(op.inputs) - needed
        self.run(needed)

    def send_finished(self) -> None:
        """Sends every new array that has been computed back to the host."""
        ready = [op for op in self._sends if op in self.pending and not self._pending_producers(op.inputs)]
        self.run(ready)
        for op in ready:
            self._sent += [self._known[value] for value in op.outputs]

    def _pending_producers(self, values: Iterable[Value]) -> set[Op]:
        return {self.graph.producers[value] for value in values if value in self.graph.producers} & self.pending


def _is_in_host_memory(value: Value) -> bool:
    return getattr(value.aval, "memory_space", None) == jax.memory.Space.Host
