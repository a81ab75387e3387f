"""Follows the batch's axis through a forward and backward pass, to find what can run on one slice at a time.

Unlike `find_slicing`, it lets a sum over the batch go on through linear ops, as a weight's gradient does on its way
out of a scan.
"""

import dataclasses
import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jax import lax

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES, RULES
from optaxext._program.decisions import is_float
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.slicing import Slicing, slicing_into

_BARRIERS = ("fence", "optimization_barrier", "wait")
_LINEAR = COPIES | {"broadcast_in_dim", "neg", "reduce_sum", "rev", "slice", "split", "unstack"}
_JOINING = frozenset({"add", "add_any", "concatenate", "pad", "stack", "sub"})  # linear in all operands together
_INDEXING = frozenset({"dynamic_slice", "dynamic_update_slice", "scatter-add"})  # likewise, but for their indices


class Role(enum.Enum):
    """What a slice has of a value that is not split along an axis."""

    SAME = enum.auto()  # all of it, though only inside the loop
    TERM = enum.auto()  # a term: the value is the sum of those of all slices


Roles = Mapping[Value, int | Role]  # an axis, along which a slice has a block, or a `Role`


class Step(NamedTuple):
    """How an op runs for one slice: by blocks with a `slicing`, as a scan with a `body`, or else as it is."""

    operands: list[int | Role | None]
    results: list[int | Role | None]
    slicing: Slicing | None = None
    body: "tuple[Graph, Split] | None" = None


@dataclasses.dataclass
class Split:
    """A graph's ops, by how they depend on the batch. Those that are in none of these read no slice.

    Attributes:
        roles: Of the values that exist only for one slice at a time.
        steps: The ops that make those.
        late: The ops that have to wait for all slices, in order.
        outside: The ops that read an earlier loop's results, and no slice.
    """

    roles: dict[Value, int | Role]
    steps: dict[Op, Step] = dataclasses.field(default_factory=dict)
    late: list[Op] = dataclasses.field(default_factory=list)
    outside: set[Op] = dataclasses.field(default_factory=set)
    after: set[Value] = dataclasses.field(default_factory=set)  # what the late ops make

    def is_first_late(self, op: Op) -> bool:
        """Whether a late op reads nothing that another one makes."""
        return self.after.isdisjoint(op.inputs)


def follow_batch(
    graph: Graph, count: int, roles: Roles, batch: Mapping[Value, int], outside: Collection[Value] = ()
) -> Split:
    """Splits `graph` for `count` slices.

    Args:
        graph: A program without calls.
        count: The number of slices.
        roles: Those of its inputs, if it is the body of a scan. Only there do terms go on.
        batch: The whole inputs that hold the batch, with its axis. What is made of them without a product stays
            whole, so that a count of the batch's tokens is known before the loop.
        outside: The results of an earlier loop.
    """
    split, batch, outside = Split(dict(roles)), dict(batch), set(outside)
    for op in graph.ops:
        own = [split.roles.get(value) for value in op.inputs]
        axes = [batch.get(value) if role is None else role for value, role in zip(op.inputs, own, strict=True)]
        is_inside = any(role is not None for role in own)
        if not split.after.isdisjoint(op.inputs) or (Role.TERM in own and not roles):
            step = None
        elif is_inside:
            step = _step(op, axes if op.name == "scan" else own, count)
        elif not outside.isdisjoint(op.inputs):
            split.outside.add(op)
            outside.update(op.outputs)
            continue
        else:
            step = _step(op, axes, count) if any(axis is not None for axis in axes) else None
            if step is None or not (calls.has_product(op) or op.name == "gather"):
                results = zip(op.outputs, step.results if step else (), strict=False)
                batch |= {value: axis for value, axis in results if isinstance(axis, int)}
                continue
        if step is None:
            split.late.append(op)
            split.after.update(op.outputs)
        else:
            split.steps[op] = step
            split.roles |= {
                value: Role.SAME if role is None else role for value, role in zip(op.outputs, step.results, strict=True)
            }
    return split


def _step(op: Op, operands: list[int | Role | None], count: int) -> Step | None:
    wanted = {place: axis for place, axis in enumerate(operands) if isinstance(axis, int)}
    if op.name in _BARRIERS:
        return Step(operands, operands[: len(op.outputs)])
    if not wanted and Role.TERM not in operands:
        return Step(operands, [None] * len(op.outputs))
    if op.name == "scan":
        return _scan_step(op, operands, count)
    if Role.TERM in operands:
        return None if wanted else _linear_step(op, operands)
    if (slicing := slicing_into(op, wanted, count)) is None:
        return None
    read: list[int | Role | None] = [slicing.axes.get(place) for place in range(len(op.inputs))]
    if not slicing.reduces:
        return Step(read, [slicing.axes.get(place) for place in range(len(op.inputs), len(op.values))], slicing)
    combine = RULES[op.name].combine
    return Step(read, [Role.TERM], slicing) if combine is not None and combine.pair is lax.add else None


def _linear_step(op: Op, operands: list[int | Role | None]) -> Step | None:
    if not all(map(is_float, op.outputs)):
        return None
    results: list[int | Role | None] = [Role.TERM] * len(op.outputs)
    if op.name in _JOINING | _INDEXING:
        pairs = zip(op.inputs, operands, strict=True)
        return Step([Role.TERM if is_float(value) else role for value, role in pairs], results)
    is_scaled = op.name in ("dot_general", "mul") or (op.name == "div" and operands[0] is Role.TERM)
    if op.name in _LINEAR or (is_scaled and operands.count(Role.TERM) == 1):
        return Step(operands, results)
    return None


def _scan_step(op: Op, operands: list[int | Role | None], count: int) -> Step | None:
    """A carry that starts whole takes the role that the body gives it."""
    body, (constants, carries) = calls.programs(op)[0].expanded(calls.inlined), calls.scan_parts(op)
    operands, fixed = [None if role is Role.SAME else role for role in operands], constants + carries
    if 0 in operands[fixed:]:  # the scan runs over the batch itself
        return None
    while True:
        inner = [*operands[:fixed], *(_shifted(role, -1) for role in operands[fixed:])]
        roles = {value: role for value, role in zip(body.inputs, inner, strict=True) if role is not None}
        inside = follow_batch(body, count, roles, {})
        if inside.late:
            return None
        results = [None if (role := inside.roles.get(value)) is Role.SAME else role for value in body.results]
        carried = operands[constants:fixed]
        if any(None not in (old, new) and old != new for old, new in zip(carried, results, strict=False)):
            return None
        joined = [new if old is None else old for old, new in zip(carried, results, strict=False)]
        if joined == carried:
            return Step(operands, [*carried, *(_shifted(role, 1) for role in results[carries:])], body=(body, inside))
        operands[constants:fixed] = joined


def _shifted(role: int | Role | None, shift: int) -> int | Role | None:
    return role + shift if isinstance(role, int) else role
