"""Proof that an op can run one block at a time along an axis, through calls, branches and loops too."""

import dataclasses
from collections.abc import Iterator, Mapping

from optaxext._step.graph import Graph, Op, Value, effects, scan_parts
from optaxext._step.threads import Thread, threads

# The parameter that holds the program of an op that only calls it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "eval_jaxpr": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}

Place = Value | int  # a value inside an op, or a position among the op's own


@dataclasses.dataclass(frozen=True)
class Cut:
    """The axis along which each of an op's values is cut. One that has none is the same for every block."""

    axes: Thread
    reduces: bool = False  # the result is partial, and those of all blocks must be combined
    programs: tuple[Graph, ...] = ()
    inner: Mapping[Op, "Cut"] = dataclasses.field(default_factory=dict)
    inner_axes: Mapping[Place, int] = dataclasses.field(default_factory=dict)


def find_cut(op: Op, wanted: Thread, blocks: int) -> Cut | None:
    """How to cut `op` into `blocks` so that the positions in `wanted` are cut along those axes, if it can be."""
    if op.equation is not None and effects(op.equation):
        return None
    cut = _through_programs(op, wanted, blocks) if _programs(op) else _through_primitive(op, wanted)
    values = op.values
    return cut if cut and all(_divides(values[place], axis, blocks) for place, axis in cut.axes.items()) else None


def block_source(op: Op, value: Value, axis: int, blocks: int) -> tuple[Op, Cut] | None:
    """How to compute one block of `value`, a result of `op`, again. Loops cost too much for that."""
    if op.name == "fence":
        op = Op("copy", [op.inputs[op.outputs.index(value)]], [value], function=lambda same: [same])
    cut = None if op.name in ("scan", "while") else find_cut(op, {op.values.index(value): axis}, blocks)
    return None if cut is None else (op, cut)


def _divides(value: Value, axis: int, blocks: int) -> bool:
    is_local = value.aval.sharding.spec[axis] is None
    return is_local and value.shape[axis] >= blocks and value.shape[axis] % blocks == 0


def _through_primitive(op: Op, wanted: Thread) -> Cut | None:
    axes: Thread = {}
    for thread in threads(op):
        if thread.items() & wanted.items():
            if thread.keys() & axes.keys():
                return None
            axes |= thread
    return Cut(axes, reduces=max(axes) < len(op.inputs)) if wanted.items() <= axes.items() else None


def _through_programs(op: Op, wanted: Thread, blocks: int) -> Cut | None:
    """Spreads the axes to all that they touch inside `op`. No op there may reduce them, or want another."""
    programs = tuple(map(Graph.of, _programs(op)))
    neighbours: dict[Place, list[tuple[Place, int]]] = {}
    for first, second, shift in _links(op, programs):
        neighbours.setdefault(first, []).append((second, shift))
        neighbours.setdefault(second, []).append((first, -shift))
    touching: dict[Place, list[Op]] = {}
    for each in (each for program in programs for each in program.ops):
        for value in each.values:
            touching.setdefault(value, []).append(each)

    axes: dict[Place, int] = {}
    cuts: dict[Op, Cut] = {}
    pending: list[tuple[Place, int]] = list(wanted.items())
    while pending:
        place, axis = pending.pop()
        if axis < 0 or axes.get(place, axis) != axis:
            return None
        if place in axes:
            continue
        axes[place] = axis
        pending += [(other, axis + shift) for other, shift in neighbours.get(place, ())]
        for each in touching.get(place, ()):
            known = {position: axes[value] for position, value in enumerate(each.values) if value in axes}
            if each in cuts and known.items() <= cuts[each].axes.items():
                continue
            if (cut := find_cut(each, known, blocks)) is None or cut.reduces:
                return None
            cuts[each] = cut
            pending += [(each.values[position], along) for position, along in cut.axes.items()]
    own = {place: axis for place, axis in axes.items() if isinstance(place, int)}
    return Cut(own, False, programs, cuts, axes)


def _programs(op: Op) -> list[object]:
    if op.name == "cond":
        return list(op.params["branches"])
    names = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}.get(op.name, [CALLS.get(op.name, "")])
    return [op.params[name] for name in names if name in op.params]


def _links(op: Op, programs: tuple[Graph, ...]) -> Iterator[tuple[Place, Place, int]]:
    """Pairs of places that hold the same array, and how an axis's number changes from the first to the second."""
    inputs, outputs = range(len(op.inputs)), range(len(op.inputs), len(op.values))
    alike: list[Iterator[tuple[Place, Place]]] = []
    if op.name == "scan":
        (body,), (constants, carries) = programs, scan_parts(op)
        fixed = constants + carries
        alike += [zip(inputs[:fixed], body.inputs, strict=False), zip(outputs[:carries], body.results, strict=False)]
        alike.append(zip(inputs[constants:fixed], outputs, strict=False))
        stacked = zip([*inputs[fixed:], *outputs[carries:]], body.inputs[fixed:] + body.results[carries:], strict=True)
        yield from ((outer, inner, -1) for outer, inner in stacked)
    elif op.name == "while":
        (test, body), tested = programs, op.params["cond_nconsts"]
        carried = inputs[len(inputs) - len(outputs) :]
        alike += [zip([*inputs[:tested], *carried], test.inputs, strict=True), zip(carried, outputs, strict=True)]
        alike += [zip(inputs[tested:], body.inputs, strict=True), zip(outputs, body.results, strict=True)]
    else:
        for program in programs:
            alike.append(zip([*inputs[op.name == "cond" :], *outputs], program.inputs + program.results, strict=True))
    yield from ((first, second, 0) for pairs in alike for first, second in pairs)
