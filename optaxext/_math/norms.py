"""Norms that are right for every finite input, although its squares may overflow."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._math import safe
from optaxext._math.control import branch
from optaxext._math.reads import Gradient, Reader, abs_square, mean_over, read_apart, scale
from optaxext._tree.dtypes import as_float, statistics_dtype


def rms(x: jax.Array, axes: tuple[int, ...], factors: tuple[jax.Array, ...] = ()) -> jax.Array:
    """The root mean square of `x` times `factors`, over `axes`."""
    plain = mean_over(abs_square(*Gradient(x, factors).read(Reader.ROWS)), axes)
    shrunk = mean_over(abs_square(_shrunk(x, factors)), axes)
    return jnp.where(jnp.isfinite(plain), safe.sqrt(plain), safe.sqrt(shrunk) / _shrink_factor(x))


def parameter_scale(param: jax.Array, min_scale: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """max(min_scale, rms(param)) over `axes`."""
    return parameter_scale_and_is_zero(param, min_scale, axes)[0]


def parameter_scale_and_is_zero(
    param: jax.Array, min_scale: jax.Array, axes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The same, and whether `param` is all zero there. A comparison after the root would cost `train_step` a read."""
    squares = mean_over(abs_square(*read_apart(Reader.ROWS, param)), axes)
    is_zero = squares == 0
    # The bound applies to the root, since the square of a `min_scale` such as 1e-30 underflows.
    root = jnp.where(is_zero, 0.0, safe.sqrt(jnp.minimum(squares, jnp.finfo(squares.dtype).max)))
    return jnp.maximum(root, jnp.asarray(min_scale, squares.dtype)), is_zero


def global_norm(arrays: Sequence[jax.Array], factors: tuple[jax.Array, ...] = ()) -> jax.Array:
    """The norm of all `arrays`, times `factors`, as one vector. It is finite if their entries are."""
    plain = _total([jnp.sum(abs_square(*Gradient(array, factors).read(Reader.NORM))) for array in arrays])
    shrink = _shrink_factor(plain)

    def rescaled() -> jax.Array:
        shrinks = [_shrink_factor(array) for array in arrays]
        norms = [safe.sqrt(jnp.sum(abs_square(_shrunk(array, factors)))) for array in arrays]
        root = safe.sqrt(_total([(as_float(n) * (shrink / f)) ** 2 for n, f in zip(norms, shrinks, strict=True)]))
        return jnp.where(jnp.isfinite(root), jnp.minimum(root / shrink, jnp.finfo(root.dtype).max), root)

    # An accelerator takes both sums from one read, where a branch would need a second.
    return lax.platform_dependent(
        cpu=lambda: branch(jnp.isfinite(plain), lambda: safe.sqrt(plain), rescaled),
        default=lambda: jnp.where(jnp.isfinite(plain), safe.sqrt(plain), rescaled()),
    )


def sum_squares(x: Gradient, axes: tuple[int, ...], reader: Reader) -> jax.Array:
    """The sum of |x|^2 over `axes`. An accelerator scales the sums, so that they come from the read for the norm."""

    def while_reading(array: jax.Array, *factors: jax.Array) -> jax.Array:
        return jnp.sum(abs_square(*Gradient(array, factors).read(reader)), axes)

    def afterwards(array: jax.Array, *factors: jax.Array) -> jax.Array:
        plain, shrunk = while_reading(array), jnp.sum(abs_square(_shrunk(array)), axes)
        restored = Gradient(jnp.asarray(1 / _shrink_factor(array), plain.dtype), factors).value
        return jnp.where(jnp.isfinite(plain), Gradient(plain, factors * 2).value, shrunk * restored * restored)

    if not x.factors:
        return while_reading(x.array)
    return lax.platform_dependent(x.array, *x.factors, cpu=while_reading, default=afterwards)


def limit_norm(x: jax.Array, norm: jax.Array, limit: jax.Array) -> jax.Array:
    """x / max(1, norm / limit)."""
    return Gradient(x, limit_factors(norm, limit)).value


def limit_factors(norm: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """1 / max(1, norm / limit) in two factors, since that quotient may underflow where the norm is huge."""
    is_over = ~(norm <= limit)
    inverse_root = safe.rsqrt(jnp.where(is_over, norm, 1.0))
    return jnp.where(is_over, inverse_root, 1.0), jnp.where(is_over, inverse_root * limit, 1.0)


def all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """Whether every entry is finite. `isfinite(x).all()` would store a mask; a shrunken sum stores nothing."""
    sums = [jnp.sum(_shrunk(array)) for array in arrays]
    return jnp.isfinite(_total([jnp.abs(total) for total in sums]))


def _total(scalars: Sequence[jax.Array]) -> jax.Array:
    return jnp.sum(jnp.stack([as_float(scalar) for scalar in scalars])) if scalars else as_float(0)


def _shrunk(x: jax.Array, factors: tuple[jax.Array, ...] = ()) -> jax.Array:
    factor = jnp.asarray(_shrink_factor(x), statistics_dtype(x))
    if x.size == 1:
        # For one number XLA would rewrite (x c)^2 as x^2 c^2, which is infinity times zero.
        return lax.optimization_barrier(scale(Gradient(x, factors).value, factor))
    # The factor is read apart too: XLA:CPU stores a broadcast constant that two leaves of one shape share.
    return scale(*Gradient(x, factors).read(Reader.SHRUNK_NORM, factor))


def _shrink_factor(x: jax.Array) -> float:
    """A power of two after which 2^40 squares of the largest finite number can be summed."""
    return 2.0 ** -(jnp.finfo(statistics_dtype(x)).maxexp // 2 + 20)
