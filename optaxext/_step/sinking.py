"""Moves the work on a scanned leaf's gradient into the loop that computes the gradient."""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from optaxext._step.cuts import Cut, block_source, find_cut
from optaxext._step.exits import Homes
from optaxext._step.graph import Graph, Op, Value, scan_parts
from optaxext._step.loops import Loop, Moved
from optaxext._step.waiting import wait_op


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """The op that needs a leaf's whole stack. `is_early` if only a value that comes later keeps it out of the loop."""

    name: str
    is_early: bool


@dataclasses.dataclass
class Sunk:
    """What became of the scanned leaves."""

    values: set[Value] = dataclasses.field(default_factory=set)  # those that a loop now computes
    obstacles: dict[str, Obstacle] = dataclasses.field(default_factory=dict)


def sink(graph: Graph, leaves: Collection[str], params: Collection[Value], homes: Homes) -> Sunk:
    """Rewrites every scan of the model, for those of `leaves` that can be stepped in it."""
    sunk = Sunk()
    for scan in [op for op in graph.ops if op.name == "scan" and op.params["length"] > 1]:
        moved = Moved() if scan.turn is None else _Search(graph, scan, leaves, homes, sunk.obstacles).moved()
        derived = _from_parameters(graph, scan, params)
        if moved.cuts or derived:
            _replace(graph, scan, moved, Loop(graph, scan, moved, derived, params))
            sunk.values.update(moved.exits)
    return sunk


class _Search:
    """Follows a scan's stacked results as far as they can go block by block. One that gets stuck stays a result."""

    def __init__(
        self,
        graph: Graph,
        scan: Op,
        leaves: Collection[str],
        homes: Homes,
        obstacles: dict[str, Obstacle],
    ) -> None:
        self._graph, self._scan, self._leaves, self._homes, self._obstacles = graph, scan, leaves, homes, obstacles
        self._count = scan.params["length"]

    def moved(self) -> Moved:
        sources = set(self._scan.outputs[scan_parts(self._scan)[1] :])
        while True:
            moved, stuck = self._follow(sources)
            if not stuck:
                return moved
            sources -= stuck

    def _follow(self, sources: set[Value]) -> tuple[Moved, set[Value]]:
        moved = Moved(axes=dict.fromkeys(sources, 0))
        roots = {value: {value} for value in sources}
        late = set(self._scan.outputs) - sources
        gradients: dict[Value, list[Op]] = {value: [] for value in sources}
        readers: list[tuple[Value, Obstacle]] = []
        for op in self._graph.ops:
            inside = [value for value in op.inputs if value in moved.axes]
            cut, is_early = self._cut(op, moved) if inside else None, not late.isdisjoint(op.inputs)
            if cut is None or is_early:
                readers += [(value, Obstacle(op.name, cut is not None)) for value in inside]
                late.update(op.outputs if inside or is_early else ())
                continue
            moved.cuts[op] = cut
            own = set().union(*(roots[value] for value in inside))
            for source in own if op.leaf is not None else ():
                gradients[source].append(op)
            if cut.reduces:
                late.update(op.outputs)
            else:
                moved.axes |= {value: cut.axes.get(place) for place, value in enumerate(op.outputs, len(op.inputs))}
                roots |= dict.fromkeys(op.outputs, own)
        readers += [(value, Obstacle("the step's result", False)) for value in self._graph.results if value in roots]

        stuck = {
            source for source, ops in gradients.items() if not ops or any(op.leaf not in self._leaves for op in ops)
        }
        for value, obstacle in readers:
            marks = [op for source in roots[value] for op in gradients[source]]
            is_small = value.size <= self._count or all(value.size < op.outputs[0].size for op in marks)
            if moved.axes[value] is not None and (value in self._homes or is_small):
                moved.exits[value] = self._homes.get(value)
            else:
                stuck |= roots[value]
            for op in marks if value not in self._homes and not is_small else ():
                self._obstacles.setdefault(str(op.leaf), obstacle)
        return moved, stuck

    def _cut(self, op: Op, moved: Moved) -> Cut | None:
        wanted = {place: axis for place, value in enumerate(op.inputs) if (axis := moved.axes.get(value)) is not None}
        if op.name in ("fence", "wait", "gate") or (op.name in ("scan", "loop") and op.turn is not None):
            return None
        cut = find_cut(op, wanted, self._count) if wanted else Cut({})
        # Partial results are stacked, so they must be small.
        is_large = (
            cut and cut.reduces and op.outputs[0].size * self._count >= max(v.size for v in op.inputs) > self._count
        )
        return None if is_large else cut


def _from_parameters(graph: Graph, scan: Op, params: Collection[Value]) -> list[Value]:
    """The scanned inputs whose layers are made from the same layers of a parameter."""
    producers, count = graph.producers(), scan.params["length"]

    @functools.cache
    def is_derived(value: Value, axis: int) -> bool:
        if value not in producers or (source := block_source(producers[value], value, axis, count)) is None:
            return value in params
        op, cut = source
        return any(is_derived(each, cut.axes[place]) for place, each in enumerate(op.inputs) if place in cut.axes)

    return [value for value in scan.inputs[sum(scan_parts(scan)) :] if is_derived(value, 0)]


def _replace(graph: Graph, scan: Op, moved: Moved, replacement: Loop) -> None:
    count = scan.params["length"]
    indices = Value(jax.core.ShapedArray((count,), jnp.int32))
    numbering = Op("indices", [], [indices], function=lambda: [jnp.arange(count, dtype=jnp.int32)])
    loop = replacement.op(indices)
    graph.ops = [*(loop if op is scan else op for op in graph.ops if op not in moved.cuts), numbering]
    graph.tidy()
    if first := _other_readings(graph, loop, [home for home in moved.exits.values() if home is not None]):
        loop.inputs[0] = Value(indices.aval)
        graph.ops.append(wait_op([indices], first, loop.inputs[:1]))
        graph.tidy()


def _other_readings(graph: Graph, loop: Op, homes: list[Value]) -> list[Value]:
    """Numbers such as an L2 term, made from arrays that `loop` overwrites. Unless they come first, XLA copies those."""
    later, arrays, numbers = graph.descendants(loop.outputs), set(homes), []
    for op in graph.ops:
        if op.name not in ("scan", "loop") and not arrays.isdisjoint(op.inputs) and later.isdisjoint(op.outputs):
            arrays.update(value for value in op.outputs if value.size > 1)
            numbers += [value for value in op.outputs if value.size == 1]
    users = graph.users()
    return [value for value in numbers if value in users or value in graph.results]
