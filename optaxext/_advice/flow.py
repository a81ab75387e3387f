"""What each parameter's update is made of, read from a trace of `update`.

Every value of the traced program carries tags for what it has been through. A mistake in the order of a chain is a pair
of tags that meet where they should not, whichever library the links come from.
"""

import enum
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import Literal, jaxprs_in_params

from optaxext._protocol.descriptions import description_named
from optaxext._protocol.notes import RESCALE_SCOPE, STATE_SCOPE, STEP_SCOPE
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import is_zero_update


class Tag(enum.Enum):
    GRADIENT = enum.auto()
    STATE = enum.auto()  # from the optimizer's state, and from outside any window
    WEIGHT = enum.auto()  # from the parameter, entry by entry, and from outside any window
    DECAYED = enum.auto()  # the same, from inside a window
    FLAG = enum.auto()  # a boolean as a number, which selects and does not scale
    ROUNDED = enum.auto()
    RAMPED = enum.auto()
    WINDOWED = enum.auto()
    # The mistakes.
    CHANGED_AFTER_ROUNDING = enum.auto()
    RAMP_CANCELLED = enum.auto()
    DECAY_AFTER_WINDOW = enum.auto()
    STATE_AFTER_WINDOW = enum.auto()


Tags = frozenset[Tag]

_NONE: Tags = frozenset()
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "max", "min", "clamp"}
_NORMALIZING = {"sqrt", "rsqrt", "sign"}
_OWNER = re.compile(re.escape(STATE_SCOPE) + r"(\w+)")


def update_tags(tx: optax.GradientTransformation, params: Leaves, state: Any) -> dict[str, Tags]:
    """The tags of each trainable parameter's update. `params` and `state` may be abstract."""

    def updates(grads: Any, weights: Any, state: Any) -> Any:
        found = Leaves.of(tx.update(params.only(grads), state, params.only(weights))[0]).arrays
        return {path: found[path] for path in weights}

    arrays = {path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for path, leaf in params.arrays.items()}
    jaxpr = jax.make_jaxpr(updates)(arrays, arrays, state).jaxpr
    sources = [Tag.GRADIENT] * len(arrays) + [Tag.WEIGHT] * len(arrays) + [Tag.STATE] * len(jax.tree.leaves(state))
    return dict(zip(sorted(arrays), _follow(jaxpr, [frozenset([tag]) for tag in sources], ""), strict=True))


def _follow(jaxpr: Any, inputs: Sequence[Tags], scope: str) -> list[Tags]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Tags:
        return _NONE if isinstance(atom, Literal) else known.get(atom, _NONE)

    for equation in jaxpr.eqns:
        results = _through(equation, list(map(read, equation.invars)), scope)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _through(equation: Any, inputs: list[Tags], outer: str) -> list[Tags]:
    name, own, count = equation.primitive.name, str(equation.source_info.name_stack), len(equation.outvars)
    scope, inner = f"{outer}/{own}", list(jaxprs_in_params(equation.params))
    if is_zero_update(equation):
        return [_NONE] * count
    if not inner:
        return [_combined(equation, inputs, scope)] * count
    added = _NONE
    if STEP_SCOPE in own:
        owner = description_named(_OWNER.findall(scope)[-1])
        if owner.rounds:
            return [_in_window(inputs[0] | {Tag.ROUNDED}, scope)] * count
        # A rule's own use of the parameter is in its notes. Its first argument is the gradient.
        inputs = [inputs[0], *(tags - {Tag.WEIGHT, Tag.DECAYED} for tags in inputs[1:])]
        added = frozenset([Tag.RAMPED] * owner.ramps)
    if name == "while":
        inner, inputs = [equation.params["body_jaxpr"].jaxpr], inputs[equation.params["cond_nconsts"] :]
    inputs = inputs[1:] if name == "cond" else inputs
    if any(len(jaxpr.invars) != len(inputs) or len(jaxpr.outvars) != count for jaxpr in inner):
        return [_NONE.union(*inputs)] * count
    outcomes = [_follow(jaxpr, inputs, scope) for jaxpr in inner]
    return [added.union(*same) for same in zip(*outcomes, strict=True)]


def _combined(equation: Any, inputs: list[Tags], scope: str) -> Tags:
    name, atoms = equation.primitive.name, equation.invars
    if name == "mul" and any(isinstance(atom, Literal) and not np.any(atom.val) for atom in atoms):
        return _NONE
    tags = set(_NONE.union(*inputs) - {Tag.FLAG})
    if name == "convert_element_type" and (atoms[0].aval.dtype == np.bool_ or Tag.FLAG in inputs[0]):
        return frozenset([Tag.FLAG])
    if equation.outvars and getattr(equation.outvars[0].aval, "dtype", None) == np.bool_:
        return _NONE
    if name.startswith("reduce_") or name == "dot_general":
        tags -= {Tag.WEIGHT, Tag.DECAYED}
    is_neutral = RESCALE_SCOPE in scope or any(Tag.FLAG in own for own in inputs)
    if Tag.ROUNDED in tags and name in _ARITHMETIC and not is_neutral:
        tags.add(Tag.CHANGED_AFTER_ROUNDING)
    if Tag.RAMPED in tags and name in _NORMALIZING:
        tags.add(Tag.RAMP_CANCELLED)
    if name in ("add", "sub") and any(Tag.WINDOWED in own for own in inputs) and not _is_in_window(scope):
        others = _NONE.union(*(own for own in inputs if Tag.WINDOWED not in own))
        tags |= {Tag.DECAY_AFTER_WINDOW} if Tag.WEIGHT in others else set()
        tags |= {Tag.STATE_AFTER_WINDOW} if Tag.STATE in others and Tag.WEIGHT not in others else set()
    return _in_window(frozenset(tags), scope)


def _in_window(tags: Tags, scope: str) -> Tags:
    """What a value becomes in an accumulator, which lets it out only when a window closes."""
    if not _is_in_window(scope):
        return tags
    return tags - {Tag.STATE, Tag.WEIGHT} | {Tag.WINDOWED} | ({Tag.DECAYED} if Tag.WEIGHT in tags else _NONE)


def _is_in_window(scope: str) -> bool:
    return any(description_named(owner).buffers for owner in _OWNER.findall(scope))
