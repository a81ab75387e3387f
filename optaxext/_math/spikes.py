"""Whether a gradient norm stands out from the recent ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxext._math import safe

# Marks an entry that holds no norm. NaN would trip `jax_debug_nans` and every check for a finite state.
BLANK = -1.0
# A norm this many times the window's 90th percentile would hide every later spike behind its own deviation.
_GROSS = 8.0
# Over the root of their number: the least deviation, as a share of the mean. A few norms may be close by chance.
_LEAST_SPREAD = 0.2
# Just above what `global_norm` gives for zeros in float32.
_ZERO = 2.0**-59


class History(NamedTuple):
    """Two windows of gradient norms, oldest first."""

    accepted: jax.Array  # of the last accepted steps
    rejected: jax.Array  # of the last finite steps, blank where the step was accepted


def judge(history: History, norm: jax.Array, sigma: jax.Array) -> tuple[jax.Array, History]:
    """Whether to take the step with this norm, and the history after it. One of 0, or not finite, leaves no trace."""
    finite = jnp.isfinite(norm)
    norm = jnp.where(finite, norm, 0.0)
    spike, counts = _is_half_full(history.accepted) & (norm > threshold(history.accepted, sigma)), norm > _ZERO
    accept = finite & ~spike
    accepted = jnp.where(counts & ~spike, _push(history.accepted, norm), history.accepted)
    rejected = jnp.where(counts, _push(history.rejected, jnp.where(spike, norm, BLANK)), history.rejected)
    # Spikes that fill half a window are the new level.
    has_risen = _is_half_full(rejected)
    return accept, History(jnp.where(has_risen, rejected, accepted), jnp.where(has_risen, BLANK, rejected))


def threshold(norms: jax.Array, sigma: jax.Array) -> jax.Array:
    """The largest norm that is no spike, or 0 until half a window is known."""
    # Blanks sort first.
    high = jnp.sort(norms)[norms.size - 1 - (jnp.count_nonzero(norms > _ZERO) + 7) // 10]
    known = (norms > _ZERO) & (norms / _GROSS <= high)
    count = jnp.maximum(jnp.sum(known.astype(norms.dtype)), 1)
    # In units near the largest norm, no square overflows. The cap keeps the unit's reciprocal from being flushed to 0.
    largest = float(jnp.finfo(norms.dtype).max)
    unit = jnp.minimum(safe.above_zero(high), 2.0**-4 * largest)
    relative = jnp.where(known, norms, 0) / unit
    mean = jnp.sum(relative) / count
    variance = jnp.maximum(jnp.sum(jnp.where(known, relative - mean, 0.0) ** 2), (_LEAST_SPREAD * mean) ** 2) / count
    return jnp.where(_is_half_full(norms), jnp.minimum(unit * (mean + sigma * jnp.sqrt(variance)), largest), 0)


def _is_half_full(norms: jax.Array) -> jax.Array:
    return 2 * jnp.count_nonzero(norms > _ZERO) >= norms.size


def _push(norms: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([norms[1:], newest[None]])
