"""Updates that land a narrow weight exactly on a number that its dtype holds.

Everything stays in float32. A cast down and up again would not do: XLA may skip it to keep excess precision, and
`lax.reduce_precision` serves bfloat16 only, since it flushes float16's subnormals, among which small weights live.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_EXPONENT_BITS = np.uint32(0x7F800000)
_UPPER_HALF = np.uint32(0xFFFF0000)


def compensated_step(
    weight: jax.Array, update: jax.Array, owed: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """The part of `update` plus what is `owed` that a weight of `dtype` can take, and what is owed after that."""
    wanted = update + owed
    nearest, gap = nearest_and_gap(weight + wanted, dtype)
    step = nearest - weight
    moves = is_moving(weight, update)
    # Only a weight at the end of its range falls further short than one gap, and that debt could never be paid.
    return jnp.where(moves, step, update), jnp.where(moves, jnp.clip(wanted - step, -gap, gap), owed)


def stochastic_step(weight: jax.Array, update: jax.Array, uniform: jax.Array, dtype: np.dtype) -> jax.Array:
    """A step to one of the two numbers of `dtype` around weight + update, whose expectation is `update`."""
    nearest, gap = nearest_and_gap(weight + update, dtype)
    # Not (weight + update) - nearest: that sum has already lost the low bits of a small update.
    missed = update - (nearest - weight)
    target = nearest + jnp.where(uniform * gap < jnp.abs(missed), jnp.sign(missed) * gap, 0.0)
    return jnp.where(is_moving(weight, update), _saturate(target, dtype) - weight, update)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def unbiased_step(
    update: jax.Array, weight: jax.Array, key: jax.Array, dtype: np.dtype, repeated: tuple[int, ...] = ()
) -> jax.Array:
    """A cheaper `stochastic_step`, which draws its own noise. `key` must change from step to step.

    A bfloat16 is the upper half of a float32, so noise is added to the lower half, which is then cut off. That loses
    only the updates that a float32 weight would lose too. Slices along `repeated` draw what they would alone.
    """
    weight = weight.astype(jnp.float32)
    bits = _noise_bits(weight, key, repeated)
    if dtype != jnp.bfloat16:
        return stochastic_step(weight, update, _as_uniform(bits), dtype)
    exact = weight + update
    target = (lax.bitcast_convert_type(exact, jnp.uint32) + (bits >> 16)) & _UPPER_HALF
    step = lax.bitcast_convert_type(target, jnp.float32) - weight
    # False for a NaN too, whose bits could overflow into those of a number.
    is_in_range = jnp.abs(exact) <= float(jnp.finfo(dtype).max)
    return jnp.where(is_in_range, step, update)


@unbiased_step.defjvp
def _unbiased_step_jvp(
    dtype: np.dtype, repeated: tuple[int, ...], primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The derivative of the step's expectation, which is the update."""
    update, weight, key = primals
    return unbiased_step(update, weight, key, dtype, repeated), tangents[0]


def _noise_bits(weight: jax.Array, key: jax.Array, repeated: tuple[int, ...]) -> jax.Array:
    """A word for each entry. It is a bijection of `key`, so it is uniform, and independent from step to step.

    It starts from the weight's own bits, so that leaves of one shape share no noise, which XLA:CPU would store.
    """
    word = lax.bitcast_convert_type(weight, jnp.uint32) ^ key
    stride = 0x9E3779B9
    for axis in reversed(range(weight.ndim)):
        if axis not in repeated:
            word += lax.broadcasted_iota(jnp.uint32, weight.shape, axis) * np.uint32(stride)
            stride = stride * weight.shape[axis] % 2**32
    return (word ^ (word >> 15)) * np.uint32(0x85EBCA6B)


def stream_key(*words: jax.Array | np.uint32) -> jax.Array:
    """One unsigned word that depends on all of `words`."""
    key = jnp.uint32(0x9E3779B9)
    for word in words:
        key = _scramble(key ^ word)
    return key


def uniform_noise(key: jax.Array, shape: tuple[int, ...], repeated: tuple[int, ...] = ()) -> jax.Array:
    """Numbers in (0, 1], each a hash of `key` and its own index, and so the same under any sharding.

    Unlike `jax.random`, which XLA:CPU runs as a loop over stored arrays, this fuses into the step that uses it.
    They repeat along the axes in `repeated`. Broadcast instead, they would be stored before a loop over layers.
    """
    # The key enters twice, or two streams would be shifted copies of each other.
    return _as_uniform(_scramble(_scramble(_indices(shape, repeated) + key) ^ key))


def even_noise(count: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Like `uniform_noise`, but each entry moves on by the golden ratio a step, so rounding errors do not pile up."""
    return _as_uniform(_indices(shape) * np.uint32(0xC13FA9A9) + count.astype(jnp.uint32) * np.uint32(0x9E3779B9))


def _indices(shape: tuple[int, ...], repeated: tuple[int, ...] = ()) -> jax.Array:
    index, counted = jnp.zeros(shape, jnp.uint32), [axis for axis in range(len(shape)) if axis not in repeated]
    for axis in counted:
        stride = math.prod(shape[later] for later in counted if later > axis)
        index += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride % 2**32)
    return index


def _as_uniform(bits: jax.Array) -> jax.Array:
    return (bits.astype(jnp.float32) + 0.5) * 2.0**-32


def next_count(count: jax.Array) -> jax.Array:
    """A count that stopped would repeat its noise for ever, so this one starts again."""
    return (count + 1) & np.iinfo(np.int32).max


def _scramble(word: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: each bit of `word` flips each bit of the result half of the time."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def nearest_and_gap(x: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The finite number of `dtype` that is nearest to `x`, and the gap between such numbers there."""
    x, narrow = _saturate(x, dtype), jnp.finfo(dtype)
    power_of_two = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint32) & _EXPONENT_BITS, jnp.float32)
    least_gap = max(float(narrow.smallest_subnormal), float(jnp.finfo(jnp.float32).tiny))
    gap = jnp.maximum(power_of_two * float(narrow.eps), least_gap)
    if narrow.nexp == jnp.finfo(jnp.float32).nexp:
        return lax.reduce_precision(x, narrow.nexp, narrow.nmant), gap
    return _round(x / gap) * gap, gap


@jax.custom_jvp
def _round(x: jax.Array) -> jax.Array:
    """To the nearest whole number, with the derivative that a cast has: 1."""
    return jnp.round(x)


_round.defjvps(lambda tangent, _rounded, _x: tangent)


def _saturate(x: jax.Array, dtype: np.dtype) -> jax.Array:
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest)


def is_moving(weight: jax.Array, update: jax.Array) -> jax.Array:
    """A zero update must change nothing, and one that is not finite must still show."""
    return (update != 0) & jnp.isfinite(update) & jnp.isfinite(weight)
