"""The kernel for Hopper and Blackwell GPUs, in Mosaic GPU.

Each program is one warpgroup. It walks down a band of whole rows, which it reads straight into registers, and keeps its
column sums in shared memory. XLA adds up the bands' sums, so there are no atomics and results repeat bit for bit.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from optaxext._kernels.block import row_factor, sums_type, widened
from optaxext._math.statistics import Normalizer

_THREADS = 128
_MAX_WIDTH = 2**14  # a row takes half of each thread's 255 registers, and its sums 128 of 227 KiB of shared memory
_PIECE_WIDTH = 2**11  # the sums pass through the other registers this many at a time
_BLOCK_ENTRIES = 2**12  # short rows are read several at a time, to keep enough reads in flight
_MAX_BLOCK_HEIGHT = 8
_PROGRAMS = 256  # about two a multiprocessor
_MIN_BAND_HEIGHT = 64  # each band writes two rows of sums, which XLA reads again

_Row = Sequence[jax.Array]  # one array a piece
_Share = Callable[[jax.Array], jax.Array]


class _Piece(NamedTuple):
    """Adjacent columns, which the threads share evenly."""

    columns: Any
    slots: Any  # where their sums lie


def fits(width: int, dtype: Any) -> bool:
    return width <= _MAX_WIDTH


def is_stored_by_columns(height: int, width: int) -> bool:
    return False


def square_sums(
    grad: jax.Array, rows: jax.Array, mix: jax.Array, eps: jax.Array, *factors: jax.Array, interpret: Any = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sums g^2 by row, g^2 by column and g^2 / R by column, where g is each matrix of `grad` times `factors`."""
    count, height, width = grad.shape
    band_height = _band_height(count, height)
    bands, repeated = pl.cdiv(height, band_height), -width % _THREADS
    col_sums = sums_type(count, bands, width + repeated)
    results = sums_type(*rows.shape), col_sums, col_sums
    scratch = [plgpu.SMEM((width + repeated,), jnp.float32)] * 2
    if interpret:  # Pallas's public interpreter knows neither named grids nor threads
        body = functools.partial(_kernel, lambda: pl.program_id(0), lambda values: values, band_height)
        call = pl.pallas_call(body, results, grid=(count * bands,), scratch_shapes=scratch, interpret=True)
    else:
        body = functools.partial(_kernel, lambda: lax.axis_index("band"), functools.partial(_share, width), band_height)
        call = plgpu.kernel(
            body,
            out_type=results,
            scratch_types=scratch,
            grid=(count * bands,),
            grid_names=("band",),
            kernel_name="adafactor_statistics",
        )
    by_row, *by_band = call(jnp.stack([mix, eps, *factors]), grad, rows)
    even = width - width % _THREADS
    totals = (jnp.sum(sums, 1) for sums in by_band)
    squares, relative = (jnp.concatenate([total[:, :even], total[:, even + repeated :]], 1) for total in totals)
    return by_row, squares, relative


def _kernel(program: Callable[[], jax.Array], share: _Share, band_height: int, *refs: Any) -> None:
    numbers, grad, old, by_row = refs[:4]
    results, totals = refs[4:6], refs[6:]  # the column sums of g^2 and of g^2 / R: in global memory, in shared memory
    _, height, width = grad.shape
    bands = pl.cdiv(height, band_height)
    layer, band = lax.div(program(), bands), lax.rem(program(), bands)
    top = band * band_height
    block_height = math.gcd(height, _MAX_BLOCK_HEIGHT, pl.next_power_of_2(pl.cdiv(_BLOCK_ENTRIES, width)))
    mix, eps, *factors = (numbers[index] for index in range(numbers.size))
    normalizer, pieces = Normalizer(mix, eps), _pieces(width)

    for total in totals:
        for piece in pieces:
            total[piece.slots] = share(jnp.zeros(piece.slots.size, jnp.float32))

    @pl.loop(0, lax.div(jnp.minimum(band_height, height - top), block_height))
    def add_block(index: jax.Array) -> None:
        here = [top + index * block_height + offset for offset in range(block_height)]
        block = [[widened(share(grad[layer, at, piece.columns]), factors) for piece in pieces] for at in here]
        olds, roots = [old[layer, at] for at in here], []
        for at, row, before in zip(here, block, olds, strict=True):
            by_row[layer, at] = row_sum = _sum_of_squares(row, width, share)
            roots.append(row_factor(before, row_sum, normalizer, width))
        for piece, *columns in zip(pieces, *block, strict=True):
            scaled = [values * root for values, root in zip(columns, roots, strict=True)]
            for total, terms in zip(totals, (columns, scaled), strict=True):
                total[piece.slots] = sum((values * values for values in terms), share(total[piece.slots]))

    for result, total in zip(results, totals, strict=True):
        for piece in pieces:
            result[layer, band, piece.slots] = share(total[piece.slots])


def _band_height(count: int, height: int) -> int:
    """Chooses how many rows one program walks down, for `count` matrices. It is a power of two."""
    return max(_MIN_BAND_HEIGHT, pl.next_power_of_2(pl.cdiv(height, pl.cdiv(_PROGRAMS, count))))


def _pieces(width: int) -> list[_Piece]:
    """Columns left over are read as the row's last 128, so that no read passes its end. That repeats some others."""
    even = width - width % _THREADS
    spans = [pl.ds(start, min(_PIECE_WIDTH, even - start)) for start in range(0, even, _PIECE_WIDTH)]
    rest = [_Piece(pl.ds(width - _THREADS, _THREADS), pl.ds(even, _THREADS))] if even < width else []
    return [_Piece(span, span) for span in spans] + rest


def _sum_of_squares(row: _Row, width: int, share: _Share) -> jax.Array:
    squares = [values * values for values in row]
    if repeated := -width % _THREADS:
        squares[-1] = jnp.where(share(lax.iota(jnp.int32, _THREADS)) < repeated, 0, squares[-1])
    # Pieces of one size are added first, since each sum over the threads makes them wait for one another.
    sizes = sorted({values.size for values in squares})
    added = [functools.reduce(jnp.add, [values for values in squares if values.size == size]) for size in sizes]
    return functools.reduce(jnp.add, map(jnp.sum, added))


def _share(width: int, values: jax.Array) -> jax.Array:
    """Each thread takes up to four neighbours at once, from an address that their number must divide."""
    neighbours = math.gcd(4, width, values.size // _THREADS)
    return plgpu.layout_cast(values, plgpu.Layout.WG_STRIDED(values.shape, vec_size=neighbours))
