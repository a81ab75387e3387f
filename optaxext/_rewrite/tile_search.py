"""Puts each large intermediate inside the loops that reduce it to something small.

An op that makes a stored value from a recomputable one starts a loop. The loop computes that operand's blocks from
stored values, and takes in the later ops that read the same blocks. An op that it cannot take starts another loop,
which computes them again. So logits can go by tokens for their softmax, and by vocabulary for their weight's gradient.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES
from optaxext._program.costs import device_bytes, flops_per_byte, product_flops
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.large_values import find_pinned, find_recomputable, is_tileable
from optaxext._program.slicing import Slicing, find_slicing
from optaxext._rewrite.tile_loops import Retile, TileLoop, accumulator_bytes

_HELD_BYTE = 64  # a loop's cost is in bytes of memory traffic, and to hold a byte costs so many
# A weight's gradient, and any other array, of up to so many tiles is held if that saves work.
AFFORDABLE_SUM, AFFORDABLE = 8, 4
_SMALL_SUM = 3  # so many of its accumulators fit in a tile


def loop_large_values(graph: Graph, threshold: float, max_bytes: float, retile: Retile, apart: Collection[Op]) -> Graph:
    """Values above `threshold` go in tiles of `max_bytes`. The ops in `apart` share no loop with other results."""
    return _Search(graph, threshold, max_bytes, retile, apart).tiled()


@dataclasses.dataclass
class _Draft:
    """A loop as it grows. `whole` are the recomputable values that it cannot make by blocks."""

    slicings: dict[Op, Slicing] = dataclasses.field(default_factory=dict)
    axes: dict[Value, int] = dataclasses.field(default_factory=dict)
    late: set[Value] = dataclasses.field(default_factory=set)  # what exists only after the loop
    whole: list[Value] = dataclasses.field(default_factory=list)


class _Search:
    """`_ops` always holds a whole program in order. Recomputable ops stay in it, and go at the end if unread."""

    def __init__(self, graph: Graph, threshold: float, max_bytes: float, retile: Retile, apart: Collection[Op]) -> None:
        self._threshold, self._max_bytes, self._retile, self._apart = threshold, max_bytes, retile, apart
        self._pinned = find_pinned(graph, graph.results)
        self._recomputable = find_recomputable(graph, max_bytes, self._pinned, threshold)
        self._graph = graph = graph.rebuilt(sorted(graph.ops, key=self._is_recomputed))  # each just before its reader
        self._ops: list[Op | None] = list(graph.ops)
        self._positions, self._producers = dict(graph.positions), dict(graph.producers)
        self._users = {value: list(users) for value, users in graph.users.items()}

    def tiled(self) -> Graph:
        for op in self._graph.ops:
            self._place(op)
        return self._graph.rebuilt([op for op in self._ops if op is not None])

    def _is_recomputed(self, op: Op) -> bool:
        return bool(op.outputs) and all(value in self._recomputable for value in op.outputs)

    def _is_costly(self, value: Value) -> bool:
        return value in self._recomputable and self._recomputable[value].products > 0

    def _place(self, op: Op) -> None:
        """Gives `op` a loop, if it makes a stored value from a recomputable one and that pays."""
        while op in self._positions and not self._is_recomputed(op):
            read = [v for v in op.inputs if v in self._recomputable and not self._recomputable[v].is_view]
            largest = max(read, key=device_bytes, default=None)
            if largest is None or not (any(map(self._is_costly, read)) or largest.size > op.outputs[0].size):
                return
            options = [option for axis in range(len(largest.shape)) for option in self._options(op, largest, axis)]
            _, loop, whole = min(options, key=lambda option: option[0], default=(0, None, read))
            if loop is not None and not whole:
                self._insert(loop)
            for value in (value for value in whole if value in self._recomputable):
                for each in self._producers[value].outputs:  # an op is recomputed with all its results, or with none
                    del self._recomputable[each]
                self._pinned.add(value)
                self._place(self._producers[value])

    def _options(self, seed: Op, value: Value, axis: int) -> Iterator[tuple[float, TileLoop, list[Value]]]:
        for large_sums in (True, False):
            draft = _Draft()
            if not self._take(draft, seed, {seed.inputs.index(value): axis}, may_store=True):
                return
            loop = self._grown(draft, seed, large_sums)
            if loop.units > 1:
                yield self._cost(loop, draft.whole), loop, draft.whole
            if not any(loop.axes[value] is None and accumulator_bytes(value) > self._threshold for value in loop.exits):
                return

    def _take(self, draft: _Draft, op: Op, wanted: dict[int, int], may_store: bool = False) -> bool:
        """Adds `op` and the recomputable ops before it, or changes nothing."""
        if not is_tileable(op) or (slicing := find_slicing(op, wanted)) is None:
            return False
        slicings, axes, pending, whole = {op: slicing}, dict[Value, int](), [op], []
        while pending:
            each = pending.pop()
            for place, value in enumerate(each.inputs):
                axis, known = slicings[each].axes.get(place), axes.get(value, draft.axes.get(value))
                if axis is not None and axis == known:
                    continue
                if value in draft.late or (known is not None and value in draft.axes and not self._is_free(value)):
                    return False
                source = self._producers[value] if value in self._recomputable else None
                is_new = (
                    source is not None and axis is not None and source not in slicings and source not in draft.slicings
                )
                if source and is_new and (own := find_slicing(source, {source.values.index(value): axis or 0})):
                    slicings[source] = own
                    axes |= {
                        v: own.axes[at] for at, v in enumerate(source.outputs, len(source.inputs)) if at in own.axes
                    }
                    pending.append(source)
                elif source and not self._recomputable[value].is_view:
                    whole.append(value)
        if whole and not may_store:
            return False
        draft.slicings |= slicings
        draft.whole += whole
        draft.axes |= axes | {
            v: slicing.axes[at] for at, v in enumerate(op.outputs, len(op.inputs)) if at in slicing.axes
        }
        draft.late.update(value for value in op.outputs if value not in draft.axes)
        return True

    def _is_free(self, value: Value) -> bool:
        """Whether `value` is a view of the program's inputs, and so can be had whole before any loop."""
        own = self._recomputable.get(value)
        return (
            own is not None
            and own.is_view
            and not own.sources
            and all(each not in self._producers or self._is_free(each) for each in self._producers[value].inputs)
        )

    def _grown(self, draft: _Draft, seed: Op, large_sums: bool) -> TileLoop:
        """Takes in the ops up to the last reader of a large value of the loop's own."""

        def is_hot(value: Value) -> bool:
            if value in self._recomputable and not self._recomputable[value].is_view:
                return self._is_costly(value)
            return device_bytes(value) > self._threshold and value not in self._pinned and not self._is_free(value)

        def extend(values: Sequence[Value]) -> int:
            hot.update(filter(is_hot, values))
            return max(
                (self._positions.get(op, 0) for v in values if v in hot for op in self._users.get(v, ())), default=0
            )

        hot: set[Value] = set()
        first, end, wanted_ops = self._positions[seed], extend(list(draft.axes)), [seed]
        position = min([first, *(self._positions[self._producers[value]] for value in hot)])
        while (position := position + 1) <= end:
            op = self._ops[position]
            if op is None or op in draft.slicings or (position < first and not self._is_recomputed(op)):
                continue
            wanted = {place: draft.axes[value] for place, value in enumerate(op.inputs) if value in draft.axes}
            wanted = {place: axis for place, axis in wanted.items() if not self._is_free(op.inputs[place])}
            count = len(draft.axes)
            is_welcome = self._is_recomputed(op) or (op not in self._apart and seed not in self._apart)
            is_welcome &= large_sums or not self._is_large_sum(op, wanted)
            if wanted and is_welcome and self._take(draft, op, wanted):
                end = max(end, extend(list(draft.axes)[count:]))
                wanted_ops += [op] * (not self._is_recomputed(op) and not hot.isdisjoint(op.inputs))
            elif wanted or not draft.late.isdisjoint(op.inputs):
                draft.late.update(op.outputs)

        ops = self._with_sources(draft, wanted_ops)
        # A small weight's gradient is summed in the loop, since its operands would otherwise leave the loop whole.
        sums = [
            op
            for op, slicing in draft.slicings.items()
            if slicing.reduces
            and op.name in calls.PRODUCTS
            and (size := _SMALL_SUM * accumulator_bytes(op.outputs[0])) <= self._max_bytes
            and any(value in draft.axes and size <= device_bytes(value) for value in op.inputs)
        ]
        ops |= self._with_sources(draft, sums)
        return self._loop([(op, draft.slicings[op]) for op in sorted(ops, key=self._positions.__getitem__)])

    def _with_sources(self, draft: _Draft, wanted: Sequence[Op]) -> set[Op]:
        """With the ops of `draft` that make the blocks which those read."""
        ops, pending = set(wanted), list(wanted)
        while pending:
            op = pending.pop()
            sliced = [v for at, v in enumerate(op.inputs) if draft.axes.get(v, -1) == draft.slicings[op].axes.get(at)]
            pending += (new := {self._producers[value] for value in sliced} - ops)
            ops |= new
        return ops

    def _is_large_sum(self, op: Op, wanted: dict[int, int]) -> bool:
        slicing = find_slicing(op, wanted) if wanted and op.name in calls.PRODUCTS else None
        return slicing is not None and slicing.reduces and accumulator_bytes(op.outputs[0]) > self._threshold

    def _loop(self, steps: list[tuple[Op, Slicing]]) -> TileLoop:
        ops = {op for op, _ in steps}
        made = [value for op, _ in steps for value in op.outputs]
        exits = [value for value in made if value not in self._recomputable and self._is_needed(value, ops, {})]
        inner = [
            v
            for op, slicing in steps
            for v in op.outputs
            if v not in exits and not slicing.reduces and not self._is_free(v)
        ]
        return TileLoop(steps, exits, max(map(device_bytes, inner), default=1), self._max_bytes, self._retile)

    def _is_needed(self, value: Value, ops: set[Op], known: dict[Value, bool]) -> bool:
        """Whether anything reads `value` once `ops` are in a loop."""
        if value not in known:
            users = [op for op in self._users.get(value, ()) if op in self._positions]
            known[value] = value in self._pinned or any(
                any(self._is_needed(each, ops, known) for each in op.outputs)
                if self._is_recomputed(op)
                else op not in ops
                for op in users
            )
        return known[value]

    def _cost(self, loop: TileLoop, whole: Sequence[Value]) -> float:
        ops, known = {op for op, _ in loop.steps}, dict[Value, bool]()
        sums = [accumulator_bytes(value) for value in loop.exits if loop.axes[value] is None]
        reread = sum(device_bytes(value) for value, axis in loop.parts if axis is None) + 2 * sum(sums)
        again = [op for op, _ in loop.steps if self._is_recomputed(op) and self._is_needed(op.outputs[0], ops, known)]
        share = loop.largest / max(value.nbytes for value in loop.axes)
        redone = sum(
            share * product_flops(op) / flops_per_byte(op) + 2 * device_bytes(op.outputs[0])
            for op in again
            if calls.has_product(op)
        )
        spilled = [
            v for v in loop.exits if loop.axes[v] is not None and v not in self._pinned and not self._ends_pinned(v)
        ]
        sizes = [(size, AFFORDABLE_SUM) for size in sums] + [(device_bytes(v), AFFORDABLE) for v in [*whole, *spilled]]
        held = sum(size for size, tiles in sizes if size > max(self._threshold, tiles * self._max_bytes))
        return loop.wanted_count * reread + redone + _HELD_BYTE * held + loop.largest * loop.is_too_large

    def _ends_pinned(self, value: Value) -> bool:
        users = self._users.get(value, ())
        return len(users) == 1 and users[0].name in COPIES | {"add_any"}

    def _insert(self, loop: TileLoop) -> None:
        """Puts the loop in the place of its last op, and behind it whatever needs its results."""
        new = loop.op()
        gone = {op for op, _ in loop.steps if not self._is_recomputed(op)}
        first, last = (pick(self._positions[op] for op in gone) for pick in (min, max))
        later, before, behind = {value for op in gone for value in op.outputs}, [], list[Op]()
        for op in (op for op in self._ops[first : last + 1] if op is not None and op not in gone):
            if later.isdisjoint(op.inputs) and not (op.effects and any(each.effects for each in behind)):
                before.append(op)
            else:
                later.update(op.outputs)
                behind.append(op)
        ops = [*before, new, *behind]
        self._ops[first : last + 1] = [*ops, *[None] * (last + 1 - first - len(ops))]
        for op in gone:
            del self._positions[op]
        self._positions |= {op: position for position, op in enumerate(ops, first)}
        self._producers |= dict.fromkeys(new.outputs, new)
        for value in new.inputs:
            self._users.setdefault(value, []).append(new)
