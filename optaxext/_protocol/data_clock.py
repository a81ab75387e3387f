"""How much data an update stands for, and the clock that counts it.

A position is an int32 array of shape (2, 3): micro-batches and tokens, each as three digits of base 2^20, of which the
last is a fraction. That is exact to 2 x 10^15 without 64-bit numbers, even in a sum over 2,000 devices.
"""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._protocol.descriptions import describes
from optaxext._tree.checks import check_range, is_traced
from optaxext._tree.dtypes import as_float

DATA_CLOCKS = ("batch", "token")
_BASE = 2**20


class Span(NamedTuple):
    """A stretch of the data."""

    start: jax.Array
    end: jax.Array
    size: jax.Array  # its micro-batches, without the dropped ones


class WindowInfo(NamedTuple):
    """The window that an accumulator has just closed. It has a span if a clock inside needs one."""

    weight: jax.Array
    span: Span | None


@describes(reads_window=True, optional=True, first={"*": 0}, restart=("elapsed",))
class DataClockState(NamedTuple):
    elapsed: jax.Array  # since the schedule began
    seen: jax.Array  # the position in the data at that time


def origin() -> jax.Array:
    return jnp.zeros((2, 3), jnp.int32)


def as_weight(weight: Any) -> jax.Array:
    if isinstance(weight, str | None) or jnp.ndim(weight):
        raise ValueError(f"weight must be one number, got {weight!r}. Pass the micro-batch's count of tokens, say.")
    if not is_traced(weight) and np.asarray(weight) < 0:
        check_range("weight", weight, 0, hint="Pass what the loss was averaged over.")
    return as_float(weight)


def length_of(batches: Any, tokens: Any = 0) -> jax.Array:
    """Writes an amount of data as a position. An amount that is negative or not finite counts as 0."""
    return jnp.stack([_digits(batches), _digits(tokens)])


def add(position: jax.Array, length: jax.Array) -> jax.Array:
    """Adds and carries. The digits of `length` may be negative or beyond the base, as those of a sum are."""
    high, low, fraction = (position + length).T
    low += fraction // _BASE
    return jnp.stack([high + low // _BASE, low % _BASE, fraction % _BASE], 1)


def tick(state: DataClockState, span: Span, clock: str) -> tuple[jax.Array, DataClockState]:
    """The clock's time at the middle of `span`, where the first micro-batch or token is 0, and its state at the end."""
    gap = add(span.start, -state.seen)
    # An accumulator that a restore has added counts from 0.
    start = add(state.elapsed, jnp.where(gap[:, :1] < 0, 0, gap))
    length, unit = add(span.end, -span.start), DATA_CLOCKS.index(clock)
    middle = _value(start[unit]) + jnp.maximum(_value(length[unit]) - 1, 0) / 2
    return middle, DataClockState(add(start, length), jnp.copy(span.end))  # an accumulator keeps `span.end` too


def _digits(amount: Any) -> jax.Array:
    if isinstance(amount, numbers.Integral):
        return jnp.array([*divmod(int(amount), _BASE), 0], jnp.int32)
    amount = jnp.asarray(amount)
    if jnp.issubdtype(amount.dtype, jnp.integer) and amount.dtype.itemsize >= 4:
        whole = jnp.maximum(amount, 0)
        return jnp.stack([whole // _BASE, whole % _BASE, 0 * whole]).astype(jnp.int32)
    amount = as_float(amount)
    amount = jnp.where(jnp.isfinite(amount) & (amount > 0), amount, 0)
    high, whole = jnp.floor(amount / _BASE), jnp.floor(amount)
    return jnp.stack([high, whole - high * _BASE, jnp.round((amount - whole) * _BASE)]).astype(jnp.int32)


def _value(digits: jax.Array) -> jax.Array:
    high, low, fraction = as_float(digits)
    return high * _BASE + (low + fraction / _BASE)
