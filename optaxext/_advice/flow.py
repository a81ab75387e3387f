"""What each parameter's update is made of, read from a trace of `update`.

Every value of the traced program carries tags for what it has been through. A mistake in the order of a chain is a pair
of tags that meet where they should not, whichever library the links come from. Our own transformations label what
their arithmetic would not show, such as rounding; see `_protocol/annotations.py`.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from optaxext._program import calls
from optaxext._program.graph import Graph, Op
from optaxext._program.marks import Label
from optaxext._program.zeros import is_literal_zero
from optaxext._protocol.annotations import Event, annotating, annotation_p
from optaxext._protocol.descriptions import is_described
from optaxext._tree.paths import Leaves


class Tag(enum.Enum):
    GRADIENT = enum.auto()
    STATE = enum.auto()  # from the optimizer's state, and from outside any window
    WEIGHT = enum.auto()  # from the parameter, entry by entry, and from outside any window
    DECAYED = enum.auto()  # the same, from inside a window
    FLAG = enum.auto()  # a boolean as a number, which selects and does not scale
    SCALED_WEIGHT = enum.auto()  # a multiple of the parameter, as a decay is
    ROUNDED = enum.auto()  # by a rounding link
    OWN_ROUNDING = enum.auto()  # by one of our optimizers
    CHANGED_AFTER_OWN_ROUNDING = enum.auto()  # no mistake, since a caller can have the optimizer leave it to later
    RAMPED = enum.auto()  # multiplied by a warmup or another schedule
    RAMP_IN_MOMENTS = enum.auto()  # that, and then added to the state
    WINDOWED = enum.auto()
    # The mistakes.
    CHANGED_AFTER_ROUNDING = enum.auto()
    RAMP_CANCELLED = enum.auto()
    DECAY_AFTER_WINDOW = enum.auto()
    STATE_AFTER_WINDOW = enum.auto()


Tags = frozenset[Tag]

_NONE: Tags = frozenset()
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "max", "min", "clamp"}
_ROOTS = {"sqrt", "rsqrt", "pow"}
_OF_WEIGHT = frozenset([Tag.WEIGHT, Tag.DECAYED, Tag.SCALED_WEIGHT])


def update_tags(
    tx: optax.GradientTransformation, params: Leaves, state: Any, extra: Mapping[str, Any] | None = None
) -> dict[str, Tags]:
    """The tags of each trainable parameter's update. `params`, `state` and the `extra` arguments may be abstract."""

    def updates(grads: Any, weights: Any, state: Any, extra: Any) -> Any:
        found = Leaves.of(tx.update(params.only(grads), state, params.only(weights), **extra)[0]).arrays
        return {path: found[path] for path in weights}

    arrays = params.arrays
    with annotating():
        graph = Graph.of(jax.make_jaxpr(updates)(arrays, arrays, state, dict(extra or {})))
    sources = [frozenset([Tag.GRADIENT])] * len(arrays) + [frozenset([Tag.WEIGHT])] * len(arrays) + _state_tags(state)
    sources += [_NONE] * (len(graph.inputs) - len(sources))  # the extra arguments
    return dict(zip(sorted(arrays), _follow(graph, sources), strict=True))


def is_rounded(tags: Tags) -> bool:
    """Whether such an update lands a half-precision weight on a number of its dtype."""
    return Tag.ROUNDED in tags or (Tag.OWN_ROUNDING in tags and Tag.CHANGED_AFTER_OWN_ROUNDING not in tags)


def _state_tags(state: Any) -> list[Tags]:
    """The count of Optax's `scale_by_schedule` is a ramp, unless an unknown wrapper may use it otherwise."""
    tags: list[Tags] = []
    for node in jax.tree.leaves(state, lambda node: hasattr(node, "_fields") and not is_described(node)):
        own = {Tag.STATE, Tag.RAMPED} if isinstance(node, optax.ScaleByScheduleState) else {Tag.STATE}
        tags += [frozenset(own)] * len(jax.tree.leaves(node))
    return tags


def _follow(graph: Graph, inputs: Sequence[Tags]) -> list[Tags]:
    """The tags of a program's results, from those of its inputs."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    for op in graph.ops:
        operands = [known.get(value, _NONE) for value in op.inputs]
        known.update(zip(op.outputs, _through(op, operands), strict=True))
    return [known.get(value, _NONE) for value in graph.results]


def _through(op: Op, inputs: list[Tags]) -> list[Tags]:
    """The tags of each of the op's results."""
    if op.name == annotation_p.name:
        return [_after_event(op.equation.params["event"], *inputs)]
    if op.label is not None:
        return [_NONE if op.label is Label.ZERO else inputs[-1]]
    programs = calls.programs(op)
    if not programs:
        return [_combined(op, inputs)] * len(op.outputs)
    results = [_NONE] * len(op.outputs)
    for index, program in enumerate(programs):
        if op.name == "while" and index == 0:  # the loop's condition
            continue
        own = _follow(program, [inputs[place] for place in calls.operand_places(op, index)])
        results = [earlier | tags for earlier, tags in zip(results, own, strict=True)]
    return results


