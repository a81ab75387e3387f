"""The kernel for the GPUs that Mosaic GPU does not serve, in Pallas's Triton lowering.

Each program walks down a band of whole rows with its column sums in registers. XLA adds up the bands' sums, so there
are no atomics and results repeat bit for bit.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from optaxext._kernels.block import FLOPS_PER_ENTRY, block_squares, gpu_band_height, sums_type, widened
from optaxext._math.statistics import Normalizer

# A row and two sums a column must fit in the 65,536 registers of one multiprocessor.
_MAX_WIDTH = 2**14
_BLOCK_ENTRIES = 2**12


def fits(width: int, dtype: Any) -> bool:
    return width <= _MAX_WIDTH


def is_stored_by_columns(height: int, width: int) -> bool:
    return False


def square_sums(
    grad: jax.Array, rows: jax.Array, mix: jax.Array, eps: jax.Array, *factors: jax.Array, interpret: Any = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each matrix of `grad` times `factors`, the sums of g^2 by row, of g^2 by column and of g^2 / R by column."""
    count, height, width = grad.shape
    # Triton's blocks are powers of two.
    block_width = pl.next_power_of_2(width)
    block_height = max(1, _BLOCK_ENTRIES // block_width)
    band_height = gpu_band_height(count, height)
    bands = pl.cdiv(height, band_height)

    numbers = [mix, eps, *factors]
    matrix = pl.BlockSpec((None, band_height, block_width), lambda layer, band: (layer, band, 0))
    by_row = pl.BlockSpec((None, band_height), lambda layer, band: (layer, band))
    by_col = pl.BlockSpec((None, None, block_width), lambda layer, band: (layer, band, 0))
    col_sums = sums_type(count, bands, width)
    # Masked columns are not moved.
    band_bytes = band_height * width * grad.dtype.itemsize + 4 * (2 * band_height + 2 * width + len(numbers))
    sums = pl.pallas_call(
        functools.partial(_kernel, height=height, width=width, block_height=block_height),
        out_shape=(sums_type(*rows.shape), col_sums, col_sums),
        grid=(count, bands),
        in_specs=([pl.BlockSpec((), lambda *_: ())] * len(numbers), matrix, by_row),
        out_specs=(by_row, by_col, by_col),
        compiler_params=plgpu.CompilerParams(num_warps=min(16, block_height * block_width // 512), num_stages=1),
        cost_estimate=pl.CostEstimate(
            flops=FLOPS_PER_ENTRY * count * bands * band_height * block_width,
            transcendentals=count * bands * band_height,
            bytes_accessed=count * bands * band_bytes,
        ),
        interpret=interpret,
        name="adafactor_statistics",
    )(numbers, grad, rows)
    return sums[0], jnp.sum(sums[1], 1), jnp.sum(sums[2], 1)


def _kernel(
    numbers: list[Any],
    grad: Any,
    rows: Any,
    by_row: Any,
    by_col: Any,
    over_rows: Any,
    *,
    height: int,
    width: int,
    block_height: int,
) -> None:
    band_height, block_width = grad.shape
    mix, eps, *factors = (number[...] for number in numbers)
    own_rows = jnp.minimum(band_height, height - pl.program_id(1) * band_height)
    is_col = jnp.arange(block_width) < width

    def add_block(index: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        here = pl.ds(index * block_height, block_height)
        is_row = index * block_height + jnp.arange(block_height) < own_rows
        block = plgpu.load(grad.at[here, :], mask=is_row[:, None] & is_col[None, :], other=0)
        old = plgpu.load(rows.at[here], mask=is_row, other=1)
        row_sums, squares, relative = block_squares(widened(block, factors), old[:, None], Normalizer(mix, eps), width)
        plgpu.store(by_row.at[here], jnp.sum(row_sums, 1), mask=is_row)
        # Summed entry by entry, so that threads exchange only row sums inside the loop.
        return totals[0] + squares, totals[1] + relative

    zeros = jnp.zeros((block_height, block_width), jnp.float32)
    totals = lax.fori_loop(0, pl.cdiv(own_rows, block_height), add_block, (zeros, zeros))
    plgpu.store(by_col, jnp.sum(totals[0], 0), mask=is_col)
    plgpu.store(over_rows, jnp.sum(totals[1], 0), mask=is_col)
