"""Roots and quotients whose values and derivatives stay finite at zero."""

import jax
import jax.numpy as jnp
from jax import lax


def above_zero(x: jax.Array) -> jax.Array:
    """`x`, raised to a floor far under any `eps` in use, whose reciprocal can still be summed."""
    return jnp.maximum(x, 128 * float(jnp.finfo(x.dtype).tiny))


def sqrt(x: jax.Array) -> jax.Array:
    return jnp.sqrt(above_zero(x))


@jax.custom_jvp
def rsqrt(x: jax.Array) -> jax.Array:
    """For a positive `x`, however small."""
    return lax.rsqrt(x)


@rsqrt.defjvp
def _rsqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = rsqrt(primals[0])
    # JAX's own rule forms x^-3/2 first, which overflows at eps and turns a zero tangent into NaN.
    return root, -0.5 * tangents[0] * root * root * root


@jax.custom_jvp
def divide(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """A square over a positive second moment."""
    return top / bottom


@divide.defjvp
def _divide_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    quotient = divide(*primals)
    # `top` is a square, so at 0 its tangent is 0 too; the mask keeps a huge 1 / bottom from meeting that 0.
    return quotient, jnp.where(primals[0] == 0, 0.0, (tangents[0] - quotient * tangents[1]) / primals[1])
