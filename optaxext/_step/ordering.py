"""Has each leaf outside the loops step before the backward pass goes on. Left alone, XLA puts all steps last."""

import dataclasses
from collections.abc import Collection, Mapping

import jax.numpy as jnp

from optaxext._step.exits import Homes
from optaxext._step.graph import Graph, Op, Value
from optaxext._step.passes import FEW
from optaxext._step.threads import ELEMENTWISE
from optaxext._step.waiting import wait_op

# The backward pass waits once this share of the weights is ready. To wait for every bias would slow it.
_LEAST_SHARE = 1 / 64
_PRODUCTS = ("dot_general", "conv_general_dilated")
_VIEWS = frozenset({"reshape", "transpose"})
_PASSING = ELEMENTWISE | _VIEWS | {"cond"}


@dataclasses.dataclass
class Work:
    """What depends on one gradient alone. `exits` are the parts of it that anything else needs."""

    gradient: Op
    turn: int
    exits: list[Value] = dataclasses.field(default_factory=list)


def order(graph: Graph, params: Mapping[str, Value], leaves: Collection[str], homes: Homes) -> set[str]:
    """Orders the steps of `leaves`, and returns those that cannot step alone."""
    works = [work for work in _find_work(graph) if work.gradient.leaf in leaves]
    shared = {
        str(work.gradient.leaf)
        for work in works
        if any(value not in homes and value.size >= max(FEW, work.gradient.outputs[0].size) for value in work.exits)
    }
    works = [work for work in works if work.gradient.leaf not in shared]
    places = {op: place for place, op in enumerate(graph.ops)}
    producers, readers = graph.producers(), _readers(graph, [*params.values(), *filter(None, homes.values())])
    used = {*graph.users(), *graph.results}
    ready: dict[Op, list[Work]] = {}
    for work in works:
        param = params[str(work.gradient.leaf)]
        own = [op for op in readers.get(param, []) if op.turn == work.turn]
        ready.setdefault(max([producers[work.gradient.inputs[0]], *own], key=places.__getitem__), []).append(work)
        for new, old in {value: home for value in work.exits if (home := homes.get(value))}.items():
            others = [op for op in readers.get(old, []) if op.turn in (None, work.turn)]
            readings = [v for op in others for v in op.outputs if op.name in _PRODUCTS and op.turn is not None]
            if sums := [v for op in others for v in op.outputs if v.size < FEW and v in used]:
                readings += sums + [value for value in work.exits if value.size < FEW and value not in homes]
            if readings and new.size >= FEW:
                _write_last(graph, work, new, readings)
    _insert_waits(graph, ready, _LEAST_SHARE * sum(value.nbytes for value in params.values()))
    for work in works:
        _put_off_early_terms(graph, sorted(_terms(work.gradient, producers), key=places.__getitem__))
    graph.tidy()
    return shared


def _write_last(graph: Graph, work: Work, new: Value, readings: list[Value]) -> None:
    """Has `new` wait for what else is made of the array that it overwrites, which XLA:CPU would otherwise copy."""
    waited = Value(new.aval)
    for values in [graph.results, work.exits, *(op.inputs for op in graph.ops if op.name == "gate")]:
        values[:] = [waited if value is new else value for value in values]
    graph.ops.append(wait_op([new], readings, [waited], cpu_only=True))


def _terms(op: Op, producers: Mapping[Value, Op]) -> set[Op]:
    """The ops whose results add up to a gradient."""
    terms, pending = set(), [op]
    while pending:
        each = pending.pop()
        if each is op or each.name in {"add_any", "convert_element_type", *_VIEWS}:
            pending += [producers[value] for value in each.inputs if value in producers]
        elif each.turn is not None:
            terms.add(each)
    return terms