def _after_event(event: Event, tags: Tags, source: Tags) -> Tags:
    match event:
        case Event.ROUNDED_BY_OPTIMIZER:
            return source | {Tag.OWN_ROUNDING}
        case Event.ROUNDED_BY_LINK if Tag.OWN_ROUNDING in source:
            return source | {Tag.ROUNDED, Tag.CHANGED_AFTER_OWN_ROUNDING}
        case Event.ROUNDED_BY_LINK:
            return source | {Tag.ROUNDED}
        case Event.RESCALED:
            return source
        case Event.NORMALISED if Tag.RAMPED in source:
            return tags | {Tag.RAMP_CANCELLED}
        case Event.RAMPED:
            return tags | {Tag.RAMPED}
        case Event.READ_BY_RULE:
            return tags - _OF_WEIGHT
        case Event.ENTERS_WINDOW:
            return tags - {Tag.WINDOWED}
        case Event.LEAVES_WINDOW:
            return _out_of_window(tags)
    return tags


def _out_of_window(tags: Tags) -> Tags:
    """An accumulator lets its update out only when a window closes, so what went into it is no longer a mistake."""
    if not tags:
        return tags
    if Tag.WEIGHT in tags:
        tags |= {Tag.DECAYED}
    return (tags - {Tag.STATE, Tag.WEIGHT, Tag.SCALED_WEIGHT}) | {Tag.WINDOWED}


def _combined(op: Op, inputs: list[Tags]) -> Tags:
    """The tags of the result of a primitive that calls no program."""
    name = op.name
    if name == "mul" and any(map(is_literal_zero, op.inputs)):
        return _NONE
    if name == "convert_element_type" and (op.inputs[0].aval.dtype == np.bool_ or Tag.FLAG in inputs[0]):
        return frozenset([Tag.FLAG])
    if op.outputs and getattr(op.outputs[0].aval, "dtype", None) == np.bool_:
        return _NONE
    tags = set(_NONE.union(*inputs) - {Tag.FLAG})
    if name.startswith("reduce_") or name == "dot_general":
        tags -= _OF_WEIGHT | {Tag.RAMP_IN_MOMENTS}
    if name in ("mul", "div") and Tag.WEIGHT in tags and Tag.WINDOWED not in tags:
        tags.add(Tag.SCALED_WEIGHT)
    only_selects = any(Tag.FLAG in own for own in inputs)
    if name in _ARITHMETIC and not only_selects:
        if Tag.ROUNDED in tags:
            tags.add(Tag.CHANGED_AFTER_ROUNDING)
        if Tag.OWN_ROUNDING in tags:
            tags.add(Tag.CHANGED_AFTER_OWN_ROUNDING)
    if name in ("add", "sub") and Tag.WINDOWED in tags:
        tags |= _added_to_window(inputs)
    return frozenset(tags | _ramp_tags(name, inputs))


def _added_to_window(inputs: list[Tags]) -> set[Tag]:
    """The mistake, if any, of adding something from outside an accumulator to its update."""
    outside = _NONE.union(*(own for own in inputs if Tag.WINDOWED not in own))
    if Tag.SCALED_WEIGHT in outside:
        return {Tag.DECAY_AFTER_WINDOW}
    if Tag.STATE in outside and Tag.WEIGHT not in outside:
        return {Tag.STATE_AFTER_WINDOW}
    return set()


def _ramp_tags(name: str, inputs: list[Tags]) -> set[Tag]:
    """A sign cancels a ramp, and so does the root of a moment. That of a norm does not, since a clip takes it."""
    is_ramped = any(own >= {Tag.RAMPED, Tag.GRADIENT} for own in inputs)
    if name == "add" and is_ramped and any(Tag.STATE in own and Tag.GRADIENT not in own for own in inputs):
        return {Tag.RAMP_IN_MOMENTS}
    if name in _ROOTS and Tag.RAMP_IN_MOMENTS in inputs[0]:
        return {Tag.RAMP_CANCELLED}
    return {Tag.RAMP_CANCELLED} if name == "sign" and is_ramped else set()
