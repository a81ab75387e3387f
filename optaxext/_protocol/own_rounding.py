"""How an optimizer rounds half-precision weights by itself, and how a caller that rounds later turns that off.

A rounded update is handed on as a weakly typed float32. Later links then get every bit of it, and yet `weight + update`
keeps the weight's dtype, on which `equinox.apply_updates` relies.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from optaxext._math.reads import Gradient
from optaxext._math.rounding import stream_key, unbiased_step
from optaxext._protocol.annotations import Event, annotate, annotating
from optaxext._tree.paths import ANY_PATH

# Sets these random bits apart from those that round a momentum in the same step.
_WEIGHT_STREAM = np.uint32(0x5EED)

_left_to_later = jax.make_user_context(frozenset())


def rounding_left_to_later(paths: Iterable[str] = (ANY_PATH,)) -> Any:
    """A context in which no optimizer rounds the parameters at `paths`, or any. Rounding links still do."""
    return _left_to_later(_left_to_later.value | frozenset(paths))


def is_left_to_later(path: str) -> bool:
    return path in _left_to_later.value or ANY_PATH in _left_to_later.value


def weight_key(count: jax.Array) -> jax.Array:
    """The key with which all weights are rounded in the step of this count."""
    return stream_key(count.astype(jnp.uint32), _WEIGHT_STREAM)


def rounded(update: Gradient, weight: jax.Array, key: jax.Array, dtype: np.dtype, stack: tuple[int, ...]) -> jax.Array:
    """The update that lands `weight` on a number of `dtype`, without bias."""
    with annotating(False):
        step = _rounded(update, weight, key, dtype, stack)
    return annotate(step, Event.ROUNDED_BY_OPTIMIZER, update.array)


def rescaled(update: jax.Array, factors: tuple[jax.Array, ...]) -> jax.Array:
    """`update` times a group's multipliers, which are 1 unless the user has changed them."""
    return annotate(Gradient(update, factors).value, Event.RESCALED, update) if factors else update


@functools.partial(jax.jit, static_argnums=(3, 4))
def _rounded(update: Gradient, weight: jax.Array, key: jax.Array, dtype: np.dtype, stack: tuple[int, ...]) -> jax.Array:
    return unbiased_step(update.value.astype(jnp.float32), weight, key, dtype, stack)


def weakly_typed(update: jax.Array) -> jax.Array:
    """`update` with the type of a Python number, which takes the dtype of whatever it is added to."""
    return convert_element_type_p.bind(update, new_dtype=update.dtype, weak_type=True, sharding=None)


def is_equinox_model(tree: Any) -> bool:
    """Whether `tree` holds an Equinox module. Their `apply_updates` does not cast back to the weight's dtype."""
    equinox = sys.modules.get("equinox")
    if equinox is None:
        return False

    def is_module(node: Any) -> bool:
        return isinstance(node, equinox.Module)

    return any(map(is_module, jax.tree.leaves(tree, is_leaf=is_module)))