def _put_off_early_terms(graph: Graph, terms: list[Op]) -> None:
    """Keeps a tied output layer's operands, not their larger product, until the embedding's own term is due."""
    for op in terms[:-1]:
        is_smaller = op.name == "dot_general" and sum(value.nbytes for value in op.inputs) < op.outputs[0].nbytes
        if is_smaller and graph.descendants(op.outputs).isdisjoint(terms[-1].inputs):
            side = min((0, 1), key=lambda side: op.inputs[side].size)
            operand, op.inputs[side] = op.inputs[side], Value(op.inputs[side].aval)
            first = [value for value in terms[-1].inputs if value.size < op.outputs[0].size]
            graph.ops.append(wait_op([operand], first, [op.inputs[side]]))


def _find_work(graph: Graph) -> list[Work]:
    works: list[Work] = []
    sources: dict[Value, tuple[int, Work | None]] = {}  # the latest pass that a value reads, and the one gradient there
    for op in graph.ops:
        read = [sources[value] for value in op.inputs if value in sources]
        if not read and op.turn is None:
            continue
        turn = op.turn if op.turn is not None else max(turn for turn, _ in read)
        latest = [work for at, work in read if at == turn]
        own = latest[0] if op.turn is None and op.name != "gate" and all(w is latest[0] for w in latest) else None
        if op.leaf is not None:
            works.append(own := Work(op, turn))
        for value in op.inputs:
            if (work := sources.get(value, (0, None))[1]) is not None and work is not own:
                work.exits.append(value)
        sources |= dict.fromkeys(op.outputs, (turn, own))
    for value in graph.results:
        if (work := sources.get(value, (0, None))[1]) is not None:
            work.exits.append(value)
    return works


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


def _insert_waits(graph: Graph, ready: Mapping[Op, list[Work]], least_bytes: float) -> None:
    cotangents = _shared_cotangents(graph)
    forward = [value for op in graph.ops if op.turn is None for value in op.outputs]
    activations = {value for value in forward if value.size > 1 and jnp.issubdtype(value.aval.dtype, jnp.inexact)}
    pending: list[Work] = []
    waited: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        pending = [work for work in pending if op.turn in (None, work.turn)]
        held = [value for value in dict.fromkeys(op.inputs) if value in cotangents and op.turn is not None]
        if held and pending and sum(work.gradient.outputs[0].nbytes for work in pending) >= least_bytes:
            before = [waited.get(value, value) for value in held]
            waited |= {value: Value(value.aval) for value in held}
            first = list(dict.fromkeys(value for work in pending for value in work.exits))
            ops.append(wait_op(before, first, [waited[value] for value in held]))
            pending = []
        saved = [value for value in op.inputs if value in activations] if op.name == "fence" else []
        if op.turn is not None:
            op.inputs = [waited.get(value, value) for value in op.inputs]
        if held and saved:  # XLA:CPU would recompute every layer at the start of the backward pass
            late = {value: Value(value.aval) for value in saved}
            ops.append(wait_op(saved, [waited.get(value, value) for value in held], list(late.values()), cpu_only=True))
            op.inputs = [late.get(value, value) for value in op.inputs]
        ops.append(op)
        pending += ready.get(op, [])
    graph.ops = ops
    graph.tidy()


def _shared_cotangents(graph: Graph) -> set[Value]:
    """The values of the backward pass that lead to more than one gradient, or to a loop: those of activations."""
    leads: dict[Value, set[Op]] = {}
    for op in reversed(graph.ops):
        if op.leaf is not None or op.turn is not None:
            ends = {op} if op.leaf is not None else set().union(*(leads.get(value, ()) for value in op.outputs))
            for value in op.inputs:
                leads.setdefault(value, set()).update(ends)
    looped = {value for op in graph.ops if op.name == "loop" for value in op.inputs}
    seeds = {value for op in graph.ops if op.turn is not None and op.name != "fence" for value in op.outputs}
    return {
        value
        for value in seeds
        if (len(leads.get(value, ())) > 1 or value in looped) and jnp.issubdtype(value.aval.dtype, jnp.inexact)
    }
