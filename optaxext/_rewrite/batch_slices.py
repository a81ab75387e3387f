"""Runs the forward and backward pass on one slice of the batch at a time, and adds up the gradients in float32.

This comes after differentiation, and follows the batch's axis by the axis rules, so it never changes what the loss
means: a mean still divides by the whole batch, and dropout draws the same bits. Where the examples meet, as in a
contrastive loss, a first loop gives what meets, and a second one runs the model again for the gradients. A model whose
examples meet in every layer, as under BatchNorm, cannot be sliced.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from optaxext._program import calls, versions
from optaxext._program.axis_rules import sum_dtype
from optaxext._program.batch_axis import Role, Split, follow_batch
from optaxext._program.blocks import Block
from optaxext._program.costs import product_flops
from optaxext._program.decisions import runs_once
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.slicing import run_block, slicing_into


@dataclasses.dataclass(frozen=True)
class Slices:
    """`count` equal slices along the first axis of the step's flat arguments at the positions `inputs`."""

    count: int
    inputs: tuple[int, ...]


class CannotSlice(Exception):
    """The batch does not provably separate."""


def slice_batch(model: Graph, slices: Slices) -> Graph:
    """For a model whose calls have been inlined."""
    if model.effects:
        raise CannotSlice
    batch = dict.fromkeys((model.inputs[at] for at in slices.inputs), 0)
    first = follow_batch(model, slices.count, {}, batch)
    blocked = [op for op in first.late if any(isinstance(first.roles.get(value), int) for value in op.inputs)]
    has_met = any(calls.has_product(op) and not first.is_first_late(op) for op in blocked)
    readers = [op for op in first.late if not has_met or first.is_first_late(op)]
    loop = _loop(model, first, slices.count, readers)
    exits = {value for op in loop for value in op.outputs}
    if not has_met:
        return _replaced(model, first, loop)

    rest = model.rebuilt([op for op in _without_results(model.ops, exits) if op.outputs])
    second = follow_batch(rest, slices.count, {}, batch, outside=exits)
    repeated = second.steps.keys() - set(first.late)
    if any(map(calls.has_product, second.late)) or any(map(runs_once, repeated)):
        raise CannotSlice
    return _replaced(rest, second, [*loop, *_loop(rest, second, slices.count, second.late)])


def sliced_flops(model: Graph, slices: Slices) -> int:
    """The arithmetic of the products that a first loop over these slices would hold."""
    split = follow_batch(model, slices.count, {}, dict.fromkeys((model.inputs[at] for at in slices.inputs), 0))
    return sum(map(product_flops, split.steps))


def _without_results(ops: Sequence[Op], taken: set[Value]) -> list[Op]:
    """`ops`, making other values in place of those that are `taken` from a loop."""
    return [op.on(op.inputs, [value.fresh() if value in taken else value for value in op.outputs]) for op in ops]


def _replaced(graph: Graph, split: Split, loops: Sequence[Op]) -> Graph:
    sliced = graph.rebuilt([*loops, *(op for op in graph.ops if op not in split.steps)])
    if sum(map(product_flops, sliced.ops)) > 2 * sum(map(product_flops, loops)):  # most of the model would run whole
        raise CannotSlice
    return sliced


def _loop(graph: Graph, split: Split, count: int, readers: Sequence[Op]) -> list[Op]:
    """The ops of one scan over the slices, which gives what the `readers` and the graph's results need of them."""
    wanted = dict.fromkeys([*(value for op in readers for value in op.inputs), *graph.results])
    exits = [value for value in wanted if value in split.roles]
    late = set(split.late)
    needed = graph.rebuilt([op for op in graph.ops if op not in late and op not in split.outside], exits)
    body = Graph.around(needed.ops, exits)
    if not any(op in split.steps and calls.has_product(op) for op in body.ops):
        raise CannotSlice
    # What does not depend on the batch is computed in the loop too, so that cast weights need not be stored.
    after = graph.rebuilt([op for op in graph.ops if op not in split.steps])
    if any(runs_once(op) and op in after.positions for op in body.ops):
        raise CannotSlice

    def run(*arguments: Any) -> list[Any]:
        def one_slice(totals: list[Any], index: Any) -> tuple[list[Any], None]:
            block = Block(index, 1, count)
            shares = _SliceRun(body, split, block, dict(zip(body.inputs, arguments, strict=True))).results()
            return [
                _joined(block, split.roles[value], *pair) for value, *pair in zip(exits, totals, shares, strict=True)
            ], None

        empty = [ad.zeros_like_aval(_total_type(value, split.roles[value])) for value in exits]
        totals, _ = lax.scan(one_slice, empty, jnp.arange(count, dtype=jnp.int32))
        return [total.astype(value.aval.dtype) for total, value in zip(totals, exits, strict=True)]

    closed = versions.without_dead_code(
        Graph(body.inputs, [Op("slices", body.inputs, tuple(exits), run)], exits).jaxpr()
    )
    return calls.retraced(Op("slices", body.inputs, tuple(exits)), Graph.of(closed).run)


