"""A scan that also runs, in each iteration, one block of the ops around it."""

import dataclasses
import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._program import calls
from optaxext._program.axis_rules import reduction_of, sum_dtype
from optaxext._program.blocks import Block, on_mesh_of
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.slicing import Slicing, run_block
from optaxext._rewrite.xla import in_place

# A value's block along an axis, or with None the whole value.
Part = tuple[Value, int | None]
BlockSource = Callable[[Value, int, int], tuple[Op, Slicing] | None]


def scans_arrays(op: Op) -> bool:
    """Whether there is a scan in `op` that does more than count."""
    scans = (each for each in calls.nested_ops(op) if each.name == "scan")
    return any(len(value.shape) > 1 for scan in scans for value in calls.scanned_inputs(scan))


@dataclasses.dataclass(frozen=True)
class Region:
    """A block of a block of `buffer`, and so on. Each split is an axis, the number of blocks, and which one."""

    buffer: Value
    splits: tuple[tuple[int, int, Value], ...] = ()

    def narrowed(self, axis: int, count: int, index: Value) -> "Region":
        return Region(self.buffer, (*self.splits, (axis, count, index)))

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.buffer, *(index for _, _, index in self.splits)

    def read(self, is_guarded: bool) -> Op:
        shape, _ = self._bounds([0] * len(self.splits))

        def read(buffer: Any, *indices: Any) -> list[Any]:
            return [in_place.read(buffer, self._bounds(indices)[1], shape, is_guarded)]

        return Op("read", self.operands, (Value(self.buffer.aval.update(shape=shape)),), read, {"region": self})

    def write(self, block: Value) -> Op:
        def write(block: Any, buffer: Any, *indices: Any) -> list[Any]:
            return [in_place.write(buffer, block, self._bounds(indices)[1])]

        return Op("write", (block, *self.operands), (self.buffer.fresh(),), write)

    def _bounds(self, indices: Sequence[Any]) -> tuple[tuple[int, ...], dict[int, Any]]:
        shape, starts = list(self.buffer.shape), dict[int, Any]()
        for (axis, count, _), index in zip(self.splits, indices, strict=True):
            shape[axis] //= count
            offset = index if shape[axis] == 1 else index * shape[axis]
            starts[axis] = starts[axis] + offset if axis in starts else offset
        return tuple(shape), starts


@dataclasses.dataclass(frozen=True)
class Moved:
    """The ops that move from after a scan into it."""

    slicings: dict[Op, Slicing]
    axes: dict[Value, int | None]  # of all that exists only in the loop
    exits: dict[Value, Region | None]  # what the rest of the step needs of those, each with what it overwrites


def _with_writes(body: Graph, regions: Mapping[int, Region]) -> Graph:
    """Writes the results at these positions into their regions, unless an inner loop has done that."""
    ops, results = list(body.ops), list(body.results)
    for at, region in regions.items():
        if results[at].shape != region.buffer.shape:
            ops.append(region.write(results[at]))
            results[at] = ops[-1].outputs[0]
    return Graph(body.inputs, ops, results)


