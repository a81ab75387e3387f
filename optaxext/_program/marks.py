"""Identities that label a value in a traced program. They compile to nothing, and no user's code can look like them."""

import dataclasses
import enum
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

MARK, DECIDED, DECIDED_BITS = "optaxext_mark", "optaxext_decided", "optaxext_decided_bits"


class Label(enum.Enum):
    ZERO = enum.auto()  # zeros that only seem to depend on an array, so that they are sharded like it
    ORDERED = enum.auto()  # the second operand's value, with dependences that only tell XLA what to do first
    LOSS = enum.auto()  # the loss, as the optimizer gets it
    TILE_STARTS = enum.auto()  # what a loop over tiles scans, by which a report knows that there is one


class Lasting:
    """A label of this kind stays on its value through derivatives."""


@dataclasses.dataclass(frozen=True)
class GradientOf:
    """The label of a leaf's finished gradient, as the optimizer gets it."""

    leaf: str


def mark(value: Any, label: Hashable, *others: Any) -> Any:
    """Returns `value` with a label. That survives `jit`, but not derivatives and `vmap`, so no result may need it."""
    return _mark_p.bind(value, *others, label=label) if isinstance(value, jax.core.Tracer) else value


def _mark_jvp(primals: Any, tangents: Any, label: Hashable) -> tuple[Any, Any]:
    return mark(primals[0], label) if isinstance(label, Lasting) else primals[0], tangents[0]


_mark_p = Primitive(MARK)
_mark_p.def_impl(lambda value, *others, label: value)
_mark_p.def_abstract_eval(lambda value, *others, label: value)
mlir.register_lowering(_mark_p, lambda ctx, value, *others, label: [value])
ad.primitive_jvps[_mark_p] = _mark_jvp
batching.primitive_batchers[_mark_p] = lambda values, axes, label: (values[0], axes[0])


def decided(value: Any) -> Any:
    """Returns `value`, which no pass may compute a second time. Derivatives and `vmap` keep this label."""
    return _decided_p.bind(value)


_decided_p = Primitive(DECIDED)
_decided_p.def_impl(lambda value: value)
_decided_p.def_abstract_eval(lambda value: value)
mlir.register_lowering(_decided_p, lambda ctx, value: [value])
ad.primitive_jvps[_decided_p] = lambda primals, tangents: (decided(primals[0]), tangents[0])
batching.primitive_batchers[_decided_p] = lambda values, axes: (decided(values[0]), axes[0])


def decided_bits(mask: Any, axis: int) -> Any:
    """Like `decided`, and packs `mask` along `axis`. As one op, that joins the loop which makes the mask."""
    return _bits_p.bind(mask, axis=axis)


def _packed_type(mask: Any, axis: int) -> Any:
    shape = (*mask.shape[:axis], -(-mask.shape[axis] // 8), *mask.shape[axis + 1 :])
    return mask.update(shape=shape, dtype=jnp.dtype(jnp.uint8))


def _batched_bits(masks: Any, batch_axes: Any, axis: int) -> tuple[Any, int]:
    return decided_bits(masks[0], axis + (batch_axes[0] <= axis)), batch_axes[0]


_bits_p = Primitive(DECIDED_BITS)
_bits_p.def_impl(jnp.packbits)
_bits_p.def_abstract_eval(_packed_type)
mlir.register_lowering(_bits_p, mlir.lower_fun(jnp.packbits, multiple_results=False))
batching.primitive_batchers[_bits_p] = _batched_bits
