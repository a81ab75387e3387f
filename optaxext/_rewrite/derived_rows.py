"""Has a scan make one row of a derived stack in each iteration, so that the stack never exists whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from optaxext._program import calls
from optaxext._program.blocks import Block
from optaxext._program.derived import Derived
from optaxext._program.graph import Op, Value
from optaxext._program.slicing import Slicing, block_source, run_block
from optaxext._rewrite.xla import in_place


def with_own_rows(scan: Op, derived: Derived, made: Sequence[Value], guards_reads: bool) -> list[Op]:
    """Returns `scan`, making its rows of the stacks in `made` itself.

    With `guards_reads`, it reads a half-precision stack so that XLA:CPU cannot widen all of it before the loop.
    """
    if not made:
        return [scan]
    stacks, length = calls.scanned_inputs(scan), scan.params["length"]
    rows = _Rows(derived, length, guards_reads)
    for value in made:
        rows.add(value, 0)
    constants, carries = calls.scan_parts(scan)
    unscanned = scan.inputs[: constants + carries]  # which may hold one of the stacks too
    unchanged = [value for value in stacks if value not in made]
    inputs = list(dict.fromkeys([*rows.whole, *rows.scanned, *unscanned, *unchanged]))

    def run(*arrays: Any) -> list[Any]:
        whole = dict(zip(inputs, arrays, strict=True))
        fixed = [whole[value] for value in unscanned]

        def iteration(carry: list[Any], own: Any) -> tuple[list[Any], list[Any]]:
            index, others, blocks = own
            known = dict(zip(unchanged, others, strict=True)) | rows.run(made, whole, blocks, index)
            results = calls.programs(scan)[0].run(*fixed[:constants], *carry, *(known[value] for value in stacks))
            return results[:carries], results[carries:]

        blocks = [_in_blocks(whole[value], length) for value in rows.scanned]
        scanned = jnp.arange(length, dtype=jnp.int32), [whole[value] for value in unchanged], blocks
        last, stacked = lax.scan(iteration, fixed[constants:], scanned, **calls.scan_settings(scan))
        return [*last, *stacked]

    return calls.retraced(scan, run, inputs)


def _in_blocks(stack: Any, count: int) -> Any:
    return stack if len(stack) == count else stack.reshape(count, -1, *stack.shape[1:])


@dataclasses.dataclass
class _Rows:
    """How one iteration of a scan makes its rows of derived stacks.

    Attributes:
        steps: The op that makes a block of a value along an axis, with its slicing. None if the block is read.
        whole: The arrays that an iteration reads whole, or by index.
        scanned: The arrays of which the scan hands it a row.
    """

    derived: Derived
    length: int
    guards_reads: bool
    steps: dict[tuple[Value, int], tuple[Op, Slicing] | None] = dataclasses.field(default_factory=dict)
    whole: dict[Value, None] = dataclasses.field(default_factory=dict)
    scanned: dict[Value, None] = dataclasses.field(default_factory=dict)

    def _is_guarded(self, value: Value) -> bool:
        return self.guards_reads and self.derived.needs_copy(value)

    def add(self, value: Value, axis: int | None) -> None:
        """Notes how to get a block of `value` along `axis`, or with None all of it."""
        if axis is None:
            self.whole[value] = None
            return
        if (value, axis) in self.steps:
            return
        maker = self.derived.maker(value)
        step = self.steps[value, axis] = None if maker is None else block_source(maker, value, axis, self.length)
        if step is not None:
            op, slicing = step
            for place, operand in enumerate(op.inputs):
                self.add(operand, slicing.axes.get(place))
        elif axis == 0 and not self._is_guarded(value):
            self.scanned[value] = None
        else:
            self.whole[value] = None

    def run(self, wanted: Sequence[Value], whole: dict[Value, Any], scanned: Sequence[Any], index: Any) -> Any:
        """Returns the row number `index` of each `wanted` stack."""
        block, blocks = Block(index, 1, self.length), dict[tuple[Value, int], Any]()

        rows = dict(zip(self.scanned, scanned, strict=True))

        def part(value: Value, axis: int | None) -> Any:
            if axis is None:
                return whole[value]
            if (value, axis) not in blocks:
                blocks[value, axis] = make(value, axis)
            return blocks[value, axis]

        def make(value: Value, axis: int) -> Any:
            if (step := self.steps[value, axis]) is not None:
                op, slicing = step
                operands = [part(each, slicing.axes.get(place)) for place, each in enumerate(op.inputs)]
                return run_block(op, slicing, block, operands)[op.outputs.index(value)]
            if axis == 0 and value in self.scanned:
                return rows[value].reshape(block.shape(value.shape, 0))
            shape = block.shape(value.shape, axis)
            return in_place.read(whole[value], {axis: index * shape[axis]}, shape, self._is_guarded(value))

        return {value: lax.squeeze(part(value, 0), (0,)) for value in wanted}
