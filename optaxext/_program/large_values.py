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
    """Whether `op` may run by blocks. No primitive with a side effect has a rule.

    A scan may if it has no product, as a linear recurrence over time has not. Any other one holds layers.
    """
    for each in calls.nested_ops(op):
        is_recurrence = each.name == "scan" and not calls.has_product(each)
        if not (is_recurrence or calls.is_call(each) or (each.name in RULES and each.name not in _BOUNDARIES)):
            return False
    return True


def find_pinned(graph: Graph, results: Collection[Value]) -> set[Value]:
    """The values that have to exist whole: `results`, and the operands of what cannot run by blocks."""
    return {*results, *(value for op in graph.ops if not is_tileable(op) for value in op.inputs)}


def find_recomputable(
    graph: Graph, max_bytes: float, pinned: Collection[Value], threshold: float = 0
) -> dict[Value, Recomputable]:
    """The values above `max_bytes`. Up to `threshold`, only the views among them."""
    stored = _sharing_buffers(graph, pinned)
    found: dict[Value, Recomputable] = {}
    for op in graph.ops:
        # A scan also returns its last carry, which may have no reader.
        results = [value for value in op.outputs if op.name != "scan" or value in graph.users]
        if not results or not stored.isdisjoint(op.outputs):
            continue
        is_mask = _is_mask_of(op, found)
        is_large = is_mask or all(device_bytes(value) > max_bytes for value in results)
        if not is_large or not is_tileable(op) or runs_once(op):
            continue
        recomputable = _recomputable(graph, op, results[0], found, max(max_bytes, threshold))
        if recomputable is None:
            continue
        is_from_inputs = all(value in found or value not in graph.producers for value in op.inputs)
        if is_mask or (recomputable.is_view and is_from_inputs) or device_bytes(results[0]) > threshold:
            found |= dict.fromkeys(op.outputs, recomputable)
    return found


def _sharing_buffers(graph: Graph, pinned: Collection[Value]) -> set[Value]:
    """Returns `pinned` with the values that only turn into one of them, and so can share its buffer."""
    stored = set(pinned)
    for op in reversed(graph.ops):
        if op.outputs and op.outputs[0] in stored and not calls.has_product(op):
            for value in op.inputs:
                if value.size == op.outputs[0].size and len(graph.users[value]) == 1:
                    stored.add(value)
    return stored


def _recomputable(
    graph: Graph, op: Op, result: Value, found: Mapping[Value, Recomputable], large_bytes: float
) -> Recomputable | None:
    """Says what it takes to compute a `result` of `op` again. None if storing it is the better choice."""
    earlier = [found[value] for value in op.inputs if value in found]
    is_costly = calls.has_product(op) or op.name == "scan"
    products = max((each.products for each in earlier), default=0) + (1 if is_costly else 0)
    stored = [value for value in op.inputs if value not in found and value in graph.producers]
    sources = frozenset(value for value in stored if device_bytes(value) > large_bytes)
    sources = sources.union(*(each.sources for each in earlier))

    reads_as_large = any(value in found and value.size >= result.size for value in op.inputs)
    if products > _MOST_PRODUCTS and is_costly and reads_as_large:
        return None
    if len(sources) > _MOST_SOURCES and any(value.size >= result.size for value in sources):
        return None
    expands = op.name == "gather" or result.size > max((value.size for value in op.inputs), default=0)
    return Recomputable(products, sources, not is_costly and not expands and all(each.is_view for each in earlier))


def _is_mask_of(op: Op, found: Mapping[Value, Recomputable]) -> bool:
    """Whether `op` makes a mask of a recomputed product. A stored mask might not fit the numbers that it guards."""
    mask = op.outputs[0]
    if len(op.outputs) > 1 or not mask.shape or mask.aval.dtype != bool:
        return False
    return any(value in found and found[value].products and value.size == mask.size for value in op.inputs)
