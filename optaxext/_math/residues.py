"""What a narrow weight is still owed, stored so that a step overwrites the weight and the residue in place.

Each new value depends on both old ones, and XLA:CPU writes one array at a time, so it would copy them first. Here the
new residue is written first, with a few bits that tell the new weight apart from a guess that needs no old residue.
The update is then read from those bits. Numbers of the narrow dtype are counted by their index, with 0 at zero.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxext._math.rounding import compensated_step, is_moving, nearest_and_gap

# A byte holds one of three neighbours, and a residue of up to half a gap either way.
_LEVELS = 85


def step_with_float(weight: jax.Array, update: jax.Array, owed: jax.Array, dtype: np.dtype) -> tuple[jax.Array, ...]:
    """`compensated_step`. On a CPU the last four bits of the float32 residue carry the new weight."""
    if dtype != jnp.bfloat16:  # among its subnormals a residue is as large as the weight, and has no bits to spare
        return compensated_step(weight, update, owed, dtype)
    plain, tagged = (functools.partial(step, dtype=dtype) for step in (compensated_step, _tagged_step))
    return lax.platform_dependent(weight, update, owed, cpu=tagged, default=plain)


def step_with_byte(
    weight: jax.Array, update: jax.Array, byte: jax.Array, uniform: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """The same with an int8 residue in 84ths of a gap, which `uniform` rounds without bias."""
    asked, moves = lax.stop_gradient(update), is_moving(weight, update)
    wanted = asked + _split(byte)[1] * (nearest_and_gap(weight, dtype)[1] * (1 / (_LEVELS - 1)))
    guess = _index(weight + asked, dtype)
    # Further off lies only a weight that an update has more than halved. The old residue then hardly counts.
    shift = jnp.clip(_index(weight + wanted, dtype) - guess, -1, 1)
    landed = _number(guess + shift, dtype)
    levels = (wanted - (landed - weight)) * _reciprocal(nearest_and_gap(landed, dtype)[1]) * (_LEVELS - 1)
    levels = jnp.clip(jnp.ceil(levels - uniform), -(_LEVELS // 2), _LEVELS // 2)
    byte = jnp.where(moves, (shift.astype(jnp.float32) * _LEVELS + levels).astype(jnp.int8), byte)

    def read(weight: jax.Array, update: jax.Array) -> jax.Array:
        return _index(weight + update, dtype) - _split(byte)[0].astype(jnp.int32)

    return _read_step(read, weight, update, dtype), byte


def _tagged_step(weight: jax.Array, update: jax.Array, owed: jax.Array, dtype: np.dtype) -> tuple[jax.Array, ...]:
    step, left = compensated_step(weight, update, owed, dtype)
    moves, start, landed = is_moving(weight, update), _index(weight, dtype), _index(weight + step, dtype)
    # Three bits give the move modulo 8. A weight that fell by several powers of two is far from the guess, and is
    # written out whole; its residue is then tiny beside the update.
    is_near = jnp.abs(landed - _index(weight + update - left, dtype)) <= 2
    mask = jnp.where(is_near, np.int32(0xF), np.int32(0x1FFFF))
    tag = jnp.where(is_near, (landed - start) << 1, (landed << 1) | 1) & mask
    bits = (lax.bitcast_convert_type(left, jnp.int32) + (mask >> 1)) & ~mask | tag
    stored = jnp.where(moves, _standing_for(left, lax.bitcast_convert_type(bits, jnp.float32)), owed)

    def read(weight: jax.Array, update: jax.Array) -> jax.Array:
        bits, guess = lax.bitcast_convert_type(stored, jnp.int32), _index(weight + update + stored, dtype)
        near = guess + ((_index(weight, dtype) - (bits >> 1) - guess + 4) & 7) - 4
        return jnp.where(bits & 1 == 1, -((bits << 15) >> 16), near)

    return _read_step(read, weight, update, dtype), stored


def _read_step(read: Callable[..., jax.Array], weight: jax.Array, update: jax.Array, dtype: np.dtype) -> jax.Array:
    """The step to the index that `read` gives. All is negated, or XLA would store what the writing shares."""
    weight, update = -weight, -update
    step = _standing_for(update, _number(read(weight, update), dtype) - weight)
    return -jnp.where(is_moving(weight, update), step, update)


@jax.custom_jvp
def _standing_for(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `exact`, as a cast has."""
    return rounded


_standing_for.defjvps(lambda tangent, *_: tangent, None)


def _split(byte: jax.Array) -> tuple[jax.Array, jax.Array]:
    shift = jnp.floor(byte.astype(jnp.float32) * (1 / _LEVELS) + 0.5)
    return shift, byte.astype(jnp.float32) - shift * _LEVELS


def _reciprocal(power_of_two: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(np.int32(0x7F000000) - lax.bitcast_convert_type(power_of_two, jnp.int32), "float32")


def _index(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Of the finite number of `dtype` that is nearest to `x`."""
    magnitude = jnp.minimum(jnp.abs(x), float(jnp.finfo(dtype).max)).astype(dtype)
    index = lax.bitcast_convert_type(magnitude, f"uint{8 * dtype.itemsize}").astype(jnp.int32)
    return jnp.where(x < 0, -index, index)


def _number(index: jax.Array, dtype: np.dtype) -> jax.Array:
    bits = jnp.abs(index).astype(f"uint{8 * dtype.itemsize}")
    magnitude = jnp.minimum(lax.bitcast_convert_type(bits, dtype).astype(jnp.float32), float(jnp.finfo(dtype).max))
    return jnp.where(index < 0, -magnitude, magnitude)
