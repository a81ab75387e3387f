"""Which leaves are trained, and the precision in which their statistics and updates are kept."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A setting may be traced, as it is under `optax.inject_hyperparams` or in a vmapped sweep.
Scalar = float | jax.Array


def is_trainable(leaf: Any) -> bool:
    """Whether `leaf` is a real or complex floating-point array."""
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and hasattr(leaf, "shape") and jnp.issubdtype(dtype, jnp.inexact)


def is_half(leaf: Any) -> bool:
    """Whether `leaf` holds floats narrower than float32."""
    return is_trainable(leaf) and jnp.dtype(leaf.dtype).itemsize < 4


def update_dtype(leaf: Any) -> np.dtype:
    """Returns the dtype of a leaf's updates: its own, but at least float32."""
    return jax.dtypes.canonicalize_dtype(jnp.float32 if is_half(leaf) else leaf.dtype)


def statistics_dtype(leaf: Any) -> np.dtype:
    """Returns the dtype of a leaf's second moments, which is the real counterpart of `update_dtype`."""
    return jnp.finfo(update_dtype(leaf)).dtype


def widen(leaf: Any) -> Any:
    """Casts `leaf` to its update dtype, strongly typed. An abstract leaf stays abstract."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=update_dtype(leaf), weak_type=False)
    return jnp.asarray(leaf, update_dtype(leaf))


def as_float(value: Any) -> jax.Array:
    """Casts `value` to a strongly typed array of the default float dtype."""
    return jnp.asarray(float(value) if isinstance(value, int) else value, jnp.result_type(float))


def cast_like(old: Any, new: Any) -> Any:
    """Gives the tree `new` the dtypes and weak types of `old`, so that a state keeps its signature."""
    return jax.tree.map(_cast_leaf_like, old, new)


def _cast_leaf_like(old: Any, new: Any) -> Any:
    before, after = jax.typeof(old), jax.typeof(new)
    if (before.dtype, before.weak_type) == (after.dtype, after.weak_type):
        return new
    if before.weak_type:
        # No cast gives a weak type, but writing into a weak array keeps it.
        return jnp.asarray(old).at[...].set(jnp.asarray(new, before.dtype))
    return jnp.asarray(new, before.dtype)
