"""Inlines the calls and branches that hide a loop, or that tie the leaves together."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from optaxext._program import calls
from optaxext._program.axis_rules import RULES
from optaxext._program.gradients import GradientFlow
from optaxext._program.graph import Graph, Op, Value, fence
from optaxext._program.marks import Label
from optaxext._program.slicing import slicing_into
from optaxext._program.stacks import Stack
from optaxext._rewrite.sealing import seal_decisions

_COSTLY = calls.PRODUCTS | {
    "adafactor_statistics",
    "cholesky",
    "eigh",
    "qr",
    "sort",
    "svd",
    "top_k",
    "triangular_solve",
}
_GUARDED = "guarded"


def fence_recomputations(graph: Graph, seed: Value, forward_results: Sequence[int]) -> Graph:
    """Has each recomputation in a forward and backward pass without calls start at a fence that a cotangent passes.

    Under `jax_remat3`, a checkpoint leaves a plain barrier. It gets the next value that is made from the `seed`.
    """
    forward = graph.ancestors(graph.results[at] for at in forward_results)
    backward, ops = graph.descendants([seed]), list(graph.ops)
    for at, op in enumerate(graph.ops):
        if op.name != "optimization_barrier" or not forward.isdisjoint(op.outputs):
            continue
        later = (value for place in range(at + 1, len(ops)) for value in ops[place].inputs if value in backward)
        cotangent = next(later, None) if backward.isdisjoint(op.inputs) else None
        if cotangent is None:
            ops[at] = fence(op.inputs, op.outputs)
            continue
        fenced = {cotangent: cotangent.fresh()}
        backward.update(fenced.values())
        ops[at] = fence([*op.inputs, *fenced], [*op.outputs, *fenced.values()])
        for user in graph.users.get(cotangent, ()):
            if (place := graph.positions[user]) > at:
                ops[place] = ops[place].with_replaced(fenced)
    return graph.rebuilt(ops)


def inline_optimizer(graph: Graph, stacks: Mapping[str, Stack], state: Sequence[Value]) -> Graph:
    """Inlines what reads a scanned leaf's gradient, or those of several leaves.

    A branch becomes a `select` of its results. Only its cheap ops then run whichever way it goes: each of the others
    gets a branch of its own.
    """
    flow = GradientFlow(state, stacks)
    guards: set[Any] = set()  # the equations of the branches made here
    bypassed: set[Value] = set()

    def opened(op: Op) -> Graph | None:
        leaves = flow.leaves_of(op)
        if op.equation in guards or flow.is_gate(op) or (len(leaves) < 2 and leaves.isdisjoint(stacks)):
            return None
        if calls.is_call(op):
            return calls.inlined(op)
        if numbers := {new: old for new, old in _passed_through(op).items() if new.size == 1 and new not in bypassed}:
            return _bypassed(op, numbers, bypassed)
        if op.name != "cond" and not calls.runs_at_most_once(op):
            return None
        if len(leaves) == 1 and (op.params.get("branches_platforms") or all(value.size > 1 for value in op.outputs)):
            bulk, layers = flow.bulk(op)[0], stacks[min(leaves)].layers
            if any(slicing_into(op, {op.inputs.index(bulk): axis}, layers) for axis in range(len(bulk.shape))):
                return None
        return _selected(op)

    def visit(op: Op) -> Graph | None:
        if op.label is Label.ORDERED:
            return Graph([], [], op.inputs[1:])
        if op.name == _GUARDED:
            flag, inner = op.inputs[0], op.params["op"].on(op.inputs[1:], [value.fresh() for value in op.outputs])
            if inside := opened(inner):
                return Graph([], _guarded(inside.ops, flag), inside.results)
            ops = calls.retraced(inner, functools.partial(_run_if, inner), op.inputs)
            guards.update(each.equation for each in ops if each.equation)
            return Graph([], ops, inner.outputs)
        if (inside := opened(op)) is None:
            flow.visit(op)
        return inside

    # A second backward pass would otherwise compare its own gradient with the largest entry of the first pass's.
    graph = seal_decisions(graph.expanded(visit), flow.owners.__contains__, only_selections=True)
    return graph.rebuilt(graph.ops)


def _passed_through(op: Op) -> dict[Value, Value]:
    """The results that are operands, unchanged. A number that shares a barrier with a gradient is not made from it."""
    if op.name == "optimization_barrier":
        return dict(zip(op.outputs, op.inputs, strict=True))
    if op.name != "cond":
        return {}
    origins = []
    for branch in calls.programs(op):
        bare = branch.expanded(lambda each: Graph([], [], each.inputs) if each.name == "optimization_barrier" else None)
        operands = dict(zip(branch.inputs, op.inputs[1:], strict=True))
        origins.append([operands.get(value) for value in bare.results])
    return {
        value: first for value, first, *rest in zip(op.outputs, *origins, strict=True) if first and set(rest) <= {first}
    }


def _bypassed(op: Op, sources: Mapping[Value, Value], bypassed: set[Value]) -> Graph:
    copy = op.on(op.inputs, [value.fresh() for value in op.outputs])
    bypassed.update(copy.outputs)
    return Graph([], [copy], [sources.get(old, new) for old, new in zip(op.outputs, copy.outputs, strict=True)])


def _selected(op: Op) -> Graph:
    if op.name == "cond":
        which, branches = op.inputs[0], [branch.applied(op.inputs[1:]) for branch in calls.programs(op)]
    else:
        carried = op.inputs[-len(op.outputs) :]
        which, branches = carried[0], [Graph([], [], carried), calls.programs(op)[1].applied(op.inputs)]
    ops: list[Op] = []
    for index, branch in enumerate(branches):
        taken = Graph.traced(lambda which, index=index: [which.astype(jnp.int32) == index], [which])
        ops += [*taken.ops, *_guarded(branch.ops, taken.results[0])]
    outputs = [value.fresh() for value in op.outputs]
    for output, *cases in zip(outputs, *(branch.results for branch in branches), strict=True):
        ops.append(Op("select_n", (which, *cases), (output,), lambda *operands: [lax.select_n(*operands)]))
    return Graph([], ops, outputs)


def _guarded(ops: Sequence[Op], flag: Value) -> list[Op]:
    """`ops`, with those that may not run in vain wrapped until their turn comes to be inlined or given a branch."""
    wrapped = []
    for op in ops:
        if op.name == _GUARDED:
            both = Graph.traced(lambda first, second: [first & second], [flag, op.inputs[0]])
            wrapped += [*both.ops, op.on([both.results[0], *op.inputs[1:]])]
        elif all(map(_is_cheap, calls.nested_ops(op))):
            wrapped.append(op)
        else:
            wrapped.append(Op(_GUARDED, (flag, *op.inputs), op.outputs, params={"op": op}))
    return wrapped


def _is_cheap(op: Op) -> bool:
    """What is unknown, such as a callback or a kernel, is not."""
    is_known = op.name in RULES or op.name.startswith("random_") or op.name in ("cond", "fence", "platform_index")
    return not op.effects and op.name not in _COSTLY and (is_known or calls.is_call(op) or calls.runs_at_most_once(op))


def _run_if(op: Op, flag: Any, *arguments: Any) -> Sequence[Any]:
    return lax.cond(
        flag, lambda: list(op.run(arguments)), lambda: [ad.zeros_like_aval(value.aval) for value in op.outputs]
    )
