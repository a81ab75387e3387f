"""From the uses of each leaf to its role and its `Axes`."""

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
    """With a `doubt`, which says why, the rows and columns are unknown and `axes` has at most a stack."""

    role: str
    axes: Axes
    doubt: str | None = None


def read_graph(graph: Graph, params: Mapping[str, Value]) -> dict[str, Reading]:
    """What each of `params` is to the results of `graph`."""
    flat = Flat.of(graph)
    uses = Uses(flat, params)
    experts = Experts(flat, uses)
    # No gradient passes an argmax, so a head stays one where its choice is the next step's input.
    hidden = flat.ancestors((value for op in uses.layers for value in op.inputs), stops=("argmax", "argmin"))

    telling = {leaf: _telling(flat, uses.of[leaf]) for leaf in params}
    for is_product, find in ((True, experts.in_product), (False, experts.beside_products)):
        for leaf, own in telling.items():
            if own and (own[0].kind in _PRODUCTS) == is_product:
                telling[leaf] = [_with_stack(use, find(params[leaf], use)) for use in own]

    scales = {(use.op, params[leaf].shape) for leaf in params for use in telling[leaf] if use.kind is Kind.SCALING}

    def is_shift(use: Use, shape: tuple[int, ...]) -> bool:
        """Whether it is added right after a scale of its own shape, as in a norm over several axes."""
        return use.kind is Kind.TABLE and any((op, shape) in scales for op in _multiplications(flat.graph, use.op))

    def reading(leaf: str, shape: tuple[int, ...]) -> Reading:
        if not (own := [_completed(use, shape) for use in telling[leaf]]):
            return Reading("unused", Axes())
        use = own[0]
        is_opaque_vector = use.kind is Kind.OPAQUE and sum(shape[axis] > 1 for axis in use.cols) < 2
        if use.kind <= Kind.SCALING or is_opaque_vector or is_shift(use, shape):
            return _vector(shape, frozenset().union(*(each.stack for each in own)))
        is_head = hidden.isdisjoint(value for each in own for value in each.op.outputs)
        if doubt := _doubt(own, shape):
            stack = frozenset.intersection(*(each.stack for each in own))
            return Reading(_role(use, is_head), Axes(stack=_spec(stack)), doubt)
        if use.kind not in _PRODUCTS:
            return Reading("embedding", _axes(use))
        if not (use.rows and use.cols):
            return _vector(shape, use.stack)._replace(role="head" if is_head and use.rows else "vector")
        first = min(use.cols, key=lambda axis: (shape[axis] == 1, axis))
        unit = math.prod(shape[axis] for axis in use.cols) // shape[first]
        parts = tuple(unit * length for length in find_parts(flat.graph, uses.pieces[leaf], first, shape[first]))
        return Reading(_role(use, is_head), _axes(use, parts if len(parts) > 1 < min(parts) else None))

    return {leaf: reading(leaf, value.shape) for leaf, value in params.items()}


def _role(use: Use, is_head: bool) -> str:
    """The role of a leaf that is no vector."""
    if use.kind is Kind.OPAQUE:
        return "unknown"
    if use.kind not in _PRODUCTS:
        return "embedding"
    return "head" if is_head else "matrix"


def _telling(flat: Flat, uses: Sequence[Use]) -> list[Use]:
    """Those of the highest kind. A loss that holds a gradient, as a penalty does, uses each matrix transposed too."""
    if len({(use.rows, use.cols) for use in uses}) > 1:
        uses = [use for use in uses if not (use.op.outputs and flat.is_under(use.op, "transpose"))] or uses
    highest = max((use.kind for use in uses), default=None)
    return [use for use in uses if use.kind is highest]


def _multiplications(graph: Graph, op: Op, depth: int = 3) -> Iterator[Op]:
    """Those that come just before `op`, with at most casts in between."""
    for source in filter(None, map(graph.producers.get, op.inputs if depth else ())):
        if source.name in ("mul", "convert_element_type"):
            yield source
            yield from _multiplications(graph, source, depth - 1)


def _with_stack(use: Use, axes: set[int]) -> Use:
    return dataclasses.replace(use, rows=use.rows - axes, cols=use.cols - axes, stack=use.stack | axes) if axes else use


def _completed(use: Use, shape: tuple[int, ...]) -> Use:
    """With rows for a table, and a role for each axis of length 1: the one that is missing, or else its neighbour's."""
    rows, cols = set(use.rows), set(use.cols)
    if use.kind is Kind.TABLE:
        last = max(axis for axis in cols if shape[axis] > 1)
        rows, cols = {axis for axis in cols if axis < last}, {axis for axis in cols if axis >= last}
    for axis in reversed(range(len(shape))):
        if axis not in rows | cols | use.stack:
            nearest = min(rows | cols, key=lambda own: (own < axis, abs(own - axis)), default=None)
            (cols if not cols or (rows and nearest in cols) else rows).add(axis)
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
