"""The TPU kernel: blocks of whole rows stream through vector memory, where the column sums stay until a band ends.

A band is a matrix, or half of one if that makes their number even: a chip with two cores gives each half of the bands.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optaxext._kernels.block import row_factor, sums_type, widened
from optaxext._math.statistics import Normalizer

# A kernel gets 16 MiB of vector memory, which is all that some chips have. The rest is for what XLA fuses into it.
_VMEM_BYTES = 9 * 2**20
_MIN_BLOCK_HEIGHT = 8
_MAX_BLOCK_HEIGHT = 512
_FLOPS_PER_ENTRY = 6  # three products and three sums


def fits(width: int, dtype: Any) -> bool:
    return _rows_that_fit(width, dtype) >= _MIN_BLOCK_HEIGHT


def is_stored_by_columns(height: int, width: int) -> bool:
    """XLA lays a matrix out in tiles of 8 x 128, whichever way round needs less padding."""
    return pl.cdiv(width, 8) * pl.cdiv(height, 128) < pl.cdiv(height, 8) * pl.cdiv(width, 128)


def square_sums(
    grad: jax.Array, rows: jax.Array, mix: jax.Array, eps: jax.Array, *factors: jax.Array, interpret: Any = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sums g^2 by row, g^2 by column and g^2 / R by column, where g is each matrix of `grad` times `factors`."""
    count, height, width = grad.shape
    parts = 1 + count % 2
    block_height = _block_height(height, width, grad.dtype, parts)
    steps = pl.cdiv(height, parts * block_height)
    bands, blocks = count * parts, steps * parts
    # Values by row lie along lanes: as a column, each would take 128 times its size in memory.
    old = jnp.pad(rows, ((0, 0), (0, blocks * block_height - height)), constant_values=1)
    old = old.reshape(bands, steps, 1, block_height)
    numbers = jnp.stack([mix, eps, *factors])

    def place(band: Any, step: Any) -> tuple[Any, Any, int]:
        layer, block = lax.div(band, parts), lax.rem(band, parts) * steps + step
        # A block that only evens out the halves is read from within the matrix, and masked.
        last = pl.cdiv(height, block_height) - 1
        return layer, block if last == blocks - 1 else jnp.minimum(block, last), 0

    matrix = pl.BlockSpec((None, block_height, width), place)
    if count == 1:
        # XLA fuses nothing into the kernel across a reshape, so a lone matrix gets its two axes back.
        grad, matrix = grad[0], pl.BlockSpec((block_height, width), lambda *index: place(*index)[1:])
    by_row = pl.BlockSpec((None, None, 1, block_height), lambda band, step: (band, step, 0, 0))
    by_col = pl.BlockSpec((None, 1, width), lambda band, _: (band, 0, 0))
    col_sums = sums_type(bands, 1, width)
    streamed = _block_bytes(matrix, grad) + 2 * _block_bytes(by_row, old)
    sums = pl.pallas_call(
        functools.partial(_kernel, height=height, parts=parts),
        out_shape=(sums_type(*old.shape), col_sums, col_sums),
        grid=(bands, steps),
        in_specs=(pl.BlockSpec(memory_space=pltpu.SMEM), matrix, by_row),
        out_specs=(by_row, by_col, by_col),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            # Otherwise a gradient that an earlier stage scales or casts is written out for the kernel to read.
            allow_input_fusion=(False, True, False),
        ),
        cost_estimate=pl.CostEstimate(
            flops=_FLOPS_PER_ENTRY * count * blocks * block_height * width,
            transcendentals=count * blocks * block_height,
            # A block moves whenever its index changes.
            bytes_accessed=bands * (steps * streamed + 2 * _block_bytes(by_col, col_sums)) + numbers.size * 4,
        ),
        interpret=interpret,
        name="adafactor_statistics",
    )(numbers, grad, old)
    squares, relative = (jnp.sum(total.reshape(count, parts, width), 1) for total in sums[1:])
    return sums[0].reshape(count, -1)[:, :height], squares, relative


def _kernel(
    numbers: Any, grad: Any, old: Any, by_row: Any, by_col: Any, over_rows: Any, *, height: int, parts: int
) -> None:
    block_height, width = grad.shape
    step, steps = pl.program_id(1), pl.num_programs(1)

    @pl.when(step == 0)
    def start_band() -> None:
        by_col[...] = jnp.zeros_like(by_col)
        over_rows[...] = jnp.zeros_like(over_rows)

    mix, eps, *factors = (numbers[index] for index in range(numbers.size))
    block = widened(grad[...], factors)
    if height < parts * steps * block_height:
        top = (lax.rem(pl.program_id(0), parts) * steps + step) * block_height
        # Past the last row lies anything, NaN included.
        block = jnp.where(lax.broadcasted_iota(jnp.int32, block.shape, 0) < height - top, block, 0)
    row_sums, squares, relative = _block_squares(block, old[...].T, Normalizer(mix, eps), width)
    by_row[...] = row_sums.T
    by_col[...] += jnp.sum(squares, 0, keepdims=True)
    over_rows[...] += jnp.sum(relative, 0, keepdims=True)


def _block_squares(
    block: jax.Array, old: jax.Array, numbers: Normalizer, width: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the row sums of g^2, then g^2 and g^2 / R. Padding must be 0 in `block`, and 1 in the column `old`."""
    squares = block * block
    by_row = jnp.sum(squares, 1, keepdims=True)
    scaled = block * row_factor(old, by_row, numbers, width)
    return by_row, squares, scaled * scaled


def _rows_that_fit(width: int, dtype: Any) -> int:
    """Vector memory holds two blocks, two float32 products of one, and two copies of both column sums."""
    padded = 128 * pl.cdiv(width, 128)
    return (_VMEM_BYTES // padded - 2 * 2 * 4) // (2 * jnp.dtype(dtype).itemsize + 2 * 4)


def _block_height(height: int, width: int, dtype: Any, parts: int) -> int:
    """Spreads the rows of each part evenly over the fewest blocks that fit."""
    # A power of two, since those divide most matrices, and XLA fuses only into blocks that do.
    most = min(_MAX_BLOCK_HEIGHT, pl.next_power_of_2(_rows_that_fit(width, dtype) + 1) // 2)
    tile = min(most, 32 // dtype.itemsize)  # the rows of a vector register
    tiles = pl.cdiv(height, parts * tile)
    return tile * pl.cdiv(tiles, pl.cdiv(tiles, most // tile))


def _block_bytes(spec: pl.BlockSpec, array: Any) -> int:
    shape: Sequence[Any] = spec.block_shape or array.shape
    return math.prod(size or 1 for size in shape) * array.dtype.itemsize
