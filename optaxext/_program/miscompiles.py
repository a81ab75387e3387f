"""Steers clear of programs that some releases of XLA compile wrongly."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax import lax

JAXLIB = jaxlib.version.__version_info__

_MANY_ROWS, _FEW_COLUMNS = 2**14, 8


def can_offload_residuals(platform: str) -> bool:
    """Whether a plan may keep the layers' inputs in host memory, which on a CPU is the device's own.

    On a GPU, jaxlib 0.11.0 reads a scan's offloaded residuals back in the wrong order (openxla/xla#46231). No later
    0.11 release is known to have the fix.
    """
    return platform != "cpu" and not (platform == "gpu" and JAXLIB[:2] == (0, 11))


def safe_product_operands(operands: Sequence[Any], dimension_numbers: Any) -> Sequence[Any]:
    """Pads a long, narrow product's sum of three terms with a fourth that is zero.

    Where a reduction reads such a product, jaxlib 0.10.2 gets the rows after the first 32,768 wrong on a CPU, and after
    16,384 in float64 (jax-ml/jax#39103). Tiles and remat can give a product that shape, or that one reader.
    """
    summed, batched = dimension_numbers
    if JAXLIB >= (0, 12) or math.prod(np.shape(operands[0])[axis] for axis in summed[0]) != 3:
        return operands
    free = []
    for side, operand in enumerate(operands):
        sizes = [size for axis, size in enumerate(operand.shape) if axis not in (*summed[side], *batched[side])]
        free.append(math.prod(sizes))
    if min(free) > _FEW_COLUMNS or max(free) <= _MANY_ROWS:
        return operands
    return [_with_fourth_term(operand, axes) for operand, axes in zip(operands, summed, strict=True)]


def _with_fourth_term(operand: Any, summed: Sequence[int]) -> jax.Array:
    widths = [(0, int(axis in summed and size == 3), 0) for axis, size in enumerate(operand.shape)]
    return lax.pad(operand, np.zeros((), operand.dtype), widths)
