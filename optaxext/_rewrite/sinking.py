"""Moves the work on a scanned leaf's gradient into the loop that computes the gradient.

It follows each stacked gradient through the optimizer for as long as the axis rules say that a layer of an op's results
needs only that layer of its operands. If all that leaves those ops is small, or overwrites an argument, they move into
the loop (loops.py). Otherwise the gradient stays a whole stack, and an `Obstacle` names the op that needs it so, if
one does. A block of a stacked array is one layer's part of it.
"""

import dataclasses
import heapq
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp

from optaxext._program import calls
from optaxext._program.decisions import find_mixing, find_unsteady, is_decision, runs_once
from optaxext._program.gradients import PASS_START
from optaxext._program.graph import Graph, Op, Value, fence
from optaxext._program.layers import find_activations
from optaxext._program.slicing import Slicing, block_source, slicing_into
from optaxext._rewrite.loops import Loop, Moved, Region, scans_arrays
from optaxext._rewrite.xla.waiting import wait_op

# Values that cost no memory of their own, each with the place that it overwrites, if there is one.
Targets = Mapping[Value, Region | None]


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """The op that needs a leaf's whole stack. It `must_wait` if it could go by layers, but reads a later result."""

    name: str
    must_wait: bool


@dataclasses.dataclass(frozen=True)
class Sunk:
    """`values` are those that a loop now computes, and `obstacles` say what kept a leaf's update outside."""

    graph: Graph
    values: set[Value]
    obstacles: dict[str, Obstacle]


def sink_updates(
    graph: Graph, leaves: Collection[str], params: Collection[Value], data: Collection[Value], targets: Targets
) -> Sunk:
    """Rewrites the model's scans, for those of `leaves` that can be stepped in one.

    Every scan of `params` reads its layers in place. A result whose target is a part of a buffer becomes that buffer.
    """
    return _Sinking(graph, leaves, params, data, targets).sunk()


def _find_model_scans(graph: Graph) -> tuple[dict[Op, None], dict[Value, int]]:
    """Returns the model's scans, and for each value the position of the last of them that it needs."""
    scans: dict[Op, None] = {}
    latest: dict[Value, int] = {}
    in_optimizer: set[Value] = set()
    for position, op in enumerate(graph.ops):
        needed = max((latest.get(value, -1) for value in op.inputs), default=-1)
        if op.leaf is not None or (op.name != PASS_START and not in_optimizer.isdisjoint(op.inputs)):
            in_optimizer.update(op.outputs)
        elif op.name == "scan" and op.params["length"] > 1:
            scans[op] = None
            needed = position
        latest |= dict.fromkeys(op.outputs, needed)
    return scans, latest


def _find_gradient_terms(graph: Graph, leaves: Collection[str]) -> set[Value]:
    """Finds what the gradients of `leaves` are made of, as far back as a scan."""
    terms: set[Value] = set()
    for op in reversed(graph.ops):
        if op.leaf in leaves or (op.name not in ("scan", PASS_START) and not terms.isdisjoint(op.outputs)):
            terms.update(op.inputs)
    return terms


@dataclasses.dataclass
class _Trail:
    """How far some stacked results of a scan could go layer by layer.

    Attributes:
        moved: The ops on the way, and the axes of their results.
        sources: For each value on the way, the stacked results that it is made of.
        gradients: For each stacked result, the marks of the gradients that it reaches.
        readers: The values on the way that something needs whole, each with what does.
    """

    moved: Moved
    sources: dict[Value, set[Value]]
    gradients: dict[Value, list[Op]]
    readers: list[tuple[Value, Obstacle]] = dataclasses.field(default_factory=list)


