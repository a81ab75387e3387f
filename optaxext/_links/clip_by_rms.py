"""Adafactor's update clipping, as a stage."""

import jax
import jax.numpy as jnp
import optax

from optaxext._math.norms import limit_norm, rms
from optaxext._math.reads import Gradient, spread
from optaxext._protocol.driver import from_rule
from optaxext._protocol.rule import Leaf, LeafRule, Slots, Stepped
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.checks import check_positive
from optaxext._tree.dtypes import Scalar, as_float


def clip_by_rms(threshold: Scalar = 1.0, *, axes: AxesRules = DEFAULT_AXES) -> optax.GradientTransformationExtraArgs:
    """Shrinks each layer whose root mean square exceeds `threshold`: u / max(1, rms(u) / threshold).

    A layer is a leaf, or one slice along the `stack` axes of `axes`.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(optax.scale_by_adam(), ox.clip_by_rms(1.0), optax.scale_by_learning_rate(1e-3))
    ```

    Args:
        threshold: The largest root mean square to allow.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. Only `stack` matters.

    Returns:
        A transformation to put in an `optax.chain`.
    """
    check_positive("threshold", threshold, hint="Pass the largest RMS to allow, such as 1.0.")
    return from_rule(LeafRule("clip_by_rms", _step, lambda count: as_float(threshold), axes=axes))


def _step(update: Gradient, param: None, slots: Slots, leaf: Leaf, threshold: jax.Array) -> Stepped:
    size = spread(rms(update.array, leaf.layout.within_layer, update.factors), leaf.layout.stack, leaf.layout.axes)
    return limit_norm(update.value, size, jnp.asarray(threshold, size.dtype)), slots
