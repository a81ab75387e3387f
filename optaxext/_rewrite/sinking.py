"""Moves the work on a scanned leaf's gradient into the loop that computes the gradient."""

import dataclasses
import heapq
from collections.abc import Collection, Mapping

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
    """The op that needs a leaf's whole stack. `is_late` if only a value that comes later keeps it out of the loop."""

    name: str
    is_late: bool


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
        self._scans: dict[Op, None] = {}  # the model's
        self._latest: dict[Value, int] = {}  # the position of the last of those on which a value depends
        optimizing: set[Value] = set()
        for position, op in enumerate(graph.ops):
            latest = max((self._latest.get(value, -1) for value in op.inputs), default=-1)
            if op.leaf is not None or (op.name != PASS_START and not optimizing.isdisjoint(op.inputs)):
                optimizing.update(op.outputs)
            elif op.name == "scan" and op.params["length"] > 1:
                self._scans[op] = None
                latest = position
            self._latest |= dict.fromkeys(op.outputs, latest)
        self._terms: set[Value] = set()  # what the gradients of `leaves` are made of, as far back as a loop
        for op in reversed(graph.ops):
            if op.leaf in leaves or (op.name not in ("scan", PASS_START) and not self._terms.isdisjoint(op.outputs)):
                self._terms.update(op.inputs)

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

    def _sink_inside(self, trip: Graph, params: Collection[Value], targets: Mapping[int, Region]) -> Graph:
        """The same for the scans in a trip, whose stacks are the outer scan's blocks. `targets` go by position."""

        def visit(op: Op) -> Graph | None:
            if op.name == "optimization_barrier":
                outputs = [value.fresh() for value in op.outputs]
                return Graph([], [fence(op.inputs, outputs)], outputs)
            return calls.inlined(op) if scans_arrays(op) else None

        trip = trip.expanded(visit)
        stored = {value for op in trip.ops if op.name == "read" for value in op.inputs}
        data = [value for value in trip.inputs if value not in stored]
        return sink_updates(
            trip, self._leaves, params, data, {trip.results[at]: own for at, own in targets.items()}
        ).graph

    def _movable(self, scan: Op) -> Moved:
        """Follows the stacked results as far as they can go block by block. One that gets stuck stays a result."""
        sources = self._terms.intersection(calls.stacked_outputs(scan))
        while True:
            moved, stuck = self._follow(scan, sources)
            if not stuck:
                return moved
            sources -= stuck

    def _follow(self, scan: Op, sources: set[Value]) -> tuple[Moved, set[Value]]:
        graph, count = self._graph, scan.params["length"]
        moved = Moved({}, {value: 0 for value in scan.outputs if value in sources}, {})
        roots = {value: {value} for value in moved.axes}
        gradients: dict[Value, list[Op]] = {value: [] for value in sources}
        readers: list[tuple[Value, Obstacle]] = []
        pending, last = sorted(graph.positions[op] for value in sources for op in graph.users.get(value, ())), -1
        while pending:
            if last == (last := heapq.heappop(pending)):
                continue
            op = graph.ops[last]
            inside, slicing = [value for value in op.inputs if value in moved.axes], self._slicing(op, moved, count)
            outside = (value for value in op.inputs if value not in moved.axes)
            if slicing is None or any(self._latest.get(value, -1) >= graph.positions[scan] for value in outside):
                readers += [(value, Obstacle(op.name, slicing is not None)) for value in inside]
                continue
            moved.slicings[op] = slicing
            own = set().union(*(roots[value] for value in inside))
            for source in own if op.leaf is not None else ():
                gradients[source].append(op)
            for place, value in enumerate(() if slicing.reduces else op.outputs, len(op.inputs)):
                moved.axes[value], roots[value] = slicing.axes.get(place), own
                for user in graph.users.get(value, ()):
                    heapq.heappush(pending, graph.positions[user])
        read = {value for value, _ in readers}
        readers += [(value, Obstacle("the step's result", False)) for value in roots if value in self._results]

        stuck = {
            source for source, ops in gradients.items() if not ops or any(op.leaf not in self._leaves for op in ops)
        }
        for value, obstacle in readers:
            marks = [op for source in roots[value] for op in gradients[source]]
            is_small = value.size <= count or all(value.size < op.outputs[0].size for op in marks)
            # A block that goes straight into its buffer exists nowhere else.
            target = self._targets.get(value)
            is_stored = value in self._targets and not (target and target.splits and value in read)
            if moved.axes[value] is not None and (is_stored or is_small):
                moved.exits[value] = target if is_stored else None
            else:
                stuck |= roots[value]
            for op in marks if not is_stored and not is_small else ():
                self._obstacles.setdefault(str(op.leaf), obstacle)
        return moved, stuck

    def _slicing(self, op: Op, moved: Moved, count: int) -> Slicing | None:
        wanted = {place: axis for place, value in enumerate(op.inputs) if (axis := moved.axes.get(value)) is not None}
        if (
            op.effects
            or op in self._scans
            or (calls.runs_at_most_once(op) and not self._targets.keys().isdisjoint(op.inputs))
        ):
            return None
        slicing = slicing_into(op, wanted, count) if wanted else Slicing({})
        # Partial results are stacked, so they must be small.
        largest = max(value.size for value in op.inputs)
        return None if slicing and slicing.reduces and op.outputs[0].size * count >= largest > count else slicing

    def _block_source(self, value: Value, axis: int, count: int) -> tuple[Op, Slicing] | None:
        """Weights are cheap to make again. Activations are not: the model would run a second time."""
        op = self._graph.producers.get(value)
        if op is None or op in self._moved or value in self._activations or self._decides(op):
            return None
        return block_source(op, value, axis, count)

    def _decides(self, op: Op) -> bool:
        """Whether `op` might come out otherwise in the forward loop than in the backward one."""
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
        count = scan.params["length"]
        indices = Value(jax.core.ShapedArray((count,), jnp.int32))
        ops = [Op("indices", (), (indices,), lambda: [jnp.arange(count, dtype=jnp.int32)])]
        if first := self._other_readings(scan, loop.overwritten):
            ops.append(wait_op([indices], first, [indices := indices.fresh()]))
        return [*ops, loop.op(indices)]

    def _other_readings(self, scan: Op, overwritten: list[Value]) -> list[Value]:
        """Numbers such as an L2 term, made from arrays that the loop overwrites. Unless they come first, XLA copies."""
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
