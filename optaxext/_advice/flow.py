"""What each parameter's update is made of, read from a trace of `update`.

Every value of the traced program carries tags for what it has been through. A mistake in the order of a chain is a pair
of tags that meet where they should not, whichever library the links come from.
"""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from optaxext._program import calls
from optaxext._program.graph import Graph, Op
from optaxext._program.marks import Label
from optaxext._program.zeros import is_literal_zero
from optaxext._protocol.descriptions import description_named, is_described
from optaxext._protocol.notes import RESCALE_SCOPE, ROUNDING_SCOPE, STATE_SCOPE, STEP_SCOPE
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
_OWNER = re.compile(re.escape(STATE_SCOPE) + r"(\w+)")


def update_tags(
    tx: optax.GradientTransformation, params: Leaves, state: Any, extra: Mapping[str, Any] | None = None
) -> dict[str, Tags]:
    """The tags of each trainable parameter's update. `params`, `state` and the `extra` arguments may be abstract."""

    def updates(grads: Any, weights: Any, state: Any, extra: Any) -> Any:
        found = Leaves.of(tx.update(params.only(grads), state, params.only(weights), **extra)[0]).arrays
        return {path: found[path] for path in weights}

    arrays = params.arrays
    graph = Graph.of(jax.make_jaxpr(updates)(arrays, arrays, state, dict(extra or {})))
    sources = [frozenset([Tag.GRADIENT])] * len(arrays) + [frozenset([Tag.WEIGHT])] * len(arrays) + _state_tags(state)
    sources += [_NONE] * (len(graph.inputs) - len(sources))
    return dict(zip(sorted(arrays), _follow(graph, sources, ""), strict=True))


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


def _follow(graph: Graph, inputs: Sequence[Tags], scope: str) -> list[Tags]:
    known = dict(zip(graph.inputs, inputs, strict=True))
    for op in graph.ops:
        known.update(
            zip(op.outputs, _through(op, [known.get(value, _NONE) for value in op.inputs], scope), strict=True)
        )
    return [known.get(value, _NONE) for value in graph.results]


def _through(op: Op, inputs: list[Tags], outer: str) -> list[Tags]:
    own, count = str(op.equation.source_info.name_stack), len(op.outputs)
    scope, programs = f"{outer}/{own}", calls.programs(op)
    if op.label is not None:
        return [_NONE if op.label is Label.ZERO else inputs[-1]]
    if not programs:
        return [_combined(op, inputs, scope)] * count
    added = _NONE
    if ROUNDING_SCOPE in own:
        return [_in_window(inputs[0] | {Tag.OWN_ROUNDING}, scope)] * count
    if STEP_SCOPE in own:
        owner = description_named(_OWNER.findall(scope)[-1])
        if owner.wrappers.rounds:
            is_second = Tag.OWN_ROUNDING in inputs[0]
            rounded = {Tag.ROUNDED, Tag.CHANGED_AFTER_OWN_ROUNDING} if is_second else {Tag.ROUNDED}
            return [_in_window(inputs[0] | rounded, scope)] * count
        # A rule's own use of the parameter is in its notes. Its first argument is the gradient.
        inputs = [inputs[0], *(tags - _OF_WEIGHT for tags in inputs[1:])]
        if owner.reports.ramps:
            added = frozenset([Tag.RAMPED])
        elif owner.rate is not None and Tag.RAMPED in inputs[0]:  # all our optimizers normalise, some with no moments
            added = frozenset([Tag.RAMP_CANCELLED])
    bodies = list(enumerate(programs))[op.name == "while" :]
    outcomes = [_follow(body, [inputs[place] for place in calls.operand_places(op, at)], scope) for at, body in bodies]
    return [added.union(*same) for same in zip(*outcomes, strict=True)]


def _combined(op: Op, inputs: list[Tags], scope: str) -> Tags:
    name = op.name
    if name == "mul" and any(map(is_literal_zero, op.inputs)):
        return _NONE
    tags = set(_NONE.union(*inputs) - {Tag.FLAG})
    if name == "convert_element_type" and (op.inputs[0].aval.dtype == np.bool_ or Tag.FLAG in inputs[0]):
        return frozenset([Tag.FLAG])
    if op.outputs and getattr(op.outputs[0].aval, "dtype", None) == np.bool_:
        return _NONE
    if name.startswith("reduce_") or name == "dot_general":
        tags -= _OF_WEIGHT | {Tag.RAMP_IN_MOMENTS}
    if name in ("mul", "div") and Tag.WEIGHT in tags and Tag.WINDOWED not in tags:
        tags.add(Tag.SCALED_WEIGHT)
    is_neutral = RESCALE_SCOPE in scope or any(Tag.FLAG in own for own in inputs)
    if name in _ARITHMETIC and not is_neutral:
        if Tag.ROUNDED in tags:
            tags.add(Tag.CHANGED_AFTER_ROUNDING)
        if Tag.OWN_ROUNDING in tags:
            tags.add(Tag.CHANGED_AFTER_OWN_ROUNDING)
    tags |= _ramp_tags(name, inputs)
    if name in ("add", "sub") and Tag.WINDOWED in tags and not _is_in_window(scope):
        others = _NONE.union(*(own for own in inputs if Tag.WINDOWED not in own))
        if Tag.SCALED_WEIGHT in others:
            tags.add(Tag.DECAY_AFTER_WINDOW)
        elif Tag.STATE in others and Tag.WEIGHT not in others:
            tags.add(Tag.STATE_AFTER_WINDOW)
    return _in_window(frozenset(tags), scope)


def _ramp_tags(name: str, inputs: list[Tags]) -> set[Tag]:
    """A sign cancels a ramp, and so does the root of a moment. That of a norm does not, since a clip takes it."""
    is_ramped = any(own >= {Tag.RAMPED, Tag.GRADIENT} for own in inputs)
    if name == "add" and is_ramped and any(Tag.STATE in own and Tag.GRADIENT not in own for own in inputs):
        return {Tag.RAMP_IN_MOMENTS}
    if name in _ROOTS and Tag.RAMP_IN_MOMENTS in inputs[0]:
        return {Tag.RAMP_CANCELLED}
    return {Tag.RAMP_CANCELLED} if name == "sign" and is_ramped else set()


def _in_window(tags: Tags, scope: str) -> Tags:
    """What a value becomes in an accumulator, which lets it out only when a window closes."""
    if not _is_in_window(scope):
        return tags
    return (
        tags - {Tag.STATE, Tag.WEIGHT, Tag.SCALED_WEIGHT}
        | {Tag.WINDOWED}
        | ({Tag.DECAYED} if Tag.WEIGHT in tags else _NONE)
    )


def _is_in_window(scope: str) -> bool:
    return any(description_named(owner).buffers for owner in _OWNER.findall(scope))
