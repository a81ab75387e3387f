"""Opens the calls and branches that hide a loop, or that tie the leaves together."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding

from optaxext._math.hints import ORDERING_HINTS
from optaxext._step.cuts import CALLS, find_cut
from optaxext._step.graph import Graph, Op, Value, effects, nested_equations

GRADIENT_PREFIX = "optaxext gradient of "


@dataclasses.dataclass(frozen=True)
class Stack:
    """A scanned leaf. `axis` is None where its layers were rearranged on their way to the loop."""

    layers: int
    axis: int | None
    hidden_in: str | None = None  # the primitive around the loop, if that cannot be opened


def open_model(graph: Graph, seed: Value) -> None:
    """Opens the model's calls, and marks the backward pass, which is all that lies between `seed` and a gradient."""
    backward = {seed}
    optimizing: set[Value] = set()

    def visit(op: Op) -> Graph | None:
        is_backward = not backward.isdisjoint(op.inputs)
        if op.name == "name" and is_backward and op.params["name"].startswith(GRADIENT_PREFIX):
            op.leaf = op.params["name"].removeprefix(GRADIENT_PREFIX)
        if op.leaf is not None or not optimizing.isdisjoint(op.inputs):
            optimizing.update(op.outputs)
        elif op.name in CALLS and (inside := _called(op)):
            return inside
        elif is_backward:
            op.turn = 0
            backward.update(op.outputs)
        return None

    graph.expand(visit)


def open_optimizer(graph: Graph, stacks: Mapping[str, Stack], state: Sequence[Value]) -> dict[Value, Value]:
    """Opens what reads a scanned leaf's gradient, or those of several leaves.

    A loop of zero or one trips stays shut if gradients reach it only after they were added to arrays of the `state`,
    as under `accumulate`. Returns those sums, each with the array that it may overwrite.
    """
    owners: dict[Value, frozenset[str]] = {}
    homes = {value: value for value in state}
    buffers: dict[Value, Value] = {}

    def visit(op: Op) -> Graph | None:
        if op.params.get("name") in ORDERING_HINTS:
            return Graph([], [], op.inputs[:1])
        bulk = [value for value in op.inputs if value in owners]
        leaves = frozenset([op.leaf]) if op.leaf is not None else frozenset().union(*map(owners.__getitem__, bulk))
        if _runs_at_most_once(op) and bulk and all(value in homes for value in bulk):
            buffers.update({value: homes[value] for value in bulk})
            op.name = "gate"
            return None
        if (len(leaves) > 1 or not leaves.isdisjoint(stacks)) and (inside := _opened(op, bulk, leaves, stacks)):
            return inside
        for value in op.outputs:
            if leaves and value.size > 1:
                owners[value] = leaves
            if home := next((homes[old] for old in op.inputs if old in homes and same_type(old, value)), None):
                homes[value] = home
        return None

    graph.expand(visit)
    return buffers


def same_type(first: Value, second: Value) -> bool:
    def kind(aval: Any) -> tuple[Any, ...]:
        return aval.shape, aval.dtype, tuple(aval.sharding.spec), aval.manual_axis_type, aval.memory_space

    return kind(first.aval) == kind(second.aval)


def _opened(op: Op, bulk: list[Value], leaves: frozenset[str], stacks: Mapping[str, Stack]) -> Graph | None:
    if op.name in CALLS:
        return _called(op)
    if numbers := {value: source for value, source in _passed_through(op).items() if value.size == 1}:
        return _bypassed(op, numbers)
    if op.name != "cond" and not _runs_at_most_once(op):
        return None
    if len(leaves) == 1 and (op.params.get("branches_platforms") or all(value.size > 1 for value in op.outputs)):
        place, layers = op.inputs.index(bulk[0]), stacks[min(leaves)].layers
        if any(find_cut(op, {place: axis}, layers) for axis in range(len(bulk[0].shape))):
            return None
    # Every branch will run, so none may print, or loop for ever on inputs that were not meant for it.
    if effects(op.equation) or any(
        inner.primitive.name == "while" and not _is_once(inner) for inner in nested_equations(op)
    ):
        return None
    if op.name == "cond":
        return _selected(op, op.inputs[0], [Graph.of(branch, op.inputs[1:]) for branch in op.params["branches"]])
    carried = op.inputs[-len(op.outputs) :]
    return _selected(op, carried[0], [Graph([], [], carried), Graph.of(op.params["body_jaxpr"], op.inputs)])