class _Sinking:
    def __init__(
        self,
        graph: Graph,
        leaves: Collection[str],
        params: Collection[Value],
        data: Collection[Value],
        targets: Targets,
    ) -> None:
        self._graph, self._leaves, self._params, self._targets = graph, leaves, params, targets
        self._activations, self._results = find_activations(graph, data), set(graph.results)
        self._unsteady = find_unsteady(graph)
        self._obstacles: dict[str, Obstacle] = {}
        self._moved: set[Op] = set()
        self._scans, self._latest = _find_model_scans(graph)
        self._terms = _find_gradient_terms(graph, leaves)

    def sunk(self) -> Sunk:
        replaced: dict[Op, list[Op]] = {}
        buffers: dict[Value, Value] = {}
        values: set[Value] = set()
        for scan in self._scans:
            moved, count = self._movable(scan), scan.params["length"]
            derived = [value for value in calls.scanned_inputs(scan) if self._is_derived(value, 0, count, set())]
            if moved.slicings or derived:
                loop = Loop(self._graph, scan, moved, derived, self._params, self._block_source, self._sink_inside)
                self._moved.update(moved.slicings)
                replaced[scan] = self._ops(scan, loop)
                buffers |= loop.buffers
                values.update(moved.exits)
        ops = [new for op in self._graph.ops if op not in self._moved for new in replaced.get(op, [op])]
        graph = self._graph.rebuilt(ops, [buffers.get(value, value) for value in self._graph.results])
        return Sunk(graph, values, self._obstacles)

    def _sink_inside(self, body: Graph, params: Collection[Value], targets: Mapping[int, Region]) -> Graph:
        """Sinks updates into the scans of one iteration of an outer scan. `targets` go by the results' positions."""

        def visit(op: Op) -> Graph | None:
            if op.name == "optimization_barrier":
                outputs = [value.fresh() for value in op.outputs]
                return Graph([], [fence(op.inputs, outputs)], outputs)
            return calls.inlined(op) if scans_arrays(op) else None

        body = body.expanded(visit)
        stored = {value for op in body.ops if op.name == "read" for value in op.inputs}
        data = [value for value in body.inputs if value not in stored]
        return sink_updates(
            body, self._leaves, params, data, {body.results[at]: own for at, own in targets.items()}
        ).graph

    def _movable(self, scan: Op) -> Moved:
        """Follows the stacked results as far as they can go block by block. One that gets stuck stays a result."""
        sources = self._terms.intersection(calls.stacked_outputs(scan))
        while True:
            trail = self._follow(scan, sources)
            stuck = self._settle_exits(trail, scan.params["length"])
            if not stuck:
                return trail.moved
            sources -= stuck

    def _follow(self, scan: Op, sources: set[Value]) -> _Trail:
        graph = self._graph
        moved = Moved({}, {value: 0 for value in scan.outputs if value in sources}, {})
        trail = _Trail(moved, {value: {value} for value in moved.axes}, {value: [] for value in sources})
        pending = sorted(graph.positions[op] for value in sources for op in graph.users.get(value, ()))
        seen = set[int]()
        while pending:
            position = heapq.heappop(pending)
            if position in seen:
                continue
            seen.add(position)
            for value in self._take(trail, graph.ops[position], scan):
                for user in graph.users.get(value, ()):
                    heapq.heappush(pending, graph.positions[user])
        return trail

    def _take(self, trail: _Trail, op: Op, scan: Op) -> Sequence[Value]:
        """Moves `op` into `scan` if it can go there. Returns those of its results that then exist only by layers."""
        moved = trail.moved
        inside = [value for value in op.inputs if value in moved.axes]
        slicing = self._slicing(op, moved, scan.params["length"])
        start = self._graph.positions[scan]
        must_wait = any(self._latest.get(value, -1) >= start for value in op.inputs if value not in moved.axes)
        if slicing is None or must_wait:
            trail.readers += [(value, Obstacle(op.name, must_wait=slicing is not None)) for value in inside]
            return ()
        moved.slicings[op] = slicing
        sources = set().union(*(trail.sources[value] for value in inside))
        if op.leaf is not None:
            for source in sources:
                trail.gradients[source].append(op)
        if slicing.reduces:
            return ()
        for place, value in enumerate(op.outputs, len(op.inputs)):
            moved.axes[value], trail.sources[value] = slicing.axes.get(place), sources
        return op.outputs

    def _settle_exits(self, trail: _Trail, count: int) -> set[Value]:
        """Lets out of the loop what is small or has a buffer. Returns the stacked results that lead elsewhere."""
        stuck = set()
        for source, marks in trail.gradients.items():
            if not marks or any(op.leaf not in self._leaves for op in marks):
                stuck.add(source)
        read = {value for value, _ in trail.readers}
        returned = [(value, Obstacle("the step's result", False)) for value in trail.sources if value in self._results]
        for value, obstacle in trail.readers + returned:
            marks = [op for source in trail.sources[value] for op in trail.gradients[source]]
            is_small = value.size <= count or all(value.size < op.outputs[0].size for op in marks)
            target = self._targets.get(value)
            # In a nested loop it goes straight into a part of the outer buffer, where no other op could read it.
            is_out_of_reach = target is not None and bool(target.splits) and value in read
            is_stored = value in self._targets and not is_out_of_reach
            has_layer_axis = trail.moved.axes[value] is not None
            if has_layer_axis and (is_stored or is_small):
                trail.moved.exits[value] = target if is_stored else None
            else:
                stuck |= trail.sources[value]
            if not is_stored and not is_small:
                for op in marks:
                    self._obstacles.setdefault(str(op.leaf), obstacle)
        return stuck

    def _slicing(self, op: Op, moved: Moved, count: int) -> Slicing | None:
        """Returns how `op` runs on one of `count` layers of what has `moved`, or None if it cannot."""
        # `overwrite_if` is a loop of one iteration at most, which writes in place only if it gets the whole buffer.
        overwrites = calls.runs_at_most_once(op) and not self._targets.keys().isdisjoint(op.inputs)
        if op.effects or op in self._scans or overwrites:
            return None
        wanted = {place: axis for place, value in enumerate(op.inputs) if (axis := moved.axes.get(value)) is not None}
        slicing = slicing_into(op, wanted, count) if wanted else Slicing({})
        if slicing is not None and slicing.reduces:
            # Each layer's partial result is stacked. Nothing is gained if that stack is as large as the operand.
            largest = max(value.size for value in op.inputs)
            stacked_size, is_small = count * op.outputs[0].size, largest <= count
            if stacked_size >= largest and not is_small:
                return None
        return slicing

    def _block_source(self, value: Value, axis: int, count: int) -> tuple[Op, Slicing] | None:
        """Returns how the loop can compute a block of `value`. That is cheap for weights, not for activations."""
        op = self._graph.producers.get(value)
        if op is None or op in self._moved or value in self._activations or self._decides(op):
            return None
        return block_source(op, value, axis, count)

    def _decides(self, op: Op) -> bool:
        """Whether `op` is one, such as a quantiser's rounding, that might come out otherwise if it ran again.

        `_program/decisions.py` explains these tests.
        """
        return runs_once(op) or is_decision(self._graph, op, self._unsteady) or find_mixing(self._graph, op).selects

    def _is_derived(self, value: Value, axis: int, count: int, seen: set[tuple[Value, int]]) -> bool:
        """Whether the blocks of `value` are made from the same blocks of a parameter."""
        if value in self._params or (value, axis) in seen or (source := self._block_source(value, axis, count)) is None:
            return value in self._params
        seen.add((value, axis))
        op, slicing = source
        operands = [(each, slicing.axes[place]) for place, each in enumerate(op.inputs) if place in slicing.axes]
        return any(self._is_derived(each, along, count, seen) for each, along in operands)

    def _ops(self, scan: Op, loop: Loop) -> list[Op]:
        """Returns the ops that replace `scan`. To delay the loop, its array of indices is made to wait."""
        count = scan.params["length"]
        indices = Value(jax.core.ShapedArray((count,), jnp.int32))
        ops = [Op("indices", (), (indices,), lambda: [jnp.arange(count, dtype=jnp.int32)])]
        if first := self._other_readings(scan, loop.overwritten):
            ops.append(wait_op([indices], first, [indices.fresh()]))
        return [*ops, loop.op(ops[-1].outputs[0])]

    def _other_readings(self, scan: Op, overwritten: list[Value]) -> list[Value]:
        """Finds the numbers, such as an L2 term, that are made from arrays which the loop overwrites.

        Unless they are computed before the loop, XLA copies those arrays.
        """
        reached, pending = dict.fromkeys(overwritten), list(overwritten)
        while pending:
            for op in self._graph.users.get(pending.pop(), ()):
                if op.name not in ("scan", "read") and op not in self._moved:
                    new = [v for v in op.outputs if v not in reached and self._latest[v] < self._graph.positions[scan]]
                    reached |= dict.fromkeys(new)
                    pending += [value for value in new if value.size > 1]
        return [
            value for value in reached if value.size == 1 and (value in self._graph.users or value in self._results)
        ]
