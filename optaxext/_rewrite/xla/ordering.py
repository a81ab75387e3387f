"""Has each leaf outside the loops step before the backward pass goes on. Left alone, XLA puts all updates last."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp

from optaxext._program.axis_rules import ELEMENTWISE
from optaxext._program.calls import PRODUCTS
from optaxext._program.gradients import FEW, PASS_START, Donations, GradientFlow
from optaxext._program.graph import Graph, Op, Value
from optaxext._rewrite.xla.waiting import wait_op

# The backward pass waits once this share of the weights is ready. To wait for every bias would slow it.
_LEAST_SHARE = 1 / 64
_VIEWS = frozenset({"reshape", "transpose"})
_PASSING = ELEMENTWISE | _VIEWS | {"cond"}


@dataclasses.dataclass(frozen=True)
class Update:
    """What depends on one gradient of one pass alone. `exits` are the parts of it that anything else needs."""

    leaf: str
    gradient: Value
    pass_index: int
    exits: Sequence[Value]

    def is_separate(self, donations: Donations) -> bool:
        """Whether nothing as large as the gradient has to wait for the other leaves."""
        return all(value in donations or value.size < max(FEW, self.gradient.size) for value in self.exits)


def find_updates(graph: Graph, flow: GradientFlow) -> list[Update]:
    def gradient_of(value: Value) -> Value | None:
        return flow.sources.get(value, (0, None))[1]

    exits: dict[Value | None, list[Value]] = {}
    for op in graph.ops:
        own = gradient_of(op.outputs[0]) if op.outputs and op.name != "loop" else None
        for value in (value for value in op.inputs if gradient_of(value) is not own):
            exits.setdefault(gradient_of(value), []).append(value)
    for value in graph.results:
        exits.setdefault(gradient_of(value), []).append(value)
    marks = [(op.leaf, op.outputs[0]) for op in graph.ops if op.leaf is not None]
    return [Update(leaf, gradient, flow.sources[gradient][0], exits.get(gradient, [])) for leaf, gradient in marks]


def order_updates(
    graph: Graph, flow: GradientFlow, updates: Sequence[Update], params: Mapping[str, Value], donations: Donations
) -> Graph:
    readers = _readers(graph, [*params.values(), *filter(None, donations.values())])
    used = {*graph.users, *graph.results}
    ready: dict[Value, list[Update]] = {}  # by the first result of the op after which they can run
    waits: list[Op] = []
    for update in updates:
        own = [
            op for op in readers.get(params[update.leaf], []) if flow.pass_of(op) == update.pass_index and op.outputs
        ]
        last = max([graph.producers[graph.producers[update.gradient].inputs[0]], *own], key=graph.positions.__getitem__)
        ready.setdefault(last.outputs[0], []).append(update)
        for new, old in {value: old for value in update.exits if (old := donations.get(value))}.items():
            # A write waits for what else is made of the array that it overwrites, which XLA:CPU would otherwise copy.
            others = [op for op in readers.get(old, []) if flow.pass_of(op) in (None, update.pass_index)]
            readings = [v for op in others for v in op.outputs if op.name in PRODUCTS and flow.pass_of(op) is not None]
            if sums := [v for op in others for v in op.outputs if v.size < FEW and v in used]:
                readings += sums + [value for value in update.exits if value.size < FEW and value not in donations]
            if readings and new.size >= FEW:
                waits.append(wait_op([new], readings, [new.fresh()], cpu_only=True))

    written = {op.inputs[0]: op.outputs[0] for op in waits}
    ops = [op.with_replaced(written) if flow.is_conditional_step(op) else op for op in graph.ops]
    ops = _with_waits(ops, flow, ready, written, _LEAST_SHARE * sum(value.nbytes for value in params.values()))
    return graph.rebuilt(ops + waits, [written.get(value, value) for value in graph.results])


def _readers(graph: Graph, params: Collection[Value]) -> dict[Value, list[Op]]:
    """The ops that read each of `params`, or what XLA computes from it alone in passing."""
    views = {value: value for value in params}
    readers: dict[Value, list[Op]] = {}
    for op in graph.ops:
        read = {views.get(value) for value in op.inputs if value.size > 1}
        for param in read:
            if param is not None:
                readers.setdefault(param, []).append(op)
        if op.name == "fence":
            views |= {new: views[old] for old, new in zip(op.inputs, op.outputs, strict=True) if old in views}
        elif op.name in _PASSING and len(read) == 1 and (param := read.pop()) is not None:
            views |= dict.fromkeys(op.outputs, param)
    return readers


def _with_waits(
    ops: Sequence[Op],
    flow: GradientFlow,
    ready: Mapping[Value, list[Update]],
    written: Mapping[Value, Value],
    least_bytes: float,
) -> list[Op]:
    cotangents = _shared_cotangents(ops, flow)
    forward = [value for op in ops if flow.pass_of(op) is None for value in op.outputs]
    activations = {value for value in forward if value.size > 1 and jnp.issubdtype(value.aval.dtype, jnp.inexact)}
    activations, seeded = _through_fences(ops, activations)
    pending: list[Update] = []
    waited: dict[Value, Value] = {}
    result = []
    for op in ops:
        index = flow.pass_of(op)
        pending = [update for update in pending if index in (None, update.pass_index)]
        held = [value for value in dict.fromkeys(op.inputs) if value in cotangents and index is not None]
        if held and pending and sum(update.gradient.nbytes for update in pending) >= least_bytes:
            before = [waited.get(value, value) for value in held]
            waited |= {value: value.fresh() for value in held}
            first = list(dict.fromkeys(written.get(value, value) for update in pending for value in update.exits))
            result.append(wait_op(before, first, [waited[value] for value in held]))
            pending = []
        saved = [waited.get(value, value) for value in op.inputs if value in activations] if op.name == "fence" else []
        arriving = [waited.get(value, value) for value in op.inputs if value in seeded]
        op = op if index is None else op.with_replaced(waited)
        if arriving and saved:  # XLA:CPU would recompute every layer at the start of the backward pass
            late = {value: value.fresh() for value in saved}
            result.append(wait_op(list(late), arriving, list(late.values()), cpu_only=True))
            op = op.with_replaced(late)
        result.append(op)
        pending += ready.get(op.outputs[0], []) if op.outputs else []
    return result


def _through_fences(ops: Sequence[Op], forward: Collection[Value]) -> tuple[set[Value], set[Value]]:
    """The activations with those that are recomputed, as nested remat does, and the values that the seed reaches."""
    activations, seeded = set(forward), set[Value]()
    for op in ops:
        if op.name == "fence":
            for own in (activations, seeded):
                own.update(new for old, new in zip(op.inputs, op.outputs, strict=True) if old in own)
        elif op.name == PASS_START or not seeded.isdisjoint(op.inputs):
            seeded.update(op.outputs)
        elif not activations.isdisjoint(op.inputs):
            activations.update(v for v in op.outputs if v.size > 1 and jnp.issubdtype(v.aval.dtype, jnp.inexact))
    return activations - seeded, seeded


def _shared_cotangents(ops: Sequence[Op], flow: GradientFlow) -> set[Value]:
    """The values of the backward pass that lead to more than one gradient, or to a loop: those of activations."""
    leads: dict[Value, Op | None] = {}  # to which gradient, or with None to several
    for op in reversed(ops):
        if op.leaf is not None or flow.pass_of(op) is not None:
            ends = {op} if op.leaf is not None else {leads[value] for value in op.outputs if value in leads}
            for value in op.inputs if ends else ():
                all_ends = ends | {leads.get(value, next(iter(ends)))}
                leads[value] = all_ends.pop() if len(all_ends) == 1 else None
    looped = {value for op in ops if op.name == "loop" for value in op.inputs}
    backward = {value for op in ops if flow.pass_of(op) is not None and op.name != "fence" for value in op.outputs}
    shared = {value for value in backward if value in looped or leads.get(value, ()) is None}
    return {value for value in shared if jnp.issubdtype(value.aval.dtype, jnp.inexact)}
