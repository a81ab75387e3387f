"""Takes several sums of a gradient from one read of it, on a GPU.

An optimizer's time is its passes over the gradients. Adafactor makes three sums of each, and the guard against bad
batches a fourth. XLA:GPU joins such sums only if they do not depend on each other and the gradient is not the result
of a Triton product. Here the sums over the same axes become one reduction with several results.

The optimizer reads `where(is_good, gradient, nan)`, so all its sums depend on the guard's. But a sum of NaNs is NaN.
So the first sums can read the gradient as it is, beside the guard's, and be replaced by NaN afterwards.

No value changes, but for the order of additions. This runs last, since no other pass knows the joint reductions.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from optaxext._program import calls
from optaxext._program.decisions import is_float
from optaxext._program.equality import equation_key, value_key
from optaxext._program.graph import Graph, Op, Value, copied
from optaxext._step.guards import NAN_IF_NONFINITE
from optaxext._tree.dtypes import update_dtype

# Below this many entries, a read takes less time than the launch of its kernel.
LEAST_SHARED = 2**21
# Each sum over columns takes shared memory. Once that runs out, XLA stores the operands instead of fusing them.
_MOST_SUMS = 3

_CASTS = frozenset({"convert_element_type", "stop_gradient"})
# Each of these gives NaN wherever any of its operands is NaN.
_PASSING_NAN = _CASTS | {"abs", "add", "copy", "div", "mul", "neg", "square", "sub", NAN_IF_NONFINITE}


def with_shared_reads(graph: Graph) -> Graph:
    """Rewrites the optimizer's sums in a whole step and in its loops."""
    ops = []
    for op in graph.ops:
        if op.name == "scan" and any(map(_is_large_gradient, calls.nested_ops(op))):
            ops += calls.with_programs(op, lambda body: with_shared_reads(body).run)
        else:
            ops.append(op)
    graph = Graph(graph.inputs, ops, graph.results)
    if not any(map(_is_large_gradient, graph.ops)):
        return graph
    graph, gradient_of = _opened(graph)

    sums: dict[Value, list[Op]] = {}
    for op in graph.ops:
        if op.name == "reduce_sum" and op.inputs[0] in gradient_of:
            sums.setdefault(gradient_of[op.inputs[0]], []).append(op)
    heights = _heights(graph, {op for own in sums.values() for op in own})
    replaced: dict[Op, list[Op]] = {}
    for gradient, own in sums.items():
        replaced |= _joined_sums(graph, gradient, own, heights, gradient_of)
    return graph.rebuilt([new for op in graph.ops for new in replaced.get(op, [op])])


def _is_large_gradient(op: Op) -> bool:
    """Arrays on a mesh are left alone, since XLA exchanges the parts of a joint reduction less well."""
    if op.leaf is None:
        return False
    (gradient,) = op.outputs
    return gradient.size >= LEAST_SHARED and is_float(gradient) and gradient.aval.sharding.mesh.empty


def _opened(graph: Graph) -> tuple[Graph, dict[Value, Value]]:
    """Inlines the calls that read a gradient. Also returns the values that are NaN wherever a gradient is, with it."""
    gradient_of: dict[Value, Value] = {}
    first_of = _FirstOps()

    def visit(op: Op) -> Graph | None:
        if (first := first_of(op)) is not op:
            return Graph([], [], first.outputs)
        read = [gradient_of[value] for value in op.inputs if value in gradient_of]
        if _is_large_gradient(op):
            gradient_of[op.outputs[0]] = op.outputs[0]
        elif read and (branches := op.params.get("branches_platforms")):
            is_default = branches[-1] is None and all(names == ("cpu",) for names in branches[:-1])
            return calls.programs(op)[-1].applied(op.inputs[1:]) if is_default else None
        elif read and calls.is_call(op):
            return calls.inlined(op)
        elif len(set(read)) == 1 and _passes_nan(op, gradient_of):
            gradient_of[op.outputs[0]] = read[0]
        return None

    graph = graph.expanded(visit)
    return graph.rebuilt(graph.ops), gradient_of


class _FirstOps:
    """Gives the first op that was seen to compute the same. An optimizer may repeat a sum and leave that to XLA."""

    def __init__(self) -> None:
        self._ops: dict[Hashable, Op] = {}
        self._programs: dict[Hashable, int] = {}

    def __call__(self, op: Op) -> Op:
        if op.equation is None or op.effects or op.name in ("rng_uniform", "scan", "while"):
            return op
        operands = [value if value.constant is None else (value.aval, value_key(value.constant)) for value in op.inputs]
        return self._ops.setdefault((equation_key(op.equation, self._programs), *operands), op)


def _passes_nan(op: Op, gradient_of: Mapping[Value, Value]) -> bool:
    if op.name == "select_n":
        return all(case in gradient_of for case in op.inputs[1:])
    if op.name == "integer_pow":
        return bool(op.params["y"])
    return op.name in _PASSING_NAN and is_float(op.outputs[0])


