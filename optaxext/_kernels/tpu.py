"""The TPU kernel: blocks of whole rows stream through vector memory, where the column sums stay until a matrix ends."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optaxext._kernels.block import FLOPS_PER_ENTRY, block_squares, sums_type
from optaxext._math.statistics import Normalizer

# Two blocks, their squares and the sums must fit in the 16 MiB of vector memory that a kernel gets by default.
_MAX_WIDTH = 2**16
_BLOCK_ENTRIES = 2**19
_MAX_BLOCK_HEIGHT = 512


def fits(width: int) -> bool:
    return width <= _MAX_WIDTH


def is_stored_by_columns(height: int, width: int) -> bool:
    """XLA lays a matrix out in tiles of 8 x 128, whichever way round needs less padding."""
    return pl.cdiv(width, 8) * pl.cdiv(height, 128) < pl.cdiv(height, 8) * pl.cdiv(width, 128)


def square_sums(
    grad: jax.Array, rows: jax.Array, mix: jax.Array, eps: jax.Array, *, interpret: Any = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each matrix of `grad`, the sums of g^2 by row, of g^2 by column and of g^2 / R by column."""
    count, height, width = grad.shape
    block_height = _block_height(height, width, tile=32 // grad.dtype.itemsize)
    blocks = pl.cdiv(height, block_height)
    # Values by row lie along lanes: as a column, each would take 128 times its size in memory.
    old = jnp.pad(rows, ((0, 0), (0, blocks * block_height - height)), constant_values=1)
    old = old.reshape(count, blocks, 1, block_height)
    numbers = jnp.stack([mix, eps])

    matrix = pl.BlockSpec((None, block_height, width), lambda layer, block: (layer, block, 0))
    if count == 1:
        # XLA fuses nothing into the kernel across a reshape, so a lone matrix gets its two axes back.
        grad, matrix = grad[0], pl.BlockSpec((block_height, width), lambda _, block: (block, 0))
    by_row = pl.BlockSpec((None, None, 1, block_height), lambda layer, block: (layer, block, 0, 0))
    by_col = pl.BlockSpec((None, 1, width), lambda layer, _: (layer, 0, 0))
    col_sums = sums_type(count, 1, width)
    streamed = _block_bytes(matrix, grad) + 2 * _block_bytes(by_row, old)
    sums = pl.pallas_call(
        functools.partial(_kernel, height=height),
        out_shape=(sums_type(*old.shape), col_sums, col_sums),
        grid=(count, blocks),
        in_specs=(pl.BlockSpec(memory_space=pltpu.SMEM), matrix, by_row),
        out_specs=(by_row, by_col, by_col),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            # Otherwise a gradient that an earlier stage scales or casts is written out for the kernel to read.
            allow_input_fusion=(False, True, False),
        ),
        cost_estimate=pl.CostEstimate(
            flops=FLOPS_PER_ENTRY * count * blocks * block_height * width,
            transcendentals=count * blocks * block_height,
            # A block moves whenever its index changes.
            bytes_accessed=count * (blocks * streamed + 2 * _block_bytes(by_col, col_sums)) + numbers.size * 4,
        ),
        interpret=interpret,
        name="adafactor_statistics",
    )(numbers, grad, old)
    return sums[0].reshape(count, -1)[:, :height], sums[1][:, 0], sums[2][:, 0]


def _kernel(numbers: Any, grad: Any, old: Any, by_row: Any, by_col: Any, over_rows: Any, *, height: int) -> None:
    block_height, width = grad.shape
    index = pl.program_id(1)

    @pl.when(index == 0)
    def start_matrix() -> None:
        by_col[...] = jnp.zeros_like(by_col)
        over_rows[...] = jnp.zeros_like(over_rows)

    block = grad[...].astype(jnp.float32)
    if height % block_height:
        # Past the last row lies anything, NaN included.
        block = jnp.where(lax.broadcasted_iota(jnp.int32, block.shape, 0) < height - index * block_height, block, 0)
    row_sums, squares, relative = block_squares(block, old[...].T, Normalizer(numbers[0], numbers[1]), width)
    by_row[...] = row_sums.T
    by_col[...] += jnp.sum(squares, 0, keepdims=True)
    over_rows[...] += jnp.sum(relative, 0, keepdims=True)


def _block_height(height: int, width: int, tile: int) -> int:
    """Spreads the rows evenly over the fewest blocks that fit. A vector register holds `tile` rows."""
    most = max(1, min(_MAX_BLOCK_HEIGHT, _BLOCK_ENTRIES // width) // tile)
    tiles = pl.cdiv(height, tile)
    return tile * pl.cdiv(tiles, pl.cdiv(tiles, most))


def _block_bytes(spec: pl.BlockSpec, array: Any) -> int:
    shape: Sequence[Any] = spec.block_shape or array.shape
    return math.prod(size or 1 for size in shape) * array.dtype.itemsize
