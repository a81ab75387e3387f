"""Turns the uses of each leaf into its role and its `Axes`."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from optaxext._program.graph import Graph, Op, Value
from optaxext._roles.experts import Experts
from optaxext._roles.flat import Flat
from optaxext._roles.parts import find_parts
from optaxext._roles.uses import Kind, Use, Uses
from optaxext._tree.axes import Axes, AxisSpec

_PRODUCTS = (Kind.FACTOR, Kind.VECTOR_PRODUCT, Kind.PRODUCT)


class Reading(NamedTuple):
    """What one leaf is to the model. A `doubt` says why its rows and columns are unknown, if they are."""

    role: str
    axes: Axes
    doubt: str | None = None


def read_graph(graph: Graph, params: Mapping[str, Value]) -> dict[str, Reading]:
    """Reads the role and the axes of each of `params` from how `graph` uses it."""
    model = _Model(Flat.of(graph), params)
    return {leaf: model.reading(leaf, value.shape) for leaf, value in params.items()}


class _Model:
    def __init__(self, flat: Flat, params: Mapping[str, Value]) -> None:
        self._graph, self._uses = flat.graph, Uses(flat, params)
        self._deciding = _deciding_uses(flat, self._uses, params)
        # No gradient passes an argmax, so a head stays one where its choice is the next step's input.
        layer_inputs = [value for op in self._uses.layers for value in op.inputs]
        self._hidden = flat.ancestors(layer_inputs, stops=("argmax", "argmin"))
        self._scales: set[tuple[Op, tuple[int, ...]]] = set()
        for leaf, uses in self._deciding.items():
            self._scales.update((use.op, params[leaf].shape) for use in uses if use.kind is Kind.SCALING)

    def reading(self, leaf: str, shape: tuple[int, ...]) -> Reading:
        uses = [_completed(use, shape) for use in self._deciding[leaf]]
        if not uses:
            return Reading("unused", Axes())
        first, stacks = uses[0], [use.stack for use in uses]
        if self._is_vector(first, shape):
            return _vector(shape, frozenset.union(*stacks))
        is_head = all(self._hidden.isdisjoint(use.op.outputs) for use in uses)
        if doubt := _doubt(uses, shape):
            return Reading(_role(first, is_head), Axes(stack=_spec(frozenset.intersection(*stacks))), doubt)
        if first.kind not in _PRODUCTS:
            return Reading("embedding", _axes(first))
        if not first.rows or not first.cols:
            return _vector(shape, first.stack)._replace(role="head" if is_head and first.rows else "vector")
        return Reading(_role(first, is_head), _axes(first, self._parts(leaf, shape, first.cols)))

    def _is_vector(self, use: Use, shape: tuple[int, ...]) -> bool:
        if use.kind is Kind.OPAQUE:
            return len([axis for axis in use.cols if shape[axis] > 1]) < 2
        if use.kind is Kind.TABLE:  # a norm over several axes adds its shift right after a scale of the same shape
            return any((op, shape) in self._scales for op in _multiplications(self._graph, use.op))
        return use.kind <= Kind.SCALING

    def _parts(self, leaf: str, shape: tuple[int, ...], cols: Collection[int]) -> tuple[int, ...] | None:
        """The numbers of columns in the parts of a fused kernel, or None if it is not one."""
        split_axis = min(cols, key=lambda axis: (shape[axis] == 1, axis))
        unit = math.prod(shape[axis] for axis in cols) // shape[split_axis]
        lengths = find_parts(self._graph, self._uses.pieces[leaf], split_axis, shape[split_axis])
        parts = tuple(unit * length for length in lengths)
        return parts if len(parts) > 1 and min(parts) > 1 else None


def _deciding_uses(flat: Flat, uses: Uses, params: Mapping[str, Value]) -> dict[str, list[Use]]:
    """For each leaf, the uses that decide its role, with the axes of experts moved to their stacks."""
    experts = Experts(flat, uses)
    deciding = {leaf: _of_highest_kind(flat, uses.of[leaf]) for leaf in params}
    matrices = {leaf for leaf, own in deciding.items() if own and own[0].kind in _PRODUCTS}
    # The matrices come first, since a bias is a stack only if it runs along a matrix's.
    for leaf in sorted(deciding, key=lambda leaf: leaf not in matrices):
        find_stack = experts.in_product if leaf in matrices else experts.beside_products
        deciding[leaf] = [_with_stack(use, find_stack(params[leaf], use)) for use in deciding[leaf]]
    return deciding


def _role(use: Use, is_head: bool) -> str:
    """The role of a leaf that is no vector."""
    if use.kind is Kind.OPAQUE:
        return "unknown"
    if use.kind not in _PRODUCTS:
        return "embedding"
    return "head" if is_head else "matrix"


def _of_highest_kind(flat: Flat, uses: Sequence[Use]) -> list[Use]:
    """A loss that holds a gradient, as a penalty does, uses each matrix transposed too. Those uses do not count."""
    if len({(use.rows, use.cols) for use in uses}) > 1:
        uses = [use for use in uses if not (use.op.outputs and flat.is_under(use.op, "transpose"))] or uses
    highest = max((use.kind for use in uses), default=None)
    return [use for use in uses if use.kind is highest]


def _multiplications(graph: Graph, op: Op, depth: int = 3) -> Iterator[Op]:
    """Yields the multiplications that come just before `op`, with at most casts in between."""
    for source in filter(None, map(graph.producers.get, op.inputs if depth else ())):
        if source.name in ("mul", "convert_element_type"):
            yield source
            yield from _multiplications(graph, source, depth - 1)


def _with_stack(use: Use, axes: set[int]) -> Use:
    return dataclasses.replace(use, rows=use.rows - axes, cols=use.cols - axes, stack=use.stack | axes) if axes else use


def _completed(use: Use, shape: tuple[int, ...]) -> Use:
    """Gives a table its rows. An axis of length 1 becomes the side that is missing, or else joins its neighbour."""
    rows, cols = set(use.rows), set(use.cols)
    if use.kind is Kind.TABLE:
        last = max(axis for axis in cols if shape[axis] > 1)
        rows, cols = {axis for axis in cols if axis < last}, {axis for axis in cols if axis >= last}
    for axis in reversed(range(len(shape))):
        if axis not in rows | cols | use.stack:
            nearest = min(rows | cols, key=lambda own: (own < axis, abs(own - axis)), default=None)
            if not cols or (rows and nearest in cols):
                cols.add(axis)
            else:
                rows.add(axis)
    return dataclasses.replace(use, rows=frozenset(rows), cols=frozenset(cols))


def _doubt(uses: Sequence[Use], shape: tuple[int, ...]) -> str | None:
    def long(axes: Collection[int]) -> AxisSpec:
        return _spec([axis for axis in axes if shape[axis] > 1])

    if uses[0].kind is Kind.OPAQUE:
        return f"it is used only inside {uses[0].op.name}, which does not show its rows and columns"
    if any(use.rows & use.cols for use in uses):
        return "it is reshaped so that one of its axes holds both rows and columns"
    if any(use.scans_rows for use in uses):
        return (
            "it is reshaped so that one of its axes holds both layers and rows. Store the layers along their own axis"
        )
    first, *others = dict.fromkeys(f"rows={long(use.rows)}, cols={long(use.cols)}" for use in uses)
    return f"it is used both with {first} and with {others[0]}" if others else None


def _vector(shape: tuple[int, ...], stack: Collection[int]) -> Reading:
    is_wide = sum(size > 1 for axis, size in enumerate(shape) if axis not in stack) > 1
    return Reading("vector", Axes(stack=_spec(stack), factored=not is_wide))


def _axes(use: Use, parts: tuple[int, ...] | None = None) -> Axes:
    rows, cols = (_spec(use.rows), _spec(use.cols)) if use.rows and use.cols else (None, None)
    return Axes(rows, cols, _spec(use.stack), parts=parts)


def _spec(axes: Collection[int]) -> AxisSpec:
    return next(iter(axes)) if len(axes) == 1 else tuple(sorted(axes))
