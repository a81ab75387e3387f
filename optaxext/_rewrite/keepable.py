"""Labels the values in a layer that remat might keep instead of computing them again, each with the work it saves.

Those are the results of products and of attention, and dropout's masks. All else is elementwise work that XLA fuses
into its reader. No exact tie survives a product, so keeping these never gives an op that jumps two roundings of one
value. The labels last through differentiation, where the planner reads them.
"""

import dataclasses
import enum
import math
from collections.abc import Collection, Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from optaxext._program import calls
from optaxext._program.axis_rules import ELEMENTWISE
from optaxext._program.costs import device_bytes
from optaxext._program.decisions import is_float
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import Lasting, mark
from optaxext._program.work import Work, graph_work, total_work

KEPT = "optaxext kept"  # the name by which a checkpoint's policy saves a value

_ROW_BYTES = 8  # attention keeps a maximum and a total for each row, besides its result


class Kind(enum.Enum):
    PRODUCT = "matrix products' results"
    ATTENTION = "attention's results"
    MASK = "dropout masks"


@dataclasses.dataclass(frozen=True)
class Keepable(Lasting):
    """`name` is the value's place in the model. The bytes and the work are those of one iteration of its loops."""

    name: str
    kind: Kind
    nbytes: int
    work: Work


def with_labels(layer: Graph, place: str, kept: Collection[str]) -> tuple[Graph, bool]:
    """Returns the labelled layer, in which the `kept` values have the name `KEPT`, and whether it keeps attention."""
    labels, keeps_attention = dict(_find_keepable(layer, place)), False
    ops: list[Op] = []
    for op in layer.ops:
        if label := _attention_label(op, place):
            # The label goes on an operand, which the backward pass reads even if it has no use for the result.
            operand = min(filter(is_float, op.inputs), key=lambda value: abs(value.size - op.outputs[0].size))
            ops.append(_labelling(operand, operand.fresh(), label, ()))
            ops.append(op.with_replaced({operand: ops[-1].outputs[0]}))
            keeps_attention |= label.name in kept
            continue
        unlabelled = {value: value.fresh() for value in op.outputs if value in labels}
        ops.append(op.on(op.inputs, [unlabelled.get(value, value) for value in op.outputs]))
        ops += [_labelling(old, value, labels[value], kept) for value, old in unlabelled.items()]
    return Graph(layer.inputs, ops, layer.results), keeps_attention


def labels_in(op: Op, iterations: int = 1) -> Iterator[tuple[Keepable, int]]:
    """Yields the labels in `op`, each with the number of iterations of the scans around it."""
    if isinstance(op.label, Keepable):
        yield op.label, iterations
    iterations *= op.params["length"] if op.name == "scan" else 1
    inside = op.params["ops"] if op.name == calls.TILES else [each for own in calls.programs(op) for each in own.ops]
    for each in inside:
        yield from labels_in(each, iterations)


def saves_attention(primitive: Any, *_: Any, **__: Any) -> bool:
    """A checkpoint's policy. A kernel's results lie inside its derivative rule, where they can get no name."""
    return primitive.name in calls.ATTENTION


def _labelling(old: Value, new: Value, label: Keepable, kept: Collection[str]) -> Op:
    def run(array: Any) -> list[Any]:
        return [checkpoint_name(mark(array, label), KEPT) if label.name in kept else mark(array, label)]

    return Op("label", (old,), (new,), run)


def _find_keepable(layer: Graph, place: str) -> Iterator[tuple[Value, Keepable]]:
    sums: dict[Value, list[Op]] = {}
    for op in layer.ops:
        if op.name in calls.PRODUCTS - calls.ATTENTION:
            sums.setdefault(_last_sum(layer, op.outputs[0]), []).append(op)
        elif drawing := _drawing_of_mask(layer, op):
            name, mask = f"{place}/{layer.positions[op]}", op.outputs[0]
            yield mask, Keepable(name, Kind.MASK, device_bytes(mask), _work_of(drawing))
    for value, products in sums.items():
        name = f"{place}/{layer.positions[products[0]]}"
        work = total_work(_work_of([op]) for op in products)
        yield value, Keepable(name, Kind.PRODUCT, device_bytes(value), work)


def _attention_label(op: Op, place: str) -> Keepable | None:
    """One policy saves all the kernels of a checkpoint, so they share a name."""
    # Under `jax_remat3`, a checkpoint saves by name alone, and runs a custom derivative's forward rule again.
    if getattr(jax.config, "jax_remat3", False) or not calls.programs(op) or op.name in ("scan", "while"):
        return None
    if not any(each.name in calls.ATTENTION for each in calls.nested_ops(op)):
        return None
    result = op.outputs[0]
    row_bytes = math.prod(result.shape[-1:]) * result.aval.dtype.itemsize
    nbytes = device_bytes(result) * (row_bytes + _ROW_BYTES) // row_bytes
    return Keepable(f"{place}/attention", Kind.ATTENTION, nbytes, _work_of([op]))


def _last_sum(layer: Graph, value: Value) -> Value:
    """Follows a product's result while it is only scaled, narrowed or added to, as a bias or a LoRA's term is."""
    while len(users := layer.users.get(value, ())) == 1 and value not in layer.results:
        (op,) = users
        is_scaling = op.name == "mul" and any(each.constant is not None for each in op.inputs)
        if not (is_scaling or op.name in ("add", "convert_element_type")):
            break
        if op.outputs[0].shape != value.shape or op.outputs[0].nbytes > value.nbytes or not is_float(op.outputs[0]):
            break
        value = op.outputs[0]
    return value


def _drawing_of_mask(layer: Graph, op: Op) -> list[Op]:
    """The ops that turn random bits into the mask that `op` gives, or none if it gives no such mask."""
    if op.name not in ("ge", "gt", "le", "lt"):
        return []
    ops = [op]
    while ops[0].name != "random_bits":
        arrays = [value for value in ops[0].inputs if value.size > 1]
        is_elementwise = ops[0].name in ELEMENTWISE or ops[0].name == "bitcast_convert_type"
        if not is_elementwise or len(arrays) != 1 or arrays[0] not in layer.producers:
            return []
        ops.insert(0, layer.producers[arrays[0]])
    return ops


def _work_of(ops: list[Op]) -> Work:
    return graph_work(Graph.around(ops, ops[-1].outputs))
