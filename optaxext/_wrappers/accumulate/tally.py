"""The accumulator's position in the data, which it keeps only if a clock reads it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._protocol.data_clock import DataClockState, Span, add, as_weight, length_of, origin
from optaxext._protocol.descriptions import all_states
from optaxext._wrappers.accumulate.window import Progress, Verdict, Window, device_local


class Tally(NamedTuple):
    """The `Span` of the open window."""

    start: jax.Array
    end: jax.Array
    size: jax.Array


def init_tally(*states: Any) -> Tally | None:
    has_clock = any(isinstance(state, DataClockState) for state in all_states(states))
    return Tally(origin(), origin(), jnp.zeros((), jnp.int32)) if has_clock else None


def next_span(tally: Tally, window: Window, progress: Progress, weight: Any, axes: tuple[Hashable, ...]) -> Span:
    """The span of the next micro-batch. Its tokens are those of all devices."""
    length = length_of(as_weight(weight) != 0, weight)
    if axes:
        length = lax.psum(device_local(length, axes), axes)
        length = length.at[0].min(1)
    # A tally that a restore has added lacks the earlier micro-batches, which `progress` has counted.
    start = jnp.where(jnp.any(tally.end), tally.end, length_of(progress.batches + progress.skipped))
    return Span(start, add(start, length), jnp.ones_like(window.size))


def widened(tally: Tally, window: Window, span: Span, verdict: Verdict) -> Span:
    """The span of the window that has just met the micro-batch of `span`."""
    is_open = (window.size > 0) & jnp.any(tally.end)
    earlier = jnp.where(is_open, tally.size, window.size)
    size = earlier + jnp.where(verdict.accepted, span.size, 0)
    return Span(jnp.where(is_open, tally.start, span.start), span.end, size)
