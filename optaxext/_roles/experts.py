"""Experts and vmapped members, where one product alone does not tell them from attention heads.

A shared input times (experts, inputs, outputs) is the same product as one that makes heads. What becomes of the axis
differs: experts meet weights of their own or a router, and heads meet in a product of two activations.
"""

import dataclasses
from collections.abc import Iterator

from optaxext._program.axis_rules import axis_mappings
from optaxext._program.graph import Op, Value
from optaxext._roles.flat import Flat
from optaxext._roles.products import operand_of
from optaxext._roles.uses import Kind, Use, Uses

Axis = tuple[Value, int]


@dataclasses.dataclass(eq=False)
class _AxisUse:
    """What the model does along one axis, in all the arrays that have it.

    Attributes:
        is_batched: Whether it counts the separate products of some weight.
        is_routed: Whether something along it is scaled by one number for each entry, as experts are by their router.
        mixers: The ops that reshape or slice it, and the products of two activations along it, as in attention.
        is_stack: Whether it has been found to hold separate matrices.
    """

    is_batched: bool = False
    is_routed: bool = False
    mixers: list[Op] = dataclasses.field(default_factory=list)
    is_stack: bool = False


class Experts:
    """Finds the axes of leaves that count experts or vmapped members."""

    def __init__(self, flat: Flat, uses: Uses) -> None:
        self._flat, self._layers = flat, uses.layers
        self._known: dict[Axis, _AxisUse] = {}
        for axis in uses.batched:
            along = self._follow(axis)
            along.is_batched = along.is_stack = True

    def in_product(self, leaf: Value, use: Use) -> set[int]:
        """Finds the rows and columns of `use` that hold separate matrices."""
        found = set[int]()
        if use.kind < Kind.VECTOR_PRODUCT or use.op.name != "dot_general":
            return found
        long = sorted(axis for axis in use.rows | use.cols if leaf.shape[axis] > 1)
        for axis in long:
            same_side = use.cols if axis in use.cols else use.rows
            leaves_a_matrix = len(same_side.intersection(long) - found) > 1
            if leaves_a_matrix and self._holds_matrices(leaf, axis, use, is_first=axis == long[0]):
                self._follow((leaf, axis)).is_stack = True
                found.add(axis)
        return found

    def beside_products(self, leaf: Value, use: Use) -> set[int]:
        """Finds the axes of a vector or a table that run along some matrix's stack. Its last axis never does."""
        others = sorted(axis for axis in use.cols if leaf.shape[axis] > 1)[:-1]
        return {axis for axis in others if (leaf, axis) in self._known and self._known[leaf, axis].is_stack}

    def _holds_matrices(self, leaf: Value, axis: int, use: Use, is_first: bool) -> bool:
        is_column = axis in use.cols
        is_vmapped = is_column and self._flat.is_under(use.op, "vmap")
        if not is_first and not is_vmapped:
            return False
        along = self._follow((leaf, axis))
        if is_column and along.is_batched:
            return True
        are_experts = along.is_routed and not along.mixers
        are_members = is_vmapped and not any(self._flat.is_under(op, "vmap") for op in along.mixers)
        return is_first and (are_experts or are_members)

    def _follow(self, start: Axis) -> _AxisUse:
        """Follows an axis to all arrays that have it, forwards and backwards."""
        if start in self._known:
            return self._known[start]
        along, pending, graph = _AxisUse(), [start], self._flat.graph
        while pending:
            value, axis = pending.pop()
            if (value, axis) in self._known:
                continue
            self._known[value, axis] = along
            for op in filter(None, (graph.producers.get(value), *graph.users.get(value, ()))):
                pending += self._across(op, value, axis, along)
        return along

    def _across(self, op: Op, value: Value, axis: int, along: _AxisUse) -> Iterator[Axis]:
        """Yields the same axis in the other values of `op`, and notes in `along` what the op does with it."""
        mappings = list(_mappings_of(op, value, axis))
        if not mappings and op.equation is not None:
            along.mixers.append(op)
        for mapping in mappings:
            if op.name in ("dot_general", "mul") and op not in self._layers:
                if op.name == "dot_general" and 2 in mapping and operand_of(op, 0).summed:
                    along.mixers.append(op)
                if 0 in mapping and 1 in mapping and _ends_at(op, 0, mapping[0]) != _ends_at(op, 1, mapping[1]):
                    along.is_routed = True
            for place, own_axis in mapping.items():
                yield op.values[place], own_axis


def _mappings_of(op: Op, value: Value, axis: int) -> Iterator[dict[int, int]]:
    """Yields the axis mappings of `op` that hold this axis of `value`, and keep its length."""
    for mapping in axis_mappings(op):
        ends = [(op.values[place], own_axis) for place, own_axis in mapping.items()]
        if (value, axis) in ends and all(each.shape[own_axis] == value.shape[axis] for each, own_axis in ends):
            yield mapping


def _ends_at(op: Op, place: int, axis: int) -> bool:
    """Whether an operand has only one number for each entry of `axis`, as a router's weights have."""
    return max(op.inputs[place].shape[axis + 1 :], default=1) == 1
