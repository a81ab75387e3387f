"""Has each leaf outside the loops step before the backward pass goes on. Left alone, XLA puts all steps last."""

import dataclasses
from collections.abc import Collection, Mapping

import jax.numpy as jnp

from optaxext._step.graph import Graph, Op, Value
from optaxext._step.waiting import wait_op

# The backward pass waits once this share of the weights is ready. To wait for every bias would slow it.
_LEAST_SHARE = 1 / 64
_PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass
class Work:
    """What depends on one gradient alone. `exits` are the parts of it that anything else needs."""

    gradient: Op
    turn: int
    exits: list[Value] = dataclasses.field(default_factory=list)


def order(graph: Graph, params: Mapping[str, Value], leaves: Collection[str], homes: Collection[Value]) -> set[str]:
    """Orders the steps of `leaves`, and returns those that cannot step alone."""
    works = [work for work in _find_work(graph) if work.gradient.leaf in leaves]
    shared = {
        str(work.gradient.leaf)
        for work in works
        if any(value not in homes and value.size >= max(4, work.gradient.outputs[0].size) for value in work.exits)
    }
    places = {op: place for place, op in enumerate(graph.ops)}
    producers, readers = graph.producers(), _readers(graph, params.values())
    ready: dict[Op, list[Work]] = {}
    for work in works:
        if (leaf := str(work.gradient.leaf)) not in shared:
            own = [op for op in readers.get(params[leaf], []) if op.turn == work.turn]
            ready.setdefault(max([producers[work.gradient.inputs[0]], *own], key=places.__getitem__), []).append(work)
            _write_last(
                graph, work, [value for op in own if op.name in _PRODUCTS for value in op.outputs], params[leaf]
            )
    _insert_waits(graph, ready, _LEAST_SHARE * sum(value.nbytes for value in params.values()))
    return shared


def _write_last(graph: Graph, work: Work, readings: list[Value], param: Value) -> None:
    """Has the new parameter wait for what the backward pass makes of the old one, which XLA:CPU would else copy."""
    new = graph.results[graph.inputs.index(param)]
    if readings and new in work.exits:
        waited = Value(new.aval)
        graph.ops.append(wait_op([new], readings, [waited], cpu_only=True))
        graph.results[graph.inputs.index(param)] = work.exits[work.exits.index(new)] = waited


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
    """The ops that read each parameter, or a view of it."""
    views = {value: value for value in params}
    readers: dict[Value, list[Op]] = {}
    for op in graph.ops:
        for value in op.inputs:
            if value in views:
                readers.setdefault(views[value], []).append(op)
        if op.name in ("fence", "reshape", "transpose"):
            views |= {new: views[old] for old, new in zip(op.inputs, op.outputs, strict=True) if old in views}
    return readers


def _insert_waits(graph: Graph, ready: Mapping[Op, list[Work]], least_bytes: float) -> None:
    cotangents = _shared_cotangents(graph)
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
        if op.turn is not None:
            op.inputs = [waited.get(value, value) for value in op.inputs]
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
