"""Adafactor's relative step size, as a stage."""

import jax
import optax

from optaxext._math.norms import parameter_scale
from optaxext._math.reads import Gradient, scale, spread
from optaxext._protocol.driver import from_rule
from optaxext._protocol.rule import Leaf, LeafRule, Slots, Stepped
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.checks import check_range
from optaxext._tree.dtypes import Scalar, as_float


def scale_by_parameter_rms(
    min_scale: Scalar = 1e-3, *, axes: AxesRules = DEFAULT_AXES
) -> optax.GradientTransformationExtraArgs:
    """Makes each layer's update relative to its size: u max(min_scale, rms(p)).

    A layer is a leaf, or one slice along the `stack` axes of `axes`.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(optax.scale_by_adam(), ox.scale_by_parameter_rms(), optax.scale_by_learning_rate(1e-2))
    ```

    Args:
        min_scale: The least factor, which lets a zero parameter move.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. Only `stack` matters.

    Returns:
        A transformation to put in an `optax.chain`.
    """
    check_range("min_scale", min_scale, 0)
    rule = LeafRule(
        "scale_by_parameter_rms",
        _step,
        lambda count: as_float(min_scale),
        axes=axes,
        needs_params=True,
        notes=lambda leaf: {"least_scale": min_scale},
    )
    return from_rule(rule)


def _step(update: Gradient, param: jax.Array, slots: Slots, leaf: Leaf, min_scale: jax.Array) -> Stepped:
    size = parameter_scale(param, min_scale, leaf.layout.within_layer)
    return scale(update.value, spread(size, leaf.layout.stack, leaf.layout.axes)), slots
