"""A leaf's momentum, in the dtype that `dtype_momentum` asks for."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._math.blocks import block_of, decode, encode, mean_square_distance, round_at_random
from optaxext._math.reads import Gradient, abs_square, mean_over, read_apart, scale
from optaxext._math.rounding import stream_key, uniform_noise
from optaxext._protocol.rule import Leaf, Slot, Slots, Stepped
from optaxext._tree.checks import check_range
from optaxext._tree.dtypes import Scalar, update_dtype
from optaxext._tree.layout import Layout

MOMENTUM_FIELDS = ("momentum", "momentum_codes", "momentum_scales")

_SCALES = "momentum_scales"


def check_momentum(name: str, value: Scalar | None) -> None:
    if value is not None:
        check_range(name, value, 0, 1, hint="Pass a decay such as 0.9, or None for no momentum.")


def momentum_dtype(value: Any) -> np.dtype | None:
    """The checked `dtype_momentum`."""
    if value is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.dtype(value) == jnp.int8 or jnp.issubdtype(jnp.dtype(value), jnp.floating):
            return jax.dtypes.canonicalize_dtype(value)
    raise ValueError(
        f'dtype_momentum must be a floating-point dtype, int8 or the name of one, got {value!r}. Pass "bfloat16", say.'
    )


def is_short_in_range(dtype: np.dtype | None) -> bool:
    """Whether `dtype` needs scales to hold what float32 holds."""
    return dtype is not None and (dtype == jnp.int8 or jnp.finfo(dtype).nexp < jnp.finfo(jnp.float32).nexp)


def momentum_slots(leaf: Leaf, dtype: np.dtype | None, is_coded: bool, name: str = "momentum") -> dict[str, Slot]:
    # A real dtype would drop the imaginary part.
    if dtype is None or jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        return {name: Slot(dtype=update_dtype(leaf))}
    if not is_coded:
        return {name: Slot(dtype=dtype)}
    return {f"{name}_codes": Slot(dtype=dtype), _SCALES: Slot(block=block_of(leaf.shape, leaf.layout.within_layer))}


def rounding_key(count: jax.Array) -> jax.Array:
    return stream_key(count.astype(jnp.uint32))


def add_to_momentum(
    increment: jax.Array, slots: Slots, decay: jax.Array, key: Any, layout: Layout, name: str = "momentum"
) -> Stepped:
    """`decay` times the momentum, plus `increment`; and the slots that hold it.

    The result is read back from those slots, which lets XLA overwrite the old ones without copying them first.
    """
    if name not in slots:
        old = slots[f"{name}_codes"]
        total = increment + scale(decode(old, slots[_SCALES]).astype(increment.dtype), decay)
        block = block_of(old.shape, layout.within_layer)
        codes, scales = encode(total, block, old.dtype, _noise(key, old, layout))
        return decode(codes, scales), {f"{name}_codes": codes, _SCALES: scales}
    old = slots[name]
    increment = increment.astype(np.result_type(increment, 1j)) if jnp.iscomplexobj(old) else increment
    total = increment + scale(old.astype(increment.dtype), decay)
    is_float8 = old.dtype.itemsize == 1
    new = round_at_random(total, old.dtype, _noise(key, old, layout)) if is_float8 else total.astype(old.dtype)
    return new.astype(total.dtype), {name: new}


def distance_from_momentum(x: Gradient, slots: Slots, axes: tuple[int, ...], reader: int) -> jax.Array:
    """The mean over `axes` of |x - momentum|^2."""
    if _SCALES in slots:
        return mean_square_distance(x, slots["momentum_codes"], slots[_SCALES], axes, reader)
    value, momentum = x.read(reader, slots["momentum"])
    return mean_over(abs_square(value.astype(momentum.dtype) - momentum), axes)


def _noise(key: jax.Array, old: jax.Array, layout: Layout) -> jax.Array:
    """Every layer of a stack draws what it would alone."""
    shape = tuple(1 if axis in layout.stack else size for axis, size in enumerate(old.shape))
    # Read apart, or XLA:CPU would store the noise that two leaves of one shape share.
    return uniform_noise(read_apart(0, old, key)[1], shape)
