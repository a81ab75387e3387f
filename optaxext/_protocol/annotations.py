"""Labels that tell `_advice.flow` what a transformation does to an update, where the arithmetic would not show it.

A label is an equation that returns its operand. It is written only inside `annotating`, so no step that runs has any.
"""

import enum
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from optaxext._tree.checks import is_traced


class Event(enum.Enum):
    """What has just happened to a value. Some events name the `source` that it was computed from."""

    ROUNDED_BY_LINK = enum.auto()  # from the source, by a rounding link
    ROUNDED_BY_OPTIMIZER = enum.auto()  # from the source, by one of our optimizers or wrappers
    RESCALED = enum.auto()  # the source times a group's multiplier, which does not count as a change
    NORMALISED = enum.auto()  # the step of an optimizer that cancels the scale of the source
    RAMPED = enum.auto()  # multiplied by a warmup
    READ_BY_RULE = enum.auto()  # a parameter, handed to a rule whose notes say whether it decays
    ENTERS_WINDOW = enum.auto()  # a gradient, handed to an accumulator
    LEAVES_WINDOW = enum.auto()  # an accumulator's update


_is_annotating = jax.make_user_context(False)


def annotating(is_on: bool = True) -> Any:
    """A context in which `annotate` writes its labels. It is part of jit's cache key."""
    return _is_annotating(is_on)


def annotate(value: Any, event: Event, source: Any = None) -> Any:
    """Returns `value`, with a label while annotating."""
    if not (_is_annotating.value and is_traced(value)):
        return value
    return annotation_p.bind(value, value if source is None else source, event=event)


def _batched(operands: Any, axes: Any, *, event: Event) -> tuple[Any, Any]:
    return annotation_p.bind(*operands, event=event), axes[0]


def _differentiated(primals: Any, tangents: Any, *, event: Event) -> tuple[Any, Any]:
    return annotation_p.bind(*primals, event=event), tangents[0]


annotation_p = Primitive("optaxext_annotation")
annotation_p.def_impl(lambda value, source, *, event: value)
annotation_p.def_abstract_eval(lambda value, source, *, event: value)
batching.primitive_batchers[annotation_p] = _batched
ad.primitive_jvps[annotation_p] = _differentiated
