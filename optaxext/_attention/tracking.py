"""Follows the axes of a product's result through a softmax to a second product.

The search starts from each sum of exponentials, since a model has few, and goes back to the product that it comes from.
"""

import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from optaxext._attention.layouts import Factor, Layout, factors_of, merged, reshaped, size_of, whole_axis
from optaxext._program import calls
from optaxext._program.axis_rules import ELEMENTWISE
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import MARK

# These give their operand's numbers in the same places.
IDENTITIES = frozenset({"copy", "layout_constraint", "name", "pvary", "reshard", "sharding_constraint"})
REARRANGEMENTS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
POINTWISE = (ELEMENTWISE | {"bitcast_convert_type"}) - IDENTITIES - {MARK, "pmax", "pmin", "psum", "psum_invariant"}
EXTENDED = -1  # the number of the axis that holds the keys and a sink


class _Sink(NamedTuple):
    """Where a column was joined to the scores: the factors of their keys, and the position of the first key."""

    keys: tuple[Factor, ...]
    offset: int


@dataclasses.dataclass
class Region:
    """The ops that follow from one product, as far as they could be part of an attention.

    Attributes:
        product: The first product.
        layouts: Those of the values that follow from it, in the order in which they are made.
        keys: The factors that the softmax sums over.
        mix: The second product.
        value_layout: That of its other operand.
        sink: Set if a column is joined to the scores.
    """

    product: Op
    layouts: dict[Value, Layout]
    keys: tuple[Factor, ...] = ()
    mix: Op | None = None
    value_layout: Layout = ()
    sink: _Sink | None = None


def with_softmaxes_opened(graph: Graph) -> Graph:
    """`graph` with the inside of JAX's own `softmax` and `logsumexp`, which newer versions give derivative rules.

    Those rules are the true derivatives, which a user's need not be. All values of `graph` stay.
    """
    ops: list[Op] = []
    for op in graph.ops:
        if not _is_softmax_of_jax(op):
            ops.append(op)
            continue
        inside = calls.inline_jits(calls.programs(op)[0].applied(op.inputs))
        ops += inside.ops
        ops += [Op("copy", (inner,), (outer,)) for inner, outer in zip(inside.results, op.outputs, strict=True)]
    return graph if len(ops) == len(graph.ops) else graph.rebuilt(ops)


def _is_softmax_of_jax(op: Op) -> bool:
    if op.name != "custom_jvp_call":
        return False
    rule = op.params["jvp_jaxpr_fun"].debug_info
    is_of_jax = Path(rule.func_filename or "").is_relative_to(Path(jax.__file__).parent)
    return is_of_jax and rule.func_name.startswith(("_softmax", "_logsumexp"))


def find_regions(graph: Graph, total: Op) -> Iterator[Region]:
    """The regions in which `total`, a sum of exponentials, lies between two products."""
    for product in _earlier_products(graph, total):
        region = _followed(graph, product)
        if total.outputs[0] in region.layouts and region.mix is not None:
            yield region


def sums_exponentials(graph: Graph, op: Op) -> bool:
    if op.name != "reduce_sum":
        return False
    source = graph.producers.get(op.inputs[0])
    while source is not None and source.name in IDENTITIES | REARRANGEMENTS | {"convert_element_type", "select_n"}:
        source = graph.producers.get(source.inputs[-1])  # of a `where`, that is what the mask lets through
    return source is not None and source.name == "exp"


def _earlier_products(graph: Graph, total: Op) -> list[Op]:
    products, seen, pending = [], {total.inputs[0]}, [total.inputs[0]]
    while pending:
        op = graph.producers.get(pending.pop(0))
        if op is None:
            continue
        if op.name == "dot_general":
            products.append(op)
        elif op.name in POINTWISE | IDENTITIES | REARRANGEMENTS | {"concatenate", "custom_jvp_call"}:
            # A sink makes the scores a little larger. What is much smaller is a mask, a bias or a row's statistic.
            earlier = [value for value in op.inputs if value not in seen and 2 * value.size > total.inputs[0].size]
            seen.update(earlier)
            pending += earlier
    return products


def _followed(graph: Graph, product: Op) -> Region:
    scores = product.outputs[0]
    region = Region(product, {scores: tuple(whole_axis(axis, size) for axis, size in enumerate(scores.shape))})
    mixed: set[Value] = set()  # what follows from the second product
    pending = sorted({graph.positions[user] for user in graph.users.get(scores, ())})
    seen = set(pending)
    while pending:
        op = graph.ops[heapq.heappop(pending)]
        is_mixed = not mixed.isdisjoint(op.inputs)
        if len(op.outputs) != 1 or (is_mixed and not _may_normalise(op, region)):
            continue
        if (layout := _result_layout(op, region)) is None:
            continue
        region.layouts[op.outputs[0]] = layout
        if is_mixed or op is region.mix:
            mixed.add(op.outputs[0])
        for position in {graph.positions[user] for user in graph.users.get(op.outputs[0], ())} - seen:
            seen.add(position)
            heapq.heappush(pending, position)
    return region


def _may_normalise(op: Op, region: Region) -> bool:
    """Some models divide by the sum only after the second product."""
    is_allowed = op.name in IDENTITIES | REARRANGEMENTS | {"convert_element_type", "div", "mul"}
    return is_allowed and all(value in region.layouts for value in op.inputs)


