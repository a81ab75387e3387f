"""Whether a gradient norm stands out from the recent ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optaxext._math import safe

# Marks an entry that holds no norm. NaN would trip `jax_debug_nans` and every check for a finite state.
BLANK = -1.0
# Equal gradients have no spread, yet their norms and the mean of those differ by rounding.
_ROUNDING_SLACK = 1e-5


class History(NamedTuple):
    """Two windows of gradient norms, oldest first."""

    accepted: jax.Array  # of the last accepted steps
    rejected: jax.Array  # of the last finite steps, blank where the step was accepted


def judge(history: History, norm: jax.Array, sigma: jax.Array) -> tuple[jax.Array, History]:
    """Whether to take the step with this norm, and the history after it. A norm that is not finite leaves no trace."""
    finite = jnp.isfinite(norm)
    norm = jnp.where(finite, norm, 0.0)
    spike = _is_half_full(history.accepted) & _stands_out(norm, history.accepted, sigma)
    accept = finite & ~spike
    accepted = jnp.where(accept, _push(history.accepted, norm), history.accepted)
    rejected = jnp.where(finite, _push(history.rejected, jnp.where(spike, norm, BLANK)), history.rejected)
    # Spikes that fill half a window are the new level.
    has_risen = _is_half_full(rejected)
    return accept, History(jnp.where(has_risen, rejected, accepted), jnp.where(has_risen, BLANK, rejected))


def _stands_out(norm: jax.Array, norms: jax.Array, sigma: jax.Array) -> jax.Array:
    known = norms >= 0
    count = jnp.maximum(jnp.sum(known.astype(norms.dtype)), 1)
    # In units near the largest norm, no square overflows. The cap keeps the unit's reciprocal from being flushed to 0.
    unit = jnp.minimum(safe.above_zero(jnp.max(norms)), 2.0**-4 * float(jnp.finfo(norms.dtype).max))
    relative = jnp.maximum(norms, 0) / unit
    mean = jnp.sum(relative) / count
    deviation = jnp.sqrt(jnp.sum(jnp.where(known, relative - mean, 0.0) ** 2) / count)
    return norm / unit > mean * (1 + _ROUNDING_SLACK) + sigma * deviation


def _is_half_full(norms: jax.Array) -> jax.Array:
    return 2 * jnp.count_nonzero(norms >= 0) >= norms.size


def _push(norms: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([norms[1:], newest[None]])