class Loop:
    """Replaces `scan` and the `moved` ops. What they read is computed block by block too, where that can be done.

    So the loop reads a cast or transposed weight from the weight itself. It must: the weight is overwritten in the
    carry, and XLA would keep a copy of the stack for anything else that still read it.

    Attributes:
        overwritten: The buffers that it carries.
        buffers: The exits that are written into a part of a buffer, each with the buffer's new value.
    """

    def __init__(
        self,
        graph: Graph,
        scan: Op,
        moved: Moved,
        derived: Sequence[Value],
        params: Collection[Value],
        block_source: BlockSource,
        sink_inside: Callable[[Graph, Collection[Value], Mapping[int, Region]], Graph],
    ) -> None:
        """`derived` are the scanned inputs that come from `params`. `sink_inside` rewrites a body that scans them."""
        self._graph, self._scan, self._moved, self._derived, self._params = graph, scan, moved, derived, params
        self._count, self._index = scan.params["length"], Value(jax.core.ShapedArray((), jnp.int32))
        self._stored = {value: target for value, target in moved.exits.items() if target is not None}
        self._stacked = [value for value, target in moved.exits.items() if target is None]
        self._partial = [op for op, slicing in moved.slicings.items() if slicing.reduces]
        self._kept = [value for value in scan.outputs if value not in moved.axes]
        self.overwritten = [target.buffer for target in self._stored.values()]
        self.buffers = {value: target.buffer.fresh() for value, target in self._stored.items() if target.splits}
        self._steps, self._outside = self._trace_back(block_source)
        self._body, self._fixed = self._new_body(sink_inside)

    def op(self, indices: Value) -> Op:
        """`indices` numbers the iterations. It is an input so that the loop can be made to wait."""
        (constants, carries), rows = calls.scan_parts(self._scan), calls.scanned_inputs(self._scan)
        first, own = self._scan.inputs[constants : constants + carries], [v for v in rows if v not in self._derived]
        stored = [self.buffers.get(value, value) for value in self._stored]
        outputs = (*self._kept[:carries], *stored, *self._kept[carries:], *self._stacked)
        inputs = (*self._fixed, *first, *self.overwritten, indices, *own)
        totals = tuple(op.outputs[0] for op in self._partial)
        return Op("loop", inputs, outputs + totals, self._run, effects=self._scan.effects)

    def _trace_back(self, block_source: BlockSource) -> tuple[list[tuple[Op, Slicing]], list[Part]]:
        """Returns the ops of an iteration in order, and what they read from outside the loop."""
        positions, producers = self._graph.positions, self._graph.producers
        steps = [(positions[op], op, slicing) for op, slicing in self._moved.slicings.items()]
        pending: list[tuple[int, int, Value, int | None]] = []
        seen: set[Part] = set()

        def want(parts: Sequence[Part]) -> None:
            for value, axis in parts:
                if value not in self._moved.axes and (value, axis) not in seen:
                    seen.add((value, axis))
                    position = positions[producers[value]] if value in producers else -1
                    heapq.heappush(pending, (-position, len(seen), value, axis))  # the latest comes first

        want([(value, 0) for value in self._derived])
        for _, op, slicing in list(steps):
            want([(value, slicing.axes.get(place)) for place, value in enumerate(op.inputs)])
        outside, made = [], set[Part]()
        while pending:
            position, _, value, axis = heapq.heappop(pending)
            if (value, axis) in made:
                continue
            if axis is None or value in self._params or (source := block_source(value, axis, self._count)) is None:
                outside.append((value, axis))
                continue
            op, slicing = source
            steps.append((-position, op, slicing))
            made.update((each, slicing.axes.get(place)) for place, each in enumerate(op.outputs, len(op.inputs)))
            want([(each, slicing.axes.get(place)) for place, each in enumerate(op.inputs)])
        return [(op, slicing) for _, op, slicing in sorted(steps, key=lambda step: step[0])], outside

    def _new_body(self, sink_inside: Any) -> tuple[Graph, list[Value]]:
        """Returns the new scan's body, and the values that are the same in every iteration."""
        (body,), (constants, carries) = calls.programs(self._scan), calls.scan_parts(self._scan)
        # Each buffer is carried. An iteration reads and writes its own region of the carried one.
        outer = [self._narrowed(target, self._moved.axes[value]) for value, target in self._stored.items()]
        writes = [Region(region.buffer.fresh(), region.splits) for region in outer]
        reads = self._reads(dict(zip(outer, writes, strict=True)))
        parts = [reads[part].outputs[0] if part in reads else part[0] for part in self._outside]

        carry = [value.fresh() for value in body.inputs[constants : constants + carries]]
        pairs = zip(body.inputs[constants + carries :], calls.scanned_inputs(self._scan), strict=True)
        rows = [inner.fresh() for inner, stack in pairs if stack not in self._derived]
        inputs = (self._index, *parts, *self._scan.inputs[:constants], *carry, *rows)
        work = Op("iteration", inputs, self._result_types(body, carries), self._iteration, effects=self._scan.effects)
        is_nested = any(map(scans_arrays, body.ops))
        ops = [*reads.values(), *(calls.retraced(work, self._iteration) if is_nested else [work])]

        varying = [*carry, *(region.buffer for region in writes), self._index, *rows]
        needed = [*Graph.around(ops, work.outputs).inputs, *(value for region in writes for value in region.operands)]
        fixed = [value for value in dict.fromkeys(needed) if value not in varying]
        graph = Graph([*fixed, *varying], ops, work.outputs)
        if is_nested:
            stacks = []
            for (value, _), read in reads.items():
                if value in self._params or read.inputs[0] in varying:
                    stacks.append(read.outputs[0])
            graph = sink_inside(graph, stacks, dict(enumerate(writes, carries)))
        return _with_writes(graph, dict(enumerate(writes, carries))), fixed

    def _reads(self, carried: Mapping[Region, Region]) -> dict[Part, Op]:
        """The ops that read an iteration's blocks of outside values, from the `carried` buffer where there is one."""
        reads: dict[Part, Op] = {}
        for value, axis in self._outside:
            if axis is None:
                continue
            source = self._graph.producers.get(value)
            whole = source.params["region"] if source and source.name == "read" else Region(value)
            region = self._narrowed(whole, axis)
            is_narrow = value in self._params and value.aval.dtype.itemsize < 4
            reads[value, axis] = carried.get(region, region).read(is_guarded=region in carried or is_narrow)
        return reads

    def _narrowed(self, region: Region, axis: int | None) -> Region:
        return region.narrowed(axis or 0, self._count, self._index)

    def _result_types(self, body: Graph, carries: int) -> tuple[Value, ...]:
        def block(value: Value) -> Value:
            return Value(
                value.aval.update(shape=Block(0, 1, self._count).shape(value.shape, self._moved.axes[value] or 0))
            )

        layers = zip(self._scan.outputs[carries:], body.results[carries:], strict=True)
        return (
            *(value.fresh() for value in body.results[:carries]),
            *map(block, self._stored),
            *(inner.fresh() for outer, inner in layers if outer not in self._moved.axes),
            *map(block, self._stacked),
            *(Value(op.outputs[0].aval.update(dtype=sum_dtype(op.outputs[0].aval.dtype))) for op in self._partial),
        )

    def _iteration(self, index: jax.Array, *arguments: Any) -> list[Any]:
        """Runs the scan's own body between the blocks of the ops before and after it."""
        axes, (constants, carries), block = self._moved.axes, calls.scan_parts(self._scan), Block(index, 1, self._count)
        parts, rest = dict(zip(self._outside, arguments, strict=False)), arguments[len(self._outside) :]

        def part(value: Value, axis: int | None) -> Any:
            if (value, axis) not in parts:
                parts[value, axis] = block.read(parts[value, None], axis or 0)
            return parts[value, axis]

        def run(is_moved: bool) -> None:
            for op, slicing in self._steps:
                if (op in self._moved.slicings) != is_moved:
                    continue
                operands = [part(value, slicing.axes.get(place)) for place, value in enumerate(op.inputs)]
                results = run_block(op, slicing, block, operands)
                for place, (value, result) in enumerate(zip(op.outputs, results, strict=True), len(op.inputs)):
                    parts.setdefault((value, slicing.axes.get(place)), result)

        run(is_moved=False)
        own = iter(rest[constants + carries :])
        scanned = calls.scanned_inputs(self._scan)
        rows = [lax.squeeze(part(value, 0), (0,)) if value in self._derived else next(own) for value in scanned]
        results = calls.programs(self._scan)[0].run(*rest[: constants + carries], *rows)
        layers = dict(zip(self._scan.outputs[carries:], results[carries:], strict=True))
        parts.update({(value, 0): lax.expand_dims(layer, (0,)) for value, layer in layers.items() if value in axes})
        run(is_moved=True)
        partials = [part(op.outputs[0], None) for op in self._partial]
        return [
            *results[:carries],
            *(part(value, axes[value]) for value in self._stored),
            *(layer for value, layer in layers.items() if value not in axes),
            *(part(value, axes[value]) for value in self._stacked),
            *(partial.astype(sum_dtype(partial.dtype)) for partial in partials),
        ]

    def _run(self, *arguments: Any) -> list[Any]:
        fixed, carries = len(self._fixed), calls.scan_parts(self._scan)[1] + len(self._stored)
        weights = [
            array
            for value, array in zip(self._fixed, arguments, strict=False)
            if value in self._derived and value in self._params
        ]

        def body(*flat: Any) -> Sequence[Any]:
            index = in_place.without_casts(flat[fixed + carries], weights)
            return self._body.run(*flat[: fixed + carries], index, *flat[fixed + carries + 1 :])

        results = calls.run_scan(body, arguments, fixed, carries, **calls.scan_settings(self._scan))
        kept = len(self._kept) + len(self._stored)
        stacked, partial = results[kept : kept + len(self._stacked)], results[kept + len(self._stacked) :]
        joined = [self._joined(value, blocks) for value, blocks in zip(self._stacked, stacked, strict=True)]
        totals = [
            reduction_of(op).along(each, (0,)).astype(op.outputs[0].aval.dtype)
            for op, each in zip(self._partial, partial, strict=True)
        ]
        return [*results[:kept], *joined, *totals]

    def _joined(self, value: Value, blocks: jax.Array) -> jax.Array:
        with on_mesh_of(blocks):
            return jnp.moveaxis(blocks, 0, self._moved.axes[value] or 0).reshape(value.shape)
