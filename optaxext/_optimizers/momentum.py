"""A leaf's momentum, in the dtype that `dtype_momentum` asks for."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._math.blocks import block_of, decode, encode, mean_square_distance, round_at_random
from optaxext._math.reads import Gradient, Reader, abs_square, mean_over, read_apart, scale
from optaxext._math.rounding import stream_key, uniform_noise
from optaxext._protocol.rule import Leaf, Slots, Stepped, StoredArray
from optaxext._tree.checks import check_range
from optaxext._tree.dtypes import Scalar, update_dtype
from optaxext._tree.layout import Layout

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


def momentum_slots(
    leaf: Leaf, dtype: np.dtype | None, is_coded: bool, name: str = "momentum"
) -> dict[str, StoredArray]:
    # A real dtype would drop the imaginary part.
    if dtype is None or jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        return {name: StoredArray(dtype=update_dtype(leaf))}
    if not is_coded:
        return {name: StoredArray(dtype=dtype)}
    return {
        f"{name}_codes": StoredArray(dtype=dtype),
        _SCALES: StoredArray(block=block_of(leaf.shape, leaf.layout.within_layer)),
    }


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
        codes, scales = encode(total, block, old.dtype, rounding_noise(key, old, layout))
        codes = keep_where_nan(total, codes, old)
        return decode(codes, scales), {f"{name}_codes": codes, _SCALES: scales}
    old = slots[name]
    increment = increment.astype(np.result_type(increment, 1j)) if jnp.iscomplexobj(old) else increment
    total = increment + scale(old.astype(increment.dtype), decay)
    is_float8 = old.dtype.itemsize == 1
    new = round_at_random(total, old.dtype, rounding_noise(key, old, layout)) if is_float8 else total.astype(old.dtype)
    return new.astype(total.dtype), {name: new}


def keep_where_nan(value: jax.Array, codes: jax.Array, old: jax.Array) -> jax.Array:
    """An integer cannot hold a NaN, by which a guard would know to keep the old code. The block's scale shows it."""
    return jnp.where(jnp.isnan(value), old, codes)


def distances_from_momentum(x: Gradient, slots: Slots, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """The mean of |x - momentum|^2 in each row, and in each column."""

    def mean(axes: tuple[int, ...], reader: Reader) -> jax.Array:
        if _SCALES in slots:
            squares = mean_square_distance(x, slots["momentum_codes"], slots[_SCALES], axes, reader)
        else:
            value, momentum = x.read(reader, slots["momentum"])
            squares = mean_over(abs_square(value.astype(momentum.dtype) - momentum), axes)
        # Where the gradient's square overflowed, the direction is a sign.
        return jnp.where(jnp.isfinite(squares), squares, 1)

    return mean(layout.cols, Reader.ROWS), mean(layout.rows, Reader.COLUMNS)


def rounding_noise(key: jax.Array, old: jax.Array, layout: Layout) -> jax.Array:
    """Every layer of a stack draws what it would alone."""
    # Read apart, or XLA:CPU would store the noise that two leaves of one shape share.
    return uniform_noise(read_apart(Reader.ROWS, old, key)[1], old.shape, layout.stack)