def _heights(graph: Graph, sums: set[Op]) -> dict[Op, int]:
    """The most `sums` that follow each op on one path. To join sums of one height can never close a cycle."""
    heights: dict[Op, int] = {}
    for op in reversed(graph.ops):
        users = [user for value in op.outputs for user in graph.users.get(value, ())]
        heights[op] = max((heights[user] + (user in sums) for user in users), default=0)
    return heights


def _joined_sums(
    graph: Graph, gradient: Value, sums: Sequence[Op], heights: Mapping[Op, int], gradient_of: Mapping[Value, Value]
) -> dict[Op, list[Op]]:
    """The ops that replace some of the `sums` of one gradient, and its guard."""
    guard = next((op for op in graph.users[gradient] if op.name == NAN_IF_NONFINITE and not op.inputs[1].shape), None)
    totals = [op for op in sums if guard is not None and _is_plain_total(graph, op, gradient)]
    groups: dict[tuple[int, Any], list[Op]] = {}
    for op in sums:
        if op not in totals:
            groups.setdefault((heights[op], op.params["axes"]), []).append(op)

    replaced: dict[Op, list[Op]] = {}
    if guard is not None and groups:
        first = max(groups, key=lambda key: key[0])
        unguarded = _before_guard(graph, guard, groups[first], gradient_of)
        if unguarded is not None and len(groups[first]) < _MOST_SUMS:
            replaced = _with_guard(guard, groups.pop(first), totals, *unguarded)
    for group in groups.values():
        if 1 < len(group) <= _MOST_SUMS:
            operands, results = [op.inputs[0] for op in group], [op.outputs[0] for op in group]
            run = functools.partial(_sums_in_one_read, group[0].params["axes"])
            replaced |= {op: [] for op in group}
            replaced[group[0]] = [Op("sums", tuple(operands), tuple(results), run)]
    return replaced


def _is_plain_total(graph: Graph, op: Op, gradient: Value) -> bool:
    """Whether `op` adds up all entries of the gradient as the guard does. The step's flags come from such a sum."""
    value = op.inputs[0]
    while (maker := graph.producers[value]).name in _CASTS and value.nbytes >= gradient.nbytes:
        value = maker.inputs[0]
    total = op.outputs[0]
    return value is gradient and not total.shape and total.aval.dtype == update_dtype(gradient.aval)


def _before_guard(
    graph: Graph, guard: Op, sums: Sequence[Op], gradient_of: Mapping[Value, Value]
) -> tuple[list[Op], list[Value]] | None:
    """Ops that compute the operands of `sums` from the unguarded gradient, and those operands. None if none can."""
    gradient, (guarded,) = guard.inputs[0], guard.outputs
    ancestors = graph.ancestors([op.inputs[0] for op in sums], graph.positions[guard] + 1)
    makers = {graph.producers[value] for value in ancestors if value in graph.producers}
    new, ops = {guarded: gradient}, []
    for op in sorted(makers, key=graph.positions.__getitem__):
        if any(value in new for value in op.inputs):
            if gradient_of.get(op.outputs[0]) is not gradient or op.name == NAN_IF_NONFINITE:
                return None
            if op.name == "select_n" and not all(case in new for case in op.inputs[1:]):
                return None
            ops.append(copied(op, new))
    if not all(op.inputs[0] in new for op in sums):
        return None
    return ops, [new[op.inputs[0]] for op in sums]


def _with_guard(
    guard: Op, sums: Sequence[Op], totals: Sequence[Op], ops: list[Op], operands: Sequence[Value]
) -> dict[Op, list[Op]]:
    """Replaces `guard`, `sums` and `totals` with one op. `ops` make the unguarded `operands` of the sums."""
    axes = sums[0].params["axes"]

    def run(gradient: Any, is_loss_finite: Any, *operands: Any) -> list[Any]:
        own, *others = _sums_in_one_read(axes, gradient.astype(update_dtype(gradient)), *operands)
        # Testing the loss inside the sum spares a kernel. It flags the gradient too, but the loss is named first.
        total = jnp.sum(jnp.where(is_loss_finite, own, jnp.nan))
        is_good = jnp.isfinite(total)
        return [jnp.where(is_good, array, jnp.nan) for array in (gradient, *others)] + [total] * len(totals)

    results = tuple(op.outputs[0] for op in (guard, *sums, *totals))
    replaced: dict[Op, list[Op]] = {op: [] for op in (*sums, *totals)}
    replaced[guard] = [*ops, Op("guarded sums", (*guard.inputs, *operands), results, run)]
    return replaced


def _sums_in_one_read(axes: Sequence[int], *arrays: Any) -> list[Any]:
    def add(firsts: Sequence[Any], seconds: Sequence[Any]) -> list[Any]:
        return [first + second for first, second in zip(firsts, seconds, strict=True)]

    return list(lax.reduce(list(arrays), [jnp.zeros((), array.dtype) for array in arrays], add, axes))
