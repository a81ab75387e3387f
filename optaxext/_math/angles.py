"""The running mean of a window's gradients, and the angle through which a new one turns it."""

import jax
import jax.numpy as jnp

from optaxext._math.reads import read_apart, scale
from optaxext._tree.dtypes import as_float


@jax.jit
def inner_products(mean: jax.Array, grad: jax.Array) -> jax.Array:
    """|mean|^2, mean . grad and |grad|^2, with complex numbers read as pairs of reals."""

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return as_float(jnp.sum(a.real * b.real + a.imag * b.imag if jnp.iscomplexobj(a) else a * b))

    (only_mean,), (only_grad,) = read_apart(5, mean), read_apart(6, grad)
    left, right = read_apart(7, mean, grad)
    return jnp.stack([dot(only_mean, only_mean), dot(left, right.astype(left.dtype)), dot(only_grad, only_grad)])


def turn_degrees(products: jax.Array, ratio: jax.Array) -> jax.Array:
    """The angle between `mean` and `mean + ratio grad`, from their `inner_products`; 0 if either is zero.

    An arccos loses small angles, and gives NaN for parallel vectors. Sums that overflowed count as a right angle.
    """
    in_range = jnp.all(jnp.isfinite(products))
    old, cross, new = jnp.where(in_range, products, 1.0)
    has_direction = old > 0
    old = jnp.where(has_direction, old, 1.0)
    across = ratio * jnp.sqrt(jnp.maximum(new - cross * (cross / old), 0))
    along = (old + ratio * cross) / jnp.sqrt(old)
    degrees = jnp.where(has_direction, jnp.degrees(jnp.arctan2(across, along)), 0)
    return jnp.where(in_range, degrees, 90.0)


@jax.jit
def add_to_mean(mean: jax.Array, grad: jax.Array, share: jax.Array, counts: jax.Array) -> jax.Array:
    """`mean`, moved `share` of the way to `grad` if it `counts`. A share of 1 ignores what `mean` held.

    A sum would overflow where the mean does not, and so would the difference if it were not halved.
    """
    grad = grad.astype(mean.dtype)
    moved = 2 * (0.5 * mean + scale(0.5 * grad - 0.5 * mean, share))
    return jnp.where(counts, jnp.where(share == 1, grad, moved), mean)
