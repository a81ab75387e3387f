"""Which gradients the first backward pass keeps, so that a later pass need not go through their layers.

They are those that come last. A later pass then stops early, and saves all the work of those layers, where keeping any
other gradient would save one product. The place at which it stops may lie inside a scan.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES, ELEMENTWISE
from optaxext._program.blocks import on_mesh_of
from optaxext._program.costs import device_bytes
from optaxext._program.decisions import jumps
from optaxext._program.graph import Graph, Op, Value
from optaxext._rewrite.loops import scans_arrays
from optaxext._rewrite.split_scans import remaining_iterations, unless_last
from optaxext._rewrite.xla import in_place
from optaxext._rewrite.xla.waiting import filled_after


@dataclasses.dataclass(frozen=True)
class Skipped:
    """The part of the backward pass that runs only once.

    Attributes:
        ops: Its ops.
        gradients: The gradients that those make, which are kept whole.
        scan: A scan before them, of which only the last `layers` iterations run once.
        layers: Their number.
        nbytes: The size of all that is kept.
    """

    ops: Sequence[Op] = ()
    gradients: Sequence[Value] = ()
    scan: Op | None = None
    layers: int = 0
    nbytes: int = 0


def find_skippable(graph: Graph, backward: Sequence[Op], gradients: Collection[Value]) -> Iterator[Skipped]:
    """Yields ever larger parts of the `backward` ops. A lookup's gradient comes later, but is cheap to make again."""
    places = {op: at for at, op in enumerate(backward)}
    made: dict[int, list[Value]] = {}
    for gradient in gradients:
        if (maker := _copies_back(graph, gradient)[-1]) in places:
            made.setdefault(places[maker], []).append(gradient)
    costly = [at for at in made if calls.has_product(backward[at])]
    if not costly:
        return
    # What is repeated after the skipped part would mix its values with new ones, which an op that jumps must not do.
    end = max([*costly, *(at for at, op in enumerate(backward) if any(map(jumps, calls.nested_ops(op))))]) + 1

    kept, nbytes = list[Value](), 0
    for at in sorted((at for at in made if at < end), reverse=True):
        op = backward[at]
        if _can_split(op):
            layer = sum(map(device_bytes, calls.stacked_outputs(op))) // op.params["length"]
            for count in range(1, op.params["length"]):
                yield Skipped(backward[at + 1 : end], tuple(kept), op, count, nbytes + count * layer)
        kept += made[at]
        nbytes += sum(map(device_bytes, made[at]))
        if at in costly:
            yield Skipped(backward[at:end], tuple(kept), nbytes=nbytes)


def choose_skipped(graph: Graph, backward: Sequence[Op], gradients: Collection[Value], max_bytes: int) -> Skipped:
    """The largest part whose gradients fit in `max_bytes`, with the ops that only rearrange those."""
    chosen = Skipped()
    for skipped in find_skippable(graph, backward, gradients) if max_bytes else ():
        if skipped.nbytes > max_bytes:
            break
        chosen = skipped
    copies = [op for gradient in chosen.gradients for op in _copies_back(graph, gradient) if op is not None]
    return dataclasses.replace(chosen, ops=list(dict.fromkeys([*chosen.ops, *copies])))


def _copies_back(graph: Graph, gradient: Value) -> list[Op | None]:
    """The ops that cast, transpose or scale a gradient, from the last one back to the op that makes it."""
    ops = [graph.producers.get(gradient)]
    while (op := ops[-1]) is not None and op.name in COPIES | ELEMENTWISE:
        arrays = [value for value in op.inputs if value.size == gradient.size]
        if len(arrays) != 1:
            break
        ops.append(graph.producers.get(arrays[0]))
    return ops


def _can_split(op: Op) -> bool:
    """The layers must be the scan's own iterations, since no update can follow them into a branch."""
    if op.name != "scan" or op.effects or any(map(scans_arrays, calls.programs(op)[0].ops)):
        return False
    return calls.has_product(op) and bool(calls.stacked_outputs(op))


def storing_scan(scan: Op, layers: int) -> tuple[list[Op], list[Value]]:
    """Returns `scan` with further results, and those: the stacked results of its last `layers` iterations.

    The earlier iterations write to a row that a later one overwrites, which costs less than a second loop's code.
    """
    (body,), (constants, carries) = calls.programs(scan), calls.scan_parts(scan)
    stacks = calls.stacked_outputs(scan)
    buffers = [Value(stack.aval.update(shape=(layers, *stack.shape[1:]), weak_type=False)) for stack in stacks]
    fixed, count = constants + carries, len(buffers)

    def iteration(*flat: Any) -> list[Any]:
        held, (*rows, remaining) = flat[fixed : fixed + count], flat[fixed + count :]
        results = body.run(*flat[:fixed], *rows)
        row = {0: jnp.minimum(remaining, layers - 1)}
        pairs = zip(held, results[carries:], strict=True)
        written = [in_place.write(buffer, lax.expand_dims(new, (0,)), row) for buffer, new in pairs]
        return [*results[:carries], *written, *results[carries:]]

    def run(*arguments: Any) -> list[Any]:
        empty = [_zeros_after(buffer, arguments[constants:fixed]) for buffer in buffers]
        flat = [*arguments[:fixed], *empty, *arguments[fixed:], remaining_iterations(scan)]
        return calls.run_scan(iteration, flat, constants, carries + count, **calls.scan_settings(scan))

    outputs = [*scan.outputs[:carries], *buffers, *stacks]
    return calls.retraced(scan.on(scan.inputs, outputs), run), buffers


def reading_scan(scan: Op, buffers: Sequence[Value]) -> list[Op]:
    """Returns `scan` with its last iterations' results read from `buffers`. Its carries stop before those."""
    (body,), (constants, carries) = calls.programs(scan), calls.scan_parts(scan)
    count, layers = len(buffers), buffers[0].shape[0]

    def iteration(*flat: Any) -> list[Any]:
        held, (*own, remaining) = flat[:count], flat[count:]

        def read() -> list[Any]:
            rows = [in_place.read(buffer, {0: remaining}, (1, *buffer.shape[1:]), False) for buffer in held]
            return [*own[constants : constants + carries], *(lax.squeeze(row, (0,)) for row in rows)]

        return unless_last(layers, remaining, lambda: body.run(*own), read)

    def run(*arguments: Any) -> list[Any]:
        flat = [*arguments, remaining_iterations(scan)]
        return calls.run_scan(iteration, flat, count + constants, carries, **calls.scan_settings(scan))

    return calls.retraced(scan, run, [*buffers, *scan.inputs])


def _zeros_after(like: Value, first: Sequence[Any]) -> Any:
    with on_mesh_of(like.aval):
        return filled_after(ad.zeros_like_aval(like.aval), jnp.zeros((), like.aval.dtype), first)
