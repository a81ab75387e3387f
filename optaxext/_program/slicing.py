"""Proof that an op can run one block at a time along an axis, through calls, branches and loops too."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optaxext._program import calls
from optaxext._program.axis_rules import RULES, AxisMapping, axis_mappings
from optaxext._program.blocks import Block
from optaxext._program.graph import Graph, Op, Value

# A value inside one of an op's programs, or with None a position among the op's own values.
Endpoint = tuple[int, Value] | tuple[None, int]


@dataclasses.dataclass(frozen=True)
class Slicing:
    """The axis along which each of an op's values is sliced. One that has none is the same for every block."""

    axes: AxisMapping
    length: int = 0  # the greatest common divisor of the sliced axes' sizes
    shards: int = 1  # the least common multiple of the numbers of devices that split them explicitly
    reduces: bool = False  # the result is partial, and those of all blocks must be combined
    inner: Mapping[tuple[int, Op], "Slicing"] | None = None  # for the ops of its programs
    inner_axes: Mapping[Endpoint, int] = dataclasses.field(default_factory=dict)


def find_slicing(op: Op, wanted: AxisMapping) -> Slicing | None:
    """How to run `op` by blocks so that the positions in `wanted` are sliced along those axes, if it can be."""
    if op.effects or op.name == "shard_map" or calls.is_batched_while(op):
        return None
    slicing = _through_programs(op, wanted) if calls.programs(op) else _through_primitive(op, wanted)
    if slicing is None:
        return None
    values, inner = op.values, (slicing.inner or {}).values()
    sliced = [(values[place], axis) for place, axis in slicing.axes.items()]
    length = math.gcd(*(value.shape[axis] for value, axis in sliced), *(each.length for each in inner))
    shards = math.lcm(*(explicit_shards(value, axis) for value, axis in sliced), *(each.shards for each in inner))
    return dataclasses.replace(slicing, length=length, shards=shards)


def slicing_into(op: Op, wanted: AxisMapping, count: int) -> Slicing | None:
    """`find_slicing`, for `count` blocks that each lie in one piece."""
    slicing = find_slicing(op, wanted)
    return (
        slicing if slicing and slicing.shards == 1 and slicing.length >= count and slicing.length % count == 0 else None
    )


def block_source(op: Op, value: Value, axis: int, count: int) -> tuple[Op, Slicing] | None:
    """How to compute one of `count` blocks of `value`, a result of `op`, again. Loops cost too much for that."""
    if op.name == "fence":
        op = Op("copy", (op.inputs[op.outputs.index(value)],), (value,), lambda same: [same])
    slicing = None if op.name in ("scan", "while") else slicing_into(op, {op.values.index(value): axis}, count)
    return None if slicing is None else (op, slicing)


def run_block(op: Op, slicing: Slicing, block: Block, arguments: Sequence[Any]) -> Sequence[Any]:
    """A block of the results of `op`, from that block of its operands. Custom derivative rules are lost."""
    if not slicing.axes:
        return op.run(arguments)
    if slicing.inner is None:
        with op.context():
            return RULES[op.name].run(op, slicing.axes, block.on_current_mesh(), arguments)
    runs = [
        functools.partial(_run_program, at, program, slicing, block) for at, program in enumerate(calls.programs(op))
    ]
    return calls.run_programs(op, runs, arguments)


def explicit_shards(value: Value, axis: int) -> int:
    sharding = value.aval.sharding
    names = sharding.spec[axis] or ()
    return math.prod(sharding.mesh.shape[name] for name in (names if isinstance(names, tuple) else (names,)))


def _run_program(index: int, graph: Graph, slicing: Slicing, block: Block, *arguments: Any) -> list[Any]:
    known = dict(zip(graph.inputs, arguments, strict=True))
    for (at, value), axis in slicing.inner_axes.items():
        if at == index and isinstance(value, Value) and value.constant is not None:
            known[value] = block.read(value.constant, axis)
    for op in graph.ops:
        own = (slicing.inner or {}).get((index, op), Slicing({}))
        results = run_block(op, own, block, [known.get(value, value.constant) for value in op.inputs])
        known.update(zip(op.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in graph.results]


def _through_primitive(op: Op, wanted: AxisMapping) -> Slicing | None:
    axes: AxisMapping = {}
    for mapping in axis_mappings(op):
        if mapping.items() & wanted.items():
            # Two mappings at once would give the diagonal blocks only, unless they share no value.
            if mapping.keys() & axes.keys() or (axes and op.name != "optimization_barrier"):
                return None
            axes |= mapping
    return Slicing(axes, reduces=max(axes) < len(op.inputs)) if wanted.items() <= axes.items() else None


def _through_programs(op: Op, wanted: AxisMapping) -> Slicing | None:
    """Spreads the axes to all that they touch inside `op`. No op there may reduce them, or want another."""
    programs = calls.programs(op)
    neighbours: dict[Endpoint, list[tuple[Endpoint, int]]] = {}
    for first, second, shift in _links(op, programs):
        neighbours.setdefault(first, []).append((second, shift))
        neighbours.setdefault(second, []).append((first, -shift))

    axes: dict[Endpoint, int] = {}
    inner: dict[tuple[int, Op], Slicing] = {}
    pending: list[tuple[Endpoint, int]] = [((None, place), axis) for place, axis in wanted.items()]
    while pending:
        end, axis = pending.pop()
        if axis < 0 or axes.get(end, axis) != axis:
            return None
        if end in axes:
            continue
        axes[end] = axis
        pending += [(other, axis + shift) for other, shift in neighbours.get(end, ())]
        if end[0] is None:
            continue
        at, program = end[0], programs[end[0]]
        for each in filter(None, [program.producers.get(end[1]), *program.users.get(end[1], ())]):
            known = {place: axes[at, value] for place, value in enumerate(each.values) if (at, value) in axes}
            if (at, each) in inner and known.items() <= inner[at, each].axes.items():
                continue
            if (slicing := find_slicing(each, known)) is None or slicing.reduces:
                return None
            inner[at, each] = slicing
            pending += [((at, each.values[place]), along) for place, along in slicing.axes.items()]
    own = {place: axis for (at, place), axis in axes.items() if isinstance(place, int)}
    return Slicing(own, inner=inner, inner_axes=axes)


def _links(op: Op, programs: tuple[Graph, ...]) -> Iterator[tuple[Endpoint, Endpoint, int]]:
    """Pairs of endpoints that hold the same array, and how an axis's number changes from the first to the second."""
    count = len(op.inputs)
    for at, program in enumerate(programs):
        pairs = list(zip(calls.operand_places(op, at), program.inputs, strict=True))
        if op.name != "while" or at:
            pairs += enumerate(program.results, count)
        for place, value in pairs:
            yield (None, place), (at, value), len(value.shape) - len(op.values[place].shape)
    if op.name in ("scan", "while"):
        constants, carries = calls.scan_parts(op) if op.name == "scan" else (count - len(op.outputs), len(op.outputs))
        yield from (((None, constants + carry), (None, count + carry), 0) for carry in range(carries))
