"""Adafactor's update clipping, as a stage."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._math.norms import limit_norm, rms
from optaxext._math.reads import spread
from optaxext._protocol.inputs import Inputs, stateless
from optaxext._tree.axes import Axes, AxesRules, check_axes, layout_of, require_rules_match
from optaxext._tree.checks import check_positive
from optaxext._tree.dtypes import Scalar, widen
from optaxext._tree.sharding import refuse_split


def clip_by_rms(threshold: Scalar = 1.0, *, axes: AxesRules = Axes()) -> optax.GradientTransformationExtraArgs:
    """Shrinks each layer whose root mean square exceeds `threshold`: u / max(1, rms(u) / threshold).

    A layer is a leaf, or one slice along the `stack` axes of `axes`.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(optax.scale_by_adam(), ox.clip_by_rms(1.0), optax.scale_by_learning_rate(1e-3))
    ```
    """
    check_positive("threshold", threshold, hint="Pass the largest RMS to allow, such as 1.0.")
    check_axes(axes)

    def clip(path: str, update: jax.Array, subject: Any) -> jax.Array:
        layout = layout_of(axes, path, subject)
        size = spread(rms(update, layout.within_layer), layout.stack, layout.axes)
        return limit_norm(widen(update), size, jnp.asarray(threshold, size.dtype))

    def update(inputs: Inputs) -> dict[str, jax.Array]:
        refuse_split("clip_by_rms", inputs.grads, inputs.params)
        return {path: clip(path, grad, inputs.subjects[path]) for path, grad in inputs.grads.items()}

    return stateless(lambda params: require_rules_match(axes, params), update)