def _result_layout(op: Op, region: Region) -> Layout | None:
    if op.name in POINTWISE | IDENTITIES or (op.name == "custom_jvp_call" and _is_pointwise(op)):
        return _common_layout(op, region)
    if op.name == "dot_general":
        return _mixed_layout(op, region)
    if op.name == "concatenate":
        return _with_sink(op, region)
    if op.name not in REARRANGEMENTS | {"reduce_max", "reduce_sum", "slice"} or op.inputs[0] not in region.layouts:
        return None
    layout, old, new = region.layouts[op.inputs[0]], op.inputs[0].shape, op.outputs[0].shape
    if op.name == "transpose":
        return tuple(layout[axis] for axis in op.params["permutation"])
    if op.name == "broadcast_in_dim":
        sources = {to: axis for axis, to in enumerate(op.params["broadcast_dimensions"]) if old[axis] > 1}
        return tuple(layout[sources[to]] if to in sources else None if size > 1 else () for to, size in enumerate(new))
    if op.name == "slice":
        return _without_sink(op, layout, region)
    if op.name in ("reduce_max", "reduce_sum"):
        return _reduced(op, layout, region)
    return None if op.params.get("dimensions") and op.name == "reshape" else reshaped(layout, old, new)


def _is_pointwise(op: Op) -> bool:
    inner = [each for program in calls.programs(op) for outer in program.ops for each in calls.nested_ops(outer)]
    return all(each.name in POINTWISE or each.name == "broadcast_in_dim" or calls.is_call(each) for each in inner)


def _common_layout(op: Op, region: Region) -> Layout | None:
    """None if two operands disagree about an axis, as the scores and their transpose do."""
    shape = op.outputs[0].shape
    layouts = [region.layouts[value] for value in op.inputs if value in region.layouts and value.shape]
    if any(len(value.shape) not in (0, len(shape)) for value in op.inputs):
        return None
    common = []
    for axis, size in enumerate(shape):
        meanings = {layout[axis] for layout in layouts if layout[axis]}
        if len(meanings) > 1:
            return None
        common.append(meanings.pop() if meanings else None if size > 1 else ())
    return tuple(common)


def _reduced(op: Op, layout: Layout, region: Region) -> Layout | None:
    """The first reduction says which axes are the keys, and all others must agree with it."""
    reduced = [layout[axis] for axis in op.params["axes"]]
    if None in reduced or not (keys := _in_order(factors_of(reduced))):
        return None
    if region.sink is not None:
        if [factor.axis for factor in keys] != [EXTENDED]:
            return None
        keys = _in_order(region.sink.keys)
    if region.keys not in ((), keys):
        return None
    region.keys = keys
    return tuple(axis for at, axis in enumerate(layout) if at not in op.params["axes"])


def _in_order(factors: Sequence[Factor]) -> tuple[Factor, ...]:
    return merged(sorted(factors, key=lambda factor: (factor.axis, -factor.stride)))


def _with_sink(op: Op, region: Region) -> Layout | None:
    places, axis = [at for at, value in enumerate(op.inputs) if value in region.layouts], op.params["dimension"]
    if len(op.inputs) != 2 or len(places) != 1 or region.sink is not None or region.keys:
        return None
    (place,), layout = places, region.layouts[op.inputs[places[0]]]
    if op.inputs[1 - place].shape[axis] != 1 or not (keys := layout[axis]):
        return None
    region.sink = _Sink(keys, place)
    return (*layout[:axis], (Factor(EXTENDED, size_of(keys) + 1),), *layout[axis + 1 :])


def _without_sink(op: Op, layout: Layout, region: Region) -> Layout | None:
    if region.sink is None or any(stride != 1 for stride in op.params["strides"] or ()):
        return None
    (keys, offset), axes = region.sink, []
    for axis, start, size, whole in zip(
        layout, op.params["start_indices"], op.outputs[0].shape, op.inputs[0].shape, strict=True
    ):
        drops_sink = axis == (Factor(EXTENDED, size + 1),) and (start, size) == (offset, size_of(keys))
        if size != whole and not drops_sink:
            return None
        axes.append(keys if drops_sink else axis)
    return tuple(axes)


def _mixed_layout(op: Op, region: Region) -> Layout | None:
    """That of the second product, which must sum over the keys and nothing else."""
    places = [at for at, value in enumerate(op.inputs) if value in region.layouts]
    if len(places) != 1 or region.mix is not None:
        return None
    own, other = places[0], 1 - places[0]
    layout, values, (summed, batched) = region.layouts[op.inputs[own]], op.inputs[other], op.params["dimension_numbers"]
    keys = _in_order(factors_of(layout[axis] for axis in summed[own]))
    if None in layout or not keys or region.keys not in ((), keys):
        return None
    first = len(region.product.outputs[0].shape)
    value_layout: list = [whole_axis(first + axis, size) for axis, size in enumerate(values.shape)]
    for axis, to in zip([*summed[own], *batched[own]], [*summed[other], *batched[other]], strict=True):
        value_layout[to] = layout[axis]
    region.keys, region.mix, region.value_layout = keys, op, tuple(value_layout)

    result = [layout[axis] for axis in batched[own]]
    for place in (0, 1):
        axes = enumerate(layout if place == own else value_layout)
        result += [axis for at, axis in axes if at not in (*summed[place], *batched[place])]
    return tuple(result)
