"""Reads and writes sizes in bytes. Every argument that is a size goes through `as_bytes`."""

import math
import numbers
import re
from typing import Any

import humanize
import jax
import numpy as np

from optaxext._tree.checks import is_traced

_SIZE = re.compile(r"(?P<number>(\d+\.?\d*|\.\d+)(e\+?\d+)?)\s*((?P<prefix>[kmgt])(?P<binary>i)?)?b?")
_MOST_BYTES = 2**63


def as_bytes(name: str, value: Any, others: str = "", *, least: int = 1) -> int:
    """Reads the argument `name`, which is a number of bytes or a text such as "24GiB".

    "GB" counts in powers of 1,000 and "GiB" in powers of 1,024, in upper or lower case. `others` is a phrase for the
    error, which lists what else the caller takes.
    """
    if is_traced(value):
        raise ValueError(
            f"{name} is needed before the program runs, so it cannot be traced. Pass a Python int or a text; "
            f"with optax.inject_hyperparams, add static_args=({name!r},)."
        )
    size = _read(value)
    if not least <= size <= _MOST_BYTES:
        raise ValueError(
            f'{name} must be a size, got {value!r}. Pass a number of bytes{others} or a text such as "24GiB".'
        )
    return int(size)


def size_text(size: float) -> str:
    """Writes a size in binary units, such as "1.50 GiB"."""
    return humanize.naturalsize(size, binary=True, format="%.3g" if size < 1000 else "%.2f")


def _read(value: Any) -> Any:
    """The number of bytes that `value` stands for, or NaN if it is no size."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return value
    match = _SIZE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None:
        return math.nan
    base = 1024 if match["binary"] else 1000
    power = "kmgt".index(match["prefix"]) + 1 if match["prefix"] else 0
    return float(match["number"]) * base**power
