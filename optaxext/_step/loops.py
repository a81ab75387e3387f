"""A scan that also runs, in each trip, one block of the ops around it."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from optaxext._step import in_place
from optaxext._step.blocks import Block, on_mesh_of, scan_settings
from optaxext._step.cuts import Cut, block_source
from optaxext._step.graph import Graph, Op, Value, scan_parts
from optaxext._step.threads import REDUCTIONS

# A value's block along an axis, or with None the whole value.
Part = tuple[Value, int | None]


@dataclasses.dataclass
class Moved:
    """The ops that move from after a scan into it."""

    cuts: dict[Op, Cut] = dataclasses.field(default_factory=dict)
    axes: dict[Value, int | None] = dataclasses.field(default_factory=dict)  # of all that exists only in the loop
    # What the rest of the step needs of those, each with the argument that it overwrites, if there is one.
    exits: dict[Value, Value | None] = dataclasses.field(default_factory=dict)


class Loop:
    """Replaces `scan` and the `moved` ops. What they read is computed block by block too, where that can be done.

    So the loop reads a cast or transposed weight from the weight itself. It must: the weight is overwritten in the
    carry, and XLA would keep a copy of the stack for anything else that still read it.
    """

    def __init__(
        self, graph: Graph, scan: Op, moved: Moved, derived: Sequence[Value], params: Collection[Value]
    ) -> None:
        """`derived` are the scanned inputs that come from parameters."""
        self._scan, self._moved, self._derived, self._params = scan, moved, derived, params
        self._count = scan.params["length"]
        self._homes = {value: home for value, home in moved.exits.items() if home is not None}
        self._stacked = [value for value, home in moved.exits.items() if home is None]
        self._partial = [op for op, cut in moved.cuts.items() if cut.reduces]
        self._steps, read = self._trace_back(graph)
        own = [value for value in scan.inputs if value not in derived or value in scan.inputs[: sum(scan_parts(scan))]]
        self._inputs = list(dict.fromkeys([*own, *read, *self._homes.values()]))
        self._kept = [value for value in scan.outputs if value not in moved.axes]

    def op(self, indices: Value) -> Op:
        """`indices` numbers the trips. It is an input so that the loop can be made to wait."""
        outputs = [*self._kept, *self._homes, *self._stacked, *(op.outputs[0] for op in self._partial)]
        return Op("loop", [indices, *self._inputs], outputs, function=self._run, turn=self._scan.turn)

    def _trace_back(self, graph: Graph) -> tuple[list[tuple[Op, Cut]], list[Value]]:
        """The ops of a trip in order, and what they read from outside the loop."""
        wanted: dict[Value, dict[int | None, None]] = {value: {0: None} for value in self._derived}
        steps = []
        for op in reversed(graph.ops):
            own = [(op, self._moved.cuts[op])] if op in self._moved.cuts else []
            for value in op.outputs:
                for axis in [] if value in self._moved.axes else list(wanted.get(value, ())):
                    if axis is not None and (step := block_source(op, value, axis, self._count)):
                        del wanted[value][axis]
                        own.append(step)
            for each, cut in own:
                for place, value in enumerate(each.inputs):
                    wanted.setdefault(value, {})[cut.axes.get(place)] = None
            steps += own
        return steps[::-1], [value for value, axes in wanted.items() if axes and value not in self._moved.axes]

    def _run(self, indices: jax.Array, *arguments: Any) -> list[Any]:
        whole = dict(zip(self._inputs, arguments, strict=True))
        constants, carries = scan_parts(self._scan)
        first = [whole[value] for value in self._scan.inputs[constants : constants + carries]]
        rows = [None if value in self._derived else whole[value] for value in self._scan.inputs[constants + carries :]]

        weights = [
            whole[value] for value in self._derived if value in self._params and value not in self._homes.values()
        ]

        def body(carry: Any, row: Any) -> tuple[Any, Any]:
            block = in_place.without_casts(Block(row[0], self._count), weights)
            return self._trip(whole, block, carry[0], carry[1], row[1])

        (last, overwritten), (kept, stacked, partial) = lax.scan(
            body, (first, [whole[home] for home in self._homes.values()]), (indices, rows), **scan_settings(self._scan)
        )
        joined = [self._joined(value, blocks) for value, blocks in zip(self._stacked, stacked, strict=True)]
        totals = [REDUCTIONS[op.name](each, (0,)) for op, each in zip(self._partial, partial, strict=True)]
        return [*last, *kept, *overwritten, *joined, *totals]

    def _trip(self, whole: Mapping[Value, Any], block: Block, carry: Any, held: Any, rows: Any) -> tuple[Any, Any]:
        axes, (constants, carries) = self._moved.axes, scan_parts(self._scan)
        carried = {(home, axes[value]): array for (value, home), array in zip(self._homes.items(), held, strict=True)}
        parts: dict[Part, Any] = {}

        def part(value: Value, axis: int | None) -> Any:
            if (value, axis) not in parts:
                array = carried.get((value, axis), parts.get((value, None), whole.get(value)))
                is_stored = (value, axis) in carried or (value in self._params and value.aval.dtype.itemsize < 4)
                read = in_place.read if is_stored else Block.read
                parts[value, axis] = array if axis is None else read(block, array, axis)
            return parts[value, axis]

        def run(steps: Sequence[tuple[Op, Cut]]) -> None:
            for op, cut in steps:
                results = block.run(op, cut, [part(value, cut.axes.get(at)) for at, value in enumerate(op.inputs)])
                for place, (value, result) in enumerate(zip(op.outputs, results, strict=True), len(op.inputs)):
                    parts.setdefault((value, cut.axes.get(place)), result)

        run([step for step in self._steps if step[0] not in self._moved.cuts])
        scanned = zip(self._scan.inputs[constants + carries :], rows, strict=True)
        rows = [lax.squeeze(part(value, 0), (0,)) if row is None else row for value, row in scanned]
        fixed = [whole[value] for value in self._scan.inputs[:constants]]
        results = jaxpr_as_fun(self._scan.params["jaxpr"])(*fixed, *carry, *rows)
        layers = dict(zip(self._scan.outputs[carries:], results[carries:], strict=True))
        parts.update({(value, 0): lax.expand_dims(layer, (0,)) for value, layer in layers.items() if value in axes})
        run([step for step in self._steps if step[0] in self._moved.cuts])

        pairs = zip(self._homes, held, strict=True)
        held = [in_place.write(block, array, part(value, axes[value]), axes[value] or 0) for value, array in pairs]
        kept = [layer for value, layer in layers.items() if value not in axes]
        stacked = [part(value, axes[value]) for value in self._stacked]
        return (results[:carries], held), (kept, stacked, [part(op.outputs[0], None) for op in self._partial])

    def _joined(self, value: Value, blocks: jax.Array) -> jax.Array:
        with on_mesh_of(blocks):
            return jnp.moveaxis(blocks, 0, self._moved.axes[value] or 0).reshape(value.shape)
