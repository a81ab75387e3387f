"""Adafactor's second moments, and the gradient divided by their root.

The normalized gradient is never stored. Its RMS is a weighted sum of g^2, and the clip, the rate and the parameter
scale are folded into the row factor, so the result is one product that XLA fuses with `optax.apply_updates`.

A moment ignores squares that overflow, since absorbing them would stall its layer for millions of steps. An update
that cannot be computed for that reason follows the gradient's sign instead.
"""

import jax
import jax.numpy as jnp

from optaxext._math import safe
from optaxext._math.reads import Gradient, Reader, abs_square, mean_over, reduce_in_one_call, scale, spread
from optaxext._math.statistics import Normalizer, Statistics, average, in_range, xla_statistics
from optaxext._tree.layout import Layout

# (rows, cols) for a factored leaf and (full,) for any other, without the axes that they average over.
Moments = tuple[jax.Array, ...]


def normalize(
    grad: Gradient, moments: Moments, numbers: Normalizer, gain: jax.Array, layout: Layout, backend: str = "xla"
) -> tuple[jax.Array, Moments]:
    """`gain` times the normalized and clipped gradient, and the new moments. `gain` has one value a layer."""
    product, moments = normalize_as_product(grad, moments, numbers, gain, layout, backend)
    return finite_or_sign(product.value, grad, numbers, gain, layout), moments


def normalize_as_product(
    grad: Gradient, moments: Moments, numbers: Normalizer, gain: jax.Array, layout: Layout, backend: str = "xla"
) -> tuple[Gradient, Moments]:
    """The same, not yet multiplied out, so that a reduction can read it. It is not finite where squares overflow."""
    if not layout.factored:
        update, moments = _normalize_full(grad, moments[0], numbers, gain, layout)
        return Gradient(update), moments
    if numbers.sign is not None:
        positive = jnp.abs(moments[0]), moments[1]
        product, (rows, cols) = normalize_as_product(grad, positive, numbers._replace(sign=None), gain, layout, backend)
        return product, (rows * spread(numbers.sign, layout.stack, layout.row_axes), cols)
    if max(layout.rows) < max(layout.cols):
        return _normalize_factored(grad, moments, numbers, gain, layout, backend)
    # The formula is symmetric, and XLA:CPU is ten times as fast with weights along the last axis.
    transposed = Layout(layout.ndim, layout.cols, layout.rows, layout.stack)
    product, moments = _normalize_factored(grad, moments[::-1], numbers, gain, transposed, backend)
    return product, moments[::-1]


def finite_or_sign(
    update: jax.Array, grad: Gradient, numbers: Normalizer, gain: jax.Array, layout: Layout
) -> jax.Array:
    size = gain if numbers.threshold is None else gain * jnp.minimum(1.0, numbers.threshold)
    # An infinite gradient shows as NaN, as in every other optimizer. Adding `0 * grad` would do that too, but XLA:GPU
    # would store those zeros beside the ones from which the backward loop builds a stack's gradient.
    sign = jnp.where(jnp.isfinite(grad.value), jnp.sign(grad.value), jnp.nan)
    by_sign = scale(sign, spread(size, layout.stack, layout.axes))
    return jnp.where(jnp.isfinite(update), update, by_sign)


def divide_by_factors(x: jax.Array, rows: jax.Array, cols: jax.Array, gain: jax.Array, layout: Layout) -> jax.Array:
    """`gain` times x / sqrt(rows cols / mean(rows))."""
    by_matrix = gain * jnp.sqrt(mean_over(rows, layout.rows, layout.row_axes))
    by_row = safe.rsqrt(rows) * spread(by_matrix, layout.matrix_axes, layout.row_axes)
    by_column = spread(safe.rsqrt(cols), layout.col_axes, layout.axes)
    return scale(scale(x, by_column), spread(by_row, layout.row_axes, layout.axes))


