"""Which of a program's large values need never exist whole, since a block of them is cheap to compute again."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from optaxext._program import calls
from optaxext._program.axis_rules import RULES
from optaxext._program.costs import device_bytes
from optaxext._program.decisions import runs_once
from optaxext._program.graph import Graph, Op, Value

# A value is stored rather than computed again through more products in a row, or from more stored arrays, than this.
_MOST_PRODUCTS = _MOST_SOURCES = 2
_BOUNDARIES = ("optimization_barrier", "device_put")


class Recomputable(NamedTuple):
    """`products` counts those on the longest way from what is stored, and `sources` are the large arrays there.

    A view, such as a cast weight, is no larger than what it is made of, so that tiles gain nothing on it.
    """

    products: int
    sources: frozenset[Value]
    is_view: bool


def is_tileable(op: Op) -> bool:
    """No primitive with a side effect has a rule."""
    return all(
        calls.is_call(each) or (each.name in RULES and each.name not in _BOUNDARIES) for each in calls.nested_ops(op)
    )


def find_pinned(graph: Graph, results: Collection[Value]) -> set[Value]:
    """The values that have to exist whole: `results`, and the operands of what cannot run by blocks."""
    return {*results, *(value for op in graph.ops if not is_tileable(op) for value in op.inputs)}


def find_recomputable(
    graph: Graph, max_bytes: float, pinned: Collection[Value], threshold: float = 0
) -> dict[Value, Recomputable]:
    """The values above `max_bytes`. Up to `threshold`, only the views among them."""
    stored = set(pinned)
    for op in reversed(graph.ops):  # what only turns into a pinned value of its size can share its buffer
        if op.outputs and op.outputs[0] in stored and not calls.has_product(op):
            stored.update(v for v in op.inputs if v.size == op.outputs[0].size and len(graph.users[v]) == 1)

    found: dict[Value, Recomputable] = {}
    for op in graph.ops:
        if not op.outputs or not stored.isdisjoint(op.outputs):
            continue
        is_mask = _is_mask_of(op, found)
        is_large = is_mask or all(device_bytes(value) > max_bytes for value in op.outputs)
        if not is_large or not is_tileable(op) or runs_once(op):
            continue
        own, size = [found[value] for value in op.inputs if value in found], op.outputs[0].size
        is_product, widest = calls.has_product(op), max((value.size for value in op.inputs), default=0)
        products = is_product + max((each.products for each in own), default=0)
        arrays = [
            v
            for v in op.inputs
            if v not in found and v in graph.producers and device_bytes(v) > max(max_bytes, threshold)
        ]
        sources = frozenset(arrays).union(*(each.sources for each in own))
        if products > _MOST_PRODUCTS and is_product and any(v in found and v.size >= size for v in op.inputs):
            continue
        if len(sources) > _MOST_SOURCES and any(value.size >= size for value in sources):
            continue
        is_view = not is_product and op.name != "gather" and size <= widest and all(each.is_view for each in own)
        is_view_of_inputs = is_view and all(v in found or v not in graph.producers for v in op.inputs)
        if is_mask or is_view_of_inputs or device_bytes(op.outputs[0]) > threshold:
            found |= dict.fromkeys(op.outputs, Recomputable(products, sources, is_view))
    return found


def _is_mask_of(op: Op, found: Mapping[Value, Recomputable]) -> bool:
    """Whether `op` makes a mask of a recomputed product. A stored mask might not fit the numbers that it guards."""
    mask = op.outputs[0]
    if len(op.outputs) > 1 or not mask.shape or mask.aval.dtype != bool:
        return False
    return any(value in found and found[value].products and value.size == mask.size for value in op.inputs)
