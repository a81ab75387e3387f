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
    inlining = _Inlining(GradientFlow(state, stacks), stacks)
    graph = graph.expanded(inlining.visit)
    # A second backward pass would otherwise compare its own gradient with the largest entry of the first pass's.
    graph = seal_decisions(graph, inlining.flow.owners.__contains__, only_selections=True)
    return graph.rebuilt(graph.ops)


class _Inlining:
    """Sees each op in turn, and follows the gradients through those that stay."""

    def __init__(self, flow: GradientFlow, stacks: Mapping[str, Stack]) -> None:
        self.flow, self._stacks = flow, stacks
        self._own_branches: set[Any] = set()  # the equations of the branches that are made here
        self._bypassed: set[Value] = set()

    def visit(self, op: Op) -> Graph | None:
        if op.label is Label.ORDERED:
            return Graph([], [], op.inputs[1:])
        if op.name == _GUARDED:
            return self._opened_or_in_branch(op)
        inside = self._opened(op)
        if inside is None:
            self.flow.visit(op)
        return inside

    def _opened_or_in_branch(self, guarded: Op) -> Graph:
        flag, *operands = guarded.inputs
        op = guarded.params["op"].on(operands, [value.fresh() for value in guarded.outputs])
        if inside := self._opened(op):
            return Graph([], _guarded(inside.ops, flag), inside.results)
        ops = calls.retraced(op, functools.partial(_run_if, op), guarded.inputs)
        self._own_branches.update(each.equation for each in ops if each.equation)
        return Graph([], ops, op.outputs)

    def _opened(self, op: Op) -> Graph | None:
        """Returns the ops that take the place of `op`, or None if it can stay."""
        leaves = self.flow.leaves_of(op)
        is_in_the_way = len(leaves) > 1 or not leaves.isdisjoint(self._stacks)
        if not is_in_the_way or op.equation in self._own_branches or self.flow.is_conditional_step(op):
            return None
        if calls.is_call(op):
            return calls.inlined(op)
        numbers = {new: old for new, old in _passed_through(op).items() if new.size == 1 and new not in self._bypassed}
        if numbers:
            return _bypassed(op, numbers, self._bypassed)
        if op.name != "cond" and not calls.runs_at_most_once(op):
            return None
        if len(leaves) == 1 and self._can_run_by_layers(op, self._stacks[min(leaves)].layers):
            return None
        return _selected(op)

    def _can_run_by_layers(self, branch: Op, layers: int) -> bool:
        returns_numbers = any(value.size <= 1 for value in branch.outputs)
        if returns_numbers and not branch.params.get("branches_platforms"):
            return False
        stack = self.flow.full_size_inputs(branch)[0]
        place = branch.inputs.index(stack)
        return any(slicing_into(branch, {place: axis}, layers) for axis in range(len(stack.shape)))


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
    passed = {}
    for result, first, *others in zip(op.outputs, *origins, strict=True):
        if first is not None and all(other is first for other in others):
            passed[result] = first
    return passed


def _bypassed(op: Op, sources: Mapping[Value, Value], bypassed: set[Value]) -> Graph:
    """Returns `op` with its `sources` in place of those results. It adds the copy's own results to `bypassed`."""
    copy = op.on(op.inputs, [value.fresh() for value in op.outputs])
    bypassed.update(copy.outputs)
    return Graph([], [copy], [sources.get(old, new) for old, new in zip(op.outputs, copy.outputs, strict=True)])


def _selected(op: Op) -> Graph:
    """Turns a branch, or a loop of at most one iteration, into the ops of all its sides and a choice of results."""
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
    """Wraps those of `ops` that may run only if `flag` is set. In their turn they are inlined or get a branch."""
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
    """Whether `op` may run in a branch that was not taken. An unknown one, such as a kernel, may not."""
    is_known = op.name in RULES or op.name.startswith("random_") or op.name in ("cond", "fence", "platform_index")
    return not op.effects and op.name not in _COSTLY and (is_known or calls.is_call(op) or calls.runs_at_most_once(op))


def _run_if(op: Op, flag: Any, *arguments: Any) -> Sequence[Any]:
    return lax.cond(
        flag, lambda: list(op.run(arguments)), lambda: [ad.zeros_like_aval(value.aval) for value in op.outputs]
    )