def _total_type(value: Value, role: int | Role) -> Any:
    return value.aval.update(
        dtype=sum_dtype(value.aval.dtype) if role is Role.TERM else value.aval.dtype, weak_type=False
    )


def _joined(block: Block, role: int | Role, total: Any, share: Any) -> Any:
    if isinstance(role, int):
        return block.write(total, share, role)
    return total + share.astype(total.dtype) if role is Role.TERM else lax.convert_element_type(share, total.dtype)


@dataclasses.dataclass
class _SliceRun:
    """Runs a graph for one slice. `known` holds a block of each value that has an axis, and any other as it is."""

    graph: Graph
    split: Split
    block: Block
    known: dict[Value, Any]

    def results(self, roles: Sequence[int | Role | None] | None = None) -> list[Any]:
        """The graph's results, in the given `roles` or their own."""
        for op in self.graph.ops:
            self.known.update(zip(op.outputs, self._run(op), strict=True))
        roles = [self.split.roles.get(value) for value in self.graph.results] if roles is None else roles
        return [self._read(value, role) for value, role in zip(self.graph.results, roles, strict=True)]

    def _run(self, op: Op) -> Sequence[Any]:
        if (step := self.split.steps.get(op)) is None:
            return op.run([self._read(value, None) for value in op.inputs])
        operands = [self._read(value, role) for value, role in zip(op.inputs, step.operands, strict=True)]
        if step.slicing is not None:
            results = run_block(op, step.slicing, self.block, operands)
            # A block's share of a sum is wider than the op's own result, which a later op expects.
            return [_cast(result, value) for result, value in zip(results, op.outputs, strict=True)]
        if step.body is None:
            return op.run(operands)
        body, inside = step.body
        roles = [inside.roles.get(value) for value in body.inputs]
        constants, carries = calls.scan_parts(op)
        wanted = [*roles[constants : constants + carries], *map(inside.roles.get, body.results[carries:])]

        def iteration(*flat: Any) -> list[Any]:
            return _SliceRun(body, inside, self.block, dict(zip(body.inputs, flat, strict=True))).results(wanted)

        with op.context():
            return calls.run_scan(iteration, operands, constants, carries, **calls.scan_settings(op))

    def _read(self, value: Value, role: int | Role | None) -> Any:
        """`value` in a role that it may not have by itself: a block of a whole array, or one term of it."""
        own = self.known.get(value, value.constant)
        if role in (None, Role.SAME) or self.split.roles.get(value) == role:
            return own
        if role is Role.TERM:
            return jnp.where(self.block.start == 0, own, jnp.zeros_like(own))
        assert isinstance(role, int)
        return self._block_of(value, role)

    @functools.cached_property
    def _blocks(self) -> dict[tuple[Value, int], Any]:
        return {}

    def _block_of(self, value: Value, axis: int) -> Any:
        """Masks and random bits are made by blocks too, so that they never exist whole."""
        if (value, axis) not in self._blocks:
            op = self.graph.producers.get(value)
            slicing = None
            if op is not None and self._is_cheap_and_whole(op):
                slicing = slicing_into(op, {op.values.index(value): axis}, self.block.length)
            if op is None or slicing is None:
                self._blocks[value, axis] = self.block.read(self.known.get(value, value.constant), axis)
            else:
                operands = [self._read(each, slicing.axes.get(at)) for at, each in enumerate(op.inputs)]
                self._blocks[value, axis] = run_block(op, slicing, self.block, operands)[op.outputs.index(value)]
        return self._blocks[value, axis]

    def _is_cheap_and_whole(self, op: Op) -> bool:
        is_whole = all(self.split.roles.get(value) in (None, Role.SAME) for value in op.inputs)
        return is_whole and not (calls.has_product(op) or runs_once(op) or op.name in ("scan", "while"))


def _cast(array: Any, like: Value) -> Any:
    return array if array.dtype == like.aval.dtype else array.astype(like.aval.dtype)