def _normalize_factored(
    grad: Gradient, moments: Moments, numbers: Normalizer, gain: jax.Array, layout: Layout, backend: str
) -> tuple[Gradient, Moments]:
    rows, cols, row_squares, col_squares, relative = _statistics(grad, moments, numbers, layout, backend)
    mean = mean_over(rows, layout.rows, layout.row_axes)

    # R / mean(R) underflows for a zero row, so the two roots are taken apart.
    row_factor, col_factor = safe.rsqrt(rows), safe.rsqrt(cols)
    if numbers.threshold is None:
        row_factor, col_factor = _void_if_stale(row_factor, row_squares), _void_if_stale(col_factor, col_squares)
    if numbers.floor is not None:
        row_factor *= spread(jnp.sqrt(jnp.maximum(mean, numbers.floor)), layout.matrix_axes, layout.row_axes)
        return Gradient(_floored(grad, row_factor, col_factor, numbers, gain, layout)), (rows, cols)

    if numbers.threshold is not None:
        by_matrix = relative * mean
        gain = gain * _clip_factor(mean_over(by_matrix, layout.within_layer, layout.matrix_axes), numbers.threshold)
    by_matrix = jnp.sqrt(mean) * spread(gain, layout.stack, layout.matrix_axes)
    row_factor *= spread(by_matrix, layout.matrix_axes, layout.row_axes)
    factors = spread(col_factor, layout.col_axes, layout.axes), spread(row_factor, layout.row_axes, layout.axes)
    return Gradient(grad.array, (*grad.factors, *factors)), (rows, cols)


def _statistics(grad: Gradient, moments: Moments, numbers: Normalizer, layout: Layout, backend: str) -> Statistics:
    operands = (moments[0], moments[1], numbers.mix, numbers.eps)
    if backend != "pallas":
        return xla_statistics(grad.array, *operands, *grad.factors, layout=layout)
    from optaxext._kernels.dispatch import pallas_statistics  # loads parts of Pallas, so only on request

    return pallas_statistics(grad.array, *operands, *grad.factors, layout=layout)


def _floored(
    grad: Gradient, row_factor: jax.Array, col_factor: jax.Array, numbers: Normalizer, gain: jax.Array, layout: Layout
) -> jax.Array:
    """PyTorch bounds each entry's factor, so the RMS does not split into rows and columns."""
    assert numbers.floor is not None
    operands = (row_factor, col_factor, safe.rsqrt(safe.above_zero(numbers.floor**2)))

    def normalized(g: jax.Array, by_row: jax.Array, by_col: jax.Array, largest: jax.Array) -> jax.Array:
        factor = spread(by_row, layout.row_axes, layout.axes) * spread(by_col, layout.col_axes, layout.axes)
        return scale(g, jnp.minimum(factor, largest))

    def row_squares(array: jax.Array, factors: tuple[jax.Array, ...], *others: jax.Array) -> jax.Array:
        return mean_over(
            abs_square(normalized(*Gradient(array, factors).read(Reader.NORMALIZED, *others))), layout.cols
        )

    if numbers.threshold is not None:
        by_row = reduce_in_one_call(row_squares, *grad, *operands)
        gain = gain * _clip_factor(mean_over(by_row, layout.within_layer, layout.row_axes), numbers.threshold)
    return scale(normalized(grad.value, *operands), spread(gain, layout.stack, layout.axes))


def _normalize_full(
    grad: Gradient, old: jax.Array, numbers: Normalizer, gain: jax.Array, layout: Layout
) -> tuple[jax.Array, Moments]:
    squares = abs_square(grad.value)
    if numbers.sign is None:
        full = average(old, squares, numbers)
    else:
        # Each reader takes the sign off again, or XLA would store the moment both with and without it.
        full = jnp.copysign(average(jnp.abs(old), squares, numbers), spread(numbers.sign, layout.stack, layout.axes))
    least = () if numbers.floor is None else (numbers.floor**2,)

    def floored(moment: jax.Array, *least: jax.Array) -> jax.Array:
        moment = moment if numbers.sign is None else jnp.abs(moment)
        return jnp.maximum(moment, *least) if least else moment

    factor = safe.rsqrt(floored(full, *least))
    if numbers.threshold is None:
        factor = _void_if_stale(factor, squares)
    else:
        g, *moment = grad.read(Reader.ROWS, full, *least)
        by_layer = mean_over(safe.divide(abs_square(g), floored(*moment)), layout.within_layer)
        gain = gain * _clip_factor(by_layer, numbers.threshold)
    return scale(scale(grad.value, factor), spread(gain, layout.stack, layout.axes)), (full,)


def _clip_factor(mean_square: jax.Array, threshold: jax.Array) -> jax.Array:
    """1 / max(1, rms / threshold), or NaN if the RMS overflowed."""
    return jax.lax.rsqrt(jnp.maximum(1.0, mean_square / threshold**2) + 0 * mean_square)


def _void_if_stale(factor: jax.Array, squares: jax.Array) -> jax.Array:
    """With no clip to bound it, an update must not use a moment that ignored this gradient."""
    return jnp.where(in_range(squares), factor, jnp.nan)
