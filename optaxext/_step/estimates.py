"""What a step would hold under some measures, found without compiling it."""

import collections
import functools
import math
from typing import Any

import jax

from optaxext._program import calls
from optaxext._program.costs import Peak, constant_bytes, device_bytes, estimate_peak, product_work
from optaxext._program.graph import Graph, Value
from optaxext._program.slicing import explicit_shards
from optaxext._program.versions import TILED_CALL, equations_in
from optaxext._rewrite.tile_loops import warn_of_failure
from optaxext._rewrite.tiles import find_whole_readers, tile_graph
from optaxext._step import reasons
from optaxext._step.options import Measures
from optaxext._step.pipeline import Outcome, prepare_model
from optaxext._step.tracing import Call, trace_model

_TWO_PASSES = 1.7  # the time of one


class Estimates:
    """Bytes on one device.

    Attributes:
        fixed_bytes: The arguments, the results and closed-over arrays, which no measure changes.
        awaits_reduction: Whether a second backward pass would let more leaves step early.
        late_bytes: The gradients that one pass holds together.
        whole_readers: For the measures estimated so far, the primitives around which tiles leave arrays whole.
    """

    def __init__(self, call: Call, plain: Any) -> None:
        """`plain` is the step's jaxpr with no measures."""
        self._call, self._outcome = call, Outcome.of(plain)
        moving = {*self._outcome.in_backward, *self._outcome.after_backward}
        self._leaves = [leaf for leaf in call.leaf_positions if leaf in moving]
        self._models: dict[Measures, Graph] = {}
        self._work: dict[Measures, float] = {}
        self.whole_readers: dict[Measures, list[str]] = {}
        self._known: dict[Measures, float] = {Measures(): step_peak(plain, call).nbytes}

        stored, params = sum(map(shard_bytes, jax.tree.leaves((call.params, call.state)))), jax.tree.leaves(call.params)
        self.fixed_bytes = sum(map(shard_bytes, jax.tree.leaves(call.traced[2:]))) + constant_bytes(plain)
        self.fixed_bytes += stored * (1 if call.options.donate else 2)
        self.awaits_reduction = reasons.GLOBAL_REDUCTION in self._outcome.after_backward.values()
        positions = call.leaf_positions
        gradients = {leaf: shard_bytes(params[positions[leaf]]) for leaf in self._leaves}
        self.late_bytes = sum(gradients[leaf] for leaf in self._outcome.after_backward)
        self._gradient_bytes = sum(gradients.values())

    def of(self, measures: Measures) -> float:
        """The temporaries of the forward and backward pass, whose trace is the quicker half of the step's."""
        if measures not in self._known:
            try:
                model = self._model(measures)
            except NotImplementedError:  # as for host memory under `jax_remat3`
                return math.inf
            outputs, lifted = len(model.results) - len(self._leaves), reasons.GLOBAL_REDUCTION * measures.second_pass
            weights = {model.inputs[at] for at in self._call.leaf_positions.values()}
            try:
                model = prepare_model(model, outputs, weights, measures.tile_bytes)
            except Exception as error:  # the other measures may still fit
                warn_of_failure(error)
                return self._known.setdefault(measures, math.inf)
            gradients = zip(self._leaves, model.results[outputs:], strict=True)
            early = {value for leaf, value in gradients if self._outcome.after_backward.get(leaf, lifted) == lifted}
            self._known[measures] = estimate_peak(model, early).nbytes
            self._work[measures] = sum(map(product_work, model.ops))
            self.whole_readers[measures] = find_whole_readers(model, measures.tile_bytes or math.inf)
        return self._known[measures]

    def work(self, measures: Measures) -> float:
        """In proportion to the step's time."""
        if measures.tile_bytes is not None:
            self.of(measures)  # which records the work of the tiles that it lays out
        elif measures not in self._work:
            self._work[measures] = sum(map(product_work, self._model(measures).ops))
        return self._work[measures] * (_TWO_PASSES if measures.second_pass else 1)

    @functools.cached_property
    def largest_bytes(self) -> int:
        """Of a product's results."""
        return max(self._product_sizes, default=0)

    @functools.cached_property
    def activation_bytes(self) -> int:
        """What passes between two layers. It is the commonest size of a product's result."""
        counts = self._product_sizes
        return max(counts, key=lambda size: (counts[size], -size), default=0)

    def may_loop_over_batch(self, room: float) -> bool:
        """Whether one loop of tiles might hold all layers, and the sums of all their gradients fit in `room`."""
        return 2 * self._gradient_bytes <= room and all(op.name not in ("scan", "while") for op in self._plain.ops)

    def kept_bytes(self, tile_bytes: float) -> int:
        """The least that the forward pass keeps for the backward one with such tiles and no remat."""
        model = self._plain
        backward, total = model.descendants(model.inputs[-1:]), 0
        for op in (op for op in model.ops if backward.isdisjoint(op.outputs)):
            trips = op.params["length"] if op.name == "scan" else 1
            for value in op.outputs if op.name == "scan" or op.name in calls.PRODUCTS else ():
                is_read = op.name != "scan" or any(
                    not backward.isdisjoint(u.outputs) for u in model.users.get(value, ())
                )
                total += device_bytes(value) if is_read and device_bytes(value) <= trips * tile_bytes else 0
        return total // 2  # XLA recomputes some of them in passing

    @functools.cached_property
    def _plain(self) -> Graph:
        return self._model(Measures()).expanded(calls.inlined)

    @functools.cached_property
    def _product_sizes(self) -> collections.Counter[int]:
        """Without those that have the size of a weight, which a gradient has."""
        leaves = [jax.typeof(leaf) for leaf in jax.tree.leaves(self._call.params)]
        shapes = {tuple(sorted(leaf.shape[first:])) for leaf in leaves for first in (0, 1)}
        products = [each for op in self._plain.ops for each in calls.nested_ops(op) if each.name in calls.PRODUCTS]
        results = [op.outputs[0] for op in products]
        own = [value for value in results if tuple(sorted(value.shape)) not in shapes]
        return collections.Counter(map(device_bytes, own or results))

    def _model(self, measures: Measures) -> Graph:
        """With remat, tiles come after differentiation, so one trace serves all their sizes."""
        key = Measures(measures.remat, None if measures.remat else measures.tile_bytes)
        if key not in self._models:
            self._models[key] = trace_model(self._call, key, self._leaves)
        return self._models[key]


def step_peak(closed: Any, call: Call) -> Peak:
    """The estimate for a whole traced step."""
    graph = Graph.of(closed)
    if any(equation.primitive.name == TILED_CALL for equation in equations_in(closed)):
        graph = tile_graph(graph, math.inf)  # the plain step leaves the user's `tile` to the lowering
    return estimate_peak(graph, in_place=set(graph.results[: len(jax.tree.leaves((call.params, call.state)))]))


def sharding_of(leaf: Any) -> Any:
    return None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)


def shard_shape(kind: Any, sharding: Any) -> tuple[int, ...]:
    """Of an array of the type `kind`."""
    if kind.sharding.mesh.manual_axes:  # inside `shard_map` or `pmap`, where JAX will not say
        return tuple(size // explicit_shards(Value(kind), axis) for axis, size in enumerate(kind.shape))
    return tuple(sharding.shard_shape(kind.shape) if sharding else kind.shape)


def shard_bytes(leaf: Any) -> int:
    if (kind := jax.typeof(leaf)).memory_space != jax.memory.Space.Device:
        return 0
    return int(math.prod(shard_shape(kind, sharding_of(leaf))) * kind.dtype.itemsize)
