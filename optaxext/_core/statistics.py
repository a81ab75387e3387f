"""What Adafactor needs to know about a gradient before it can write the update, in plain XLA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxext._base.layout import Layout
from optaxext._core import safe
from optaxext._core.reads import abs_square, mean_over, mean_square, read_apart, scale, spread


class Normalizer(NamedTuple):
    """The numbers that one step uses, in the statistics' dtype. None turns a feature off."""

    mix: jax.Array  # the new gradient's share of the moments, 1 - b
    eps: jax.Array
    floor: jax.Array | None = None  # PyTorch's eps: a lower bound on the root of the moment
    threshold: jax.Array | None = None  # of the RMS clip


class Statistics(NamedTuple):
    """Of one factored leaf."""

    rows: jax.Array  # the new R
    cols: jax.Array  # the new C
    row_squares: jax.Array  # the mean of g^2 in each row
    col_squares: jax.Array
    relative: jax.Array  # the mean of g^2 / (R C) over each matrix


def average(old: jax.Array, squares: jax.Array, numbers: Normalizer) -> jax.Array:
    """The moving average. With eps, only a moment that has seen no gradient is 0: it starts as at step 0."""
    squares = squares + numbers.eps
    mixed = jnp.where((old == 0) & (numbers.eps > 0), squares, (1 - numbers.mix) * old + numbers.mix * squares)
    return jnp.where(in_range(squares), safe.above_zero(mixed), old)


def in_range(squares: jax.Array) -> jax.Array:
    """Leaves room to sum a million factors."""
    return squares < 2.0**-20 * float(jnp.finfo(squares.dtype).max)


def xla_statistics(
    grad: jax.Array, rows: jax.Array, cols: jax.Array, mix: jax.Array, eps: jax.Array, *, layout: Layout
) -> Statistics:
    """From the old `rows` and `cols`. `relative` costs a second read of `grad`, which is dropped if nothing uses it."""
    numbers = Normalizer(mix, eps)
    row_squares, col_squares = mean_square(grad, layout.cols, reader=0), mean_square(grad, layout.rows, reader=1)
    rows, cols = average(rows, row_squares, numbers), average(cols, col_squares, numbers)
    grad, col_factor = read_apart(2, grad, safe.rsqrt(cols))
    by_row = mean_over(abs_square(scale(grad, spread(col_factor, layout.col_axes, layout.axes))), layout.cols)
    relative = mean_over(safe.divide(by_row, rows), layout.rows, layout.row_axes)
    return Statistics(rows, cols, row_squares, col_squares, relative)
