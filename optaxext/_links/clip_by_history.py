"""A clip of each layer against its own recent gradients. It needs no global reduction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.norms import limit_norm, rms
from optaxext._math.reads import Gradient, spread
from optaxext._protocol.descriptions import describes
from optaxext._protocol.driver import from_rule
from optaxext._protocol.rule import Leaf, LeafRule, Slots, Stepped, StoredArray
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.checks import check_count, check_range
from optaxext._tree.dtypes import Scalar, as_float


@describes(mirrors=("mean_rms", "seen"), optional=True, first={"*": 0})
class ClipByHistoryState(NamedTuple):
    """For each layer, by parameter path: the running mean of its gradient's RMS, and how many went into that."""

    mean_rms: dict[str, jax.Array]
    seen: dict[str, jax.Array]


class _Scalars(NamedTuple):
    threshold: jax.Array
    decay: jax.Array
    warmup_steps: jax.Array


def clip_by_history(
    threshold: Scalar = 1.05, *, decay: Scalar = 0.98, warmup_steps: int = 100, axes: AxesRules = DEFAULT_AXES
) -> optax.GradientTransformationExtraArgs:
    """Limits each layer's gradient norm to `threshold` times its running mean, after AdaGC (arXiv 2502.11034).

        g = g min(1, threshold m / |g|);   m = decay m + (1 - decay) |g|

    Unlike a global clip, it lets `train_step` step every layer in one backward pass. A layer is a leaf, or one slice
    along the `stack` axes of `axes`. A gradient that is zero or not finite passes, and leaves the mean as it is.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(ox.clip_by_history(), ox.adafactor(1e-2))
    ```

    Args:
        threshold: At least 1, or the mean could only fall.
        decay: Of the running mean. Until a layer has seen 1 / (1 - decay) gradients, m is their plain mean.
        warmup_steps: For so many of its own gradients, and at least one, a layer clips only spikes: those over 10
            times its mean, or over 1000 / n^2 times while it has seen only n < 10.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. Only `stack` matters.

    Returns:
        A transformation to put in an `optax.chain`, before the optimizer.
    """
    check_range("threshold", threshold, 1, hint="It multiplies a layer's usual norm: pass 1.05, say.")
    check_range("decay", decay, 0, 1)
    check_count("warmup_steps", warmup_steps)
    rule = LeafRule(
        "clip_by_history",
        _step,
        scalars=lambda count: _Scalars(as_float(threshold), as_float(decay), jnp.asarray(warmup_steps, jnp.int32)),
        state=ClipByHistoryState,
        slots=lambda leaf: {
            "mean_rms": StoredArray(leaf.layout.stack),
            "seen": StoredArray(leaf.layout.stack, jnp.int32),
        },
        axes=axes,
    )
    return from_rule(rule)


def _step(grad: Gradient, param: None, slots: Slots, leaf: Leaf, scalars: _Scalars) -> Stepped:
    mean, seen, layout = slots["mean_rms"], slots["seen"], leaf.layout
    size = rms(grad.array, layout.within_layer, grad.factors).astype(mean.dtype)
    counts = jnp.isfinite(size) & (size > _LEAST_RMS)
    size = jnp.where(counts, size, 0)
    is_warm = seen >= jnp.maximum(scalars.warmup_steps.astype(seen.dtype), 1)
    number = seen.astype(mean.dtype)
    # A mean of few gradients says little, and those of a layer that starts at zero grow fast.
    spike_ratio = jnp.maximum(_SPIKE_RATIO, _FIRST_SPIKE_RATIO / jnp.maximum(number, 1) ** 2)
    is_spike = (seen > 0) & (size / spike_ratio > mean)
    limit = jnp.where(is_warm | is_spike, scalars.threshold.astype(mean.dtype) * mean, size)
    # In the warmup a spike still raises the mean, which must be able to follow a lasting rise.
    counted = jnp.where(is_spike & ~is_warm, _SPIKE_RATIO * mean, jnp.minimum(size, limit))
    share = jnp.maximum(1 - scalars.decay.astype(mean.dtype), 1 / (number + 1))
    # The first gradient has no mean to be judged by, so only the next ones can show that it was a spike.
    began_with_spike = ~is_warm & (seen <= _FIRST_GRADIENTS) & (mean / _FIRST_SPIKE_RATIO > size)
    moved = jnp.where(began_with_spike, size, mean + share * (counted - mean))
    new = {"mean_rms": jnp.where(counts, moved, mean), "seen": jnp.where(counts, optax.safe_increment(seen), seen)}
    return limit_norm(grad.value, *(spread(x, layout.stack, layout.axes) for x in (size, limit))), new


_SPIKE_RATIO, _FIRST_SPIKE_RATIO, _FIRST_GRADIENTS = 10.0, 1000.0, 3
# Just above what `rms` gives for zeros in float32.
_LEAST_RMS = 2.0**-59