def _passed_through(op: Op) -> dict[Value, Value]:
    """The results that are operands, unchanged. A number that shares a barrier with a gradient is no figure of it."""
    if op.name == "optimization_barrier":
        return {} if op.is_bypassed else dict(zip(op.outputs, op.inputs, strict=True))
    if op.name != "cond" or op.is_bypassed:
        return {}
    origins = []
    for branch in (Graph.of(jaxpr, op.inputs[1:]) for jaxpr in op.params["branches"]):
        branch.expand(lambda each: Graph([], [], each.inputs) if each.name == "optimization_barrier" else None)
        origins.append(branch.results)
    return {
        value: first
        for value, first, *rest in zip(op.outputs, *origins, strict=True)
        if first in op.inputs and set(rest) <= {first}
    }


def _bypassed(op: Op, sources: Mapping[Value, Value]) -> Graph:
    copy = dataclasses.replace(op, outputs=[Value(value.aval) for value in op.outputs], is_bypassed=True)
    return Graph([], [copy], [sources.get(old, new) for old, new in zip(op.outputs, copy.outputs, strict=True)])


def _selected(op: Op, which: Value, branches: list[Graph]) -> Graph:
    outputs = [Value(value.aval) for value in op.outputs]
    selects = [
        Op("select_n", [which, *cases], [output], function=lambda *operands: [lax.select_n(*operands)])
        for output, *cases in zip(outputs, *(branch.results for branch in branches), strict=True)
    ]
    return Graph([], [*(each for branch in branches for each in branch.ops), *selects], outputs)


def _runs_at_most_once(op: Op) -> bool:
    return op.name == "while" and _is_once(op.equation)


def _is_once(loop: Any) -> bool:
    """Whether a `while` tests its first carry, which its body then clears, as `overwrite_if` does."""
    test, body = Graph.of(loop.params["cond_jaxpr"]), Graph.of(loop.params["body_jaxpr"])
    clear = body.producers().get(body.results[0])
    if loop.params["cond_nconsts"] or test.results != test.inputs[:1] or clear is None or clear.name != "and":
        return False
    return any(value.constant is not None and not value.constant for value in clear.inputs)


def _called(op: Op) -> Graph | None:
    """The inside of a call, unless the call says more than this graph can."""
    if CALLS[op.name] not in op.params:
        return None
    before: list[Op] = []
    after: list[Op] = []
    inputs = op.inputs
    if op.name == "remat2" and op.params["differentiated"]:
        inputs = _fenced(inputs, op.params["prevent_cse"], before)
    if op.name == "jit":
        shardings = [each for each in op.params["in_shardings"] + op.params["out_shardings"] if _is_given(each)]
        is_auto = all(isinstance(each, NamedSharding) and each.mesh.are_all_axes_auto for each in shardings)
        if not is_auto or any(op.params["in_layouts"] + op.params["out_layouts"]):
            return None
        inputs = _constrained(inputs, op.params["in_shardings"], before)
    inside = Graph.of(op.params[CALLS[op.name]], inputs)
    results = _constrained(inside.results, op.params["out_shardings"], after) if op.name == "jit" else inside.results
    return Graph([], before + inside.ops + after, results)


def _fenced(values: list[Value], which: bool | Sequence[bool], ops: list[Op]) -> list[Value]:
    """The barrier that keeps XLA from replacing recomputed values with stored ones."""
    flags = [which] * len(values) if isinstance(which, bool) else which
    fenced = {value: Value(value.aval) for value, flag in zip(values, flags, strict=True) if flag}
    ops.append(Op("fence", list(fenced), list(fenced.values()), function=lambda *same: lax.optimization_barrier(same)))
    return [fenced.get(value, value) for value in values]


def _constrained(values: list[Value], shardings: Sequence[Any], ops: list[Op]) -> list[Value]:
    def constrain(value: Value, sharding: Any) -> Value:
        function = functools.partial(lax.with_sharding_constraint, shardings=sharding)
        traced = Graph.of(jax.make_jaxpr(function)(value.aval), [value])
        ops.extend(traced.ops)
        return traced.results[0]

    return [constrain(value, each) if _is_given(each) else value for value, each in zip(values, shardings, strict=True)]


def _is_given(sharding: Any) -> bool:
    return isinstance(sharding, jax.sharding.Sharding)
