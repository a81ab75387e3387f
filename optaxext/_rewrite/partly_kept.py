"""Keeps a value for only the last layers of a scan, where remat computes it again for the others.

Remat's label shows the value in the forward scan, and its recomputation in the backward one. The forward scan writes
it to a buffer with a row for each kept layer, and the backward scan gets a branch that reads the buffer instead.
`split_scans` later makes two loops of that, of which one has no use for the recomputation. The values that have labels
never give an op that jumps two roundings (keepable.py), and decisions are stored for all layers as before.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from optaxext._program import calls
from optaxext._program.blocks import on_mesh_of
from optaxext._program.graph import Graph, Op, Value
from optaxext._rewrite.keepable import Keepable, Kind
from optaxext._rewrite.split_scans import remaining_iterations, unless_last
from optaxext._rewrite.xla import in_place
from optaxext._rewrite.xla.waiting import filled_after


class _Place(NamedTuple):
    """A scan, its body without calls, and the op there that labels a value."""

    scan: Op
    body: Graph
    label: Op


def splittable(model: Graph) -> dict[str, int]:
    """The names of the values that can be kept for some layers, each with the length of its scan."""
    return {name: forward.scan.params["length"] for name, (forward, _) in _find_places(model).items()}


def keep_for_last_layers(model: Graph, counts: Iterable[tuple[str, int]]) -> Graph:
    """Keeps each named value for so many layers. `model` is a forward and backward pass without calls."""
    for name, count in counts:
        forward, backward = _find_places(model)[name]
        row = forward.label.outputs[0].aval
        sharding = row.sharding.update(spec=jax.P(None, *row.sharding.spec))
        buffer = Value(row.update(shape=(count, *row.shape), sharding=sharding, weak_type=False))
        new = {forward.scan: _writing(forward, buffer), backward.scan: _reading(backward, buffer)}
        model = model.rebuilt([each for op in model.ops for each in new.get(op, [op])])
    return model


def _find_places(model: Graph) -> dict[str, list[_Place]]:
    """For each name, where one scan computes the whole value and a scan in the other direction computes it again."""
    places: dict[str, list[_Place]] = {}
    for scan in filter(_can_split, model.ops):
        body = calls.programs(scan)[0].expanded(calls.inlined)
        for op in body.ops:
            if isinstance(op.label, Keepable) and op.label.kind is not Kind.ATTENTION:
                places.setdefault(op.label.name, []).append(_Place(scan, body, op))
    return {name: own for name, own in places.items() if _are_mirrored(own)}


def _can_split(op: Op) -> bool:
    """Only a whole scan is known to fetch its stacks from the host."""
    if op.name != "scan" or op.effects or op.params["length"] < 2:
        return False
    return all(value.aval.memory_space == jax.memory.Space.Device for value in op.values)


def _are_mirrored(places: list[_Place]) -> bool:
    if len(places) != 2:
        return False
    forward, backward = places
    is_same_value = forward.label.outputs[0].has_type_of(backward.label.outputs[0])
    return is_same_value and forward.scan.params["reverse"] != backward.scan.params["reverse"]


def _writing(forward: _Place, buffer: Value) -> list[Op]:
    """The earlier layers write to a row that a later one overwrites, which costs less than a second loop's code."""
    scan, (constants, carries) = forward.scan, calls.scan_parts(forward.scan)
    body = Graph(forward.body.inputs, forward.body.ops, [forward.label.outputs[0], *forward.body.results])

    def iteration(*flat: Any) -> list[Any]:
        held, *own, remaining = flat[constants:]
        value, *results = body.run(*flat[:constants], *own)
        row = jnp.minimum(remaining, buffer.shape[0] - 1)
        return [in_place.write(held, lax.expand_dims(value, (0,)), {0: row}), *results]

    def run(*arguments: Any) -> list[Any]:
        with on_mesh_of(buffer.aval):
            zeros = ad.zeros_like_aval(buffer.aval)
            empty = filled_after(zeros, jnp.zeros((), zeros.dtype), arguments[constants : constants + carries])
        flat = [*arguments[:constants], empty, *arguments[constants:], remaining_iterations(scan)]
        return calls.run_scan(iteration, flat, constants, 1 + carries, **calls.scan_settings(scan))

    return calls.retraced(scan.on(scan.inputs, [buffer, *scan.outputs]), run)


def _reading(backward: _Place, buffer: Value) -> list[Op]:
    scan, label, (constants, carries) = backward.scan, backward.label, calls.scan_parts(backward.scan)
    length, kept = scan.params["length"], buffer.shape[0]
    held, remaining = buffer.fresh(), Value(jax.core.ShapedArray((), jnp.int32))

    def choose(recomputed: Any, held: Any, remaining: Any) -> list[Any]:
        def read() -> list[Any]:
            row = in_place.read(held, {0: length - 1 - remaining}, (1, *buffer.shape[1:]), False)
            return [lax.squeeze(row, (0,))]

        return unless_last(length - kept, remaining, read, lambda: [recomputed])

    choice = Op("choice", (label.inputs[0], held, remaining), label.outputs, choose)
    ops = [choice if op is label else op for op in backward.body.ops]
    body = Graph([held, *backward.body.inputs, remaining], ops, backward.body.results)

    def run(*arguments: Any) -> list[Any]:
        flat = [*arguments, remaining_iterations(scan)]
        return calls.run_scan(body.run, flat, 1 + constants, carries, **calls.scan_settings(scan))

    return calls.retraced(scan, run, [buffer, *scan.inputs])
