"""What Adafactor needs to know about a gradient before it can write the update, in plain XLA."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxext._math import safe
from optaxext._math.norms import sum_squares
from optaxext._math.reads import (
    Gradient,
    Reader,
    abs_square,
    count_over,
    mean_over,
    reduce_in_one_call,
    scale,
    spread,
)
from optaxext._tree.layout import Layout


class Normalizer(NamedTuple):
    """The numbers that one step uses, in the statistics' dtype. None turns a feature off."""

    mix: jax.Array  # the new gradient's share of the moments, 1 - b
    eps: jax.Array
    floor: jax.Array | None = None  # PyTorch's eps: a lower bound on the root of the moment
    threshold: jax.Array | None = None  # of the RMS clip
    sign: jax.Array | None = None  # of each layer's stored rows or full moment, where that carries a flag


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
    grad: jax.Array,
    rows: jax.Array,
    cols: jax.Array,
    mix: jax.Array,
    eps: jax.Array,
    *factors: jax.Array,
    layout: Layout,
) -> Statistics:
    """Of `grad` times `factors`. `relative` costs a second read, which is dropped if nothing uses it."""
    numbers = Normalizer(mix, eps)
    sums = functools.partial(_sums, layout=layout)
    row_sums, col_sums, weighted = reduce_in_one_call(sums, grad, cols, mix, eps, *factors)
    height, width = count_over(grad, layout.rows), count_over(grad, layout.cols)
    row_squares, col_squares = row_sums / width, col_sums / height
    rows, cols = average(rows, row_squares, numbers), average(cols, col_squares, numbers)
    relative = mean_over(safe.divide(weighted / width, rows), layout.rows, layout.row_axes)
    return Statistics(rows, cols, row_squares, col_squares, relative)


def _sums(
    grad: jax.Array, cols: jax.Array, mix: jax.Array, eps: jax.Array, *factors: jax.Array, layout: Layout
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Of g^2 in each row, of g^2 in each column, and of g^2 over the new C in each row."""
    scaled = Gradient(grad, factors)
    row_sums = sum_squares(scaled, layout.cols, Reader.ROWS)
    col_sums = sum_squares(scaled, layout.rows, Reader.COLUMNS)
    cols = average(cols, col_sums / count_over(grad, layout.rows), Normalizer(mix, eps))
    grad, col_factor = scaled.read(Reader.NORMALIZED, safe.rsqrt(cols))
    weighted = jnp.sum(abs_square(scale(grad, spread(col_factor, layout.col_axes, layout.axes))), layout.cols)
    return row_sums, col_sums, weighted
