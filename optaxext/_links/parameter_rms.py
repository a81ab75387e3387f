"""Adafactor's relative step size, as a stage."""

import jax
import optax

from optaxext._math.reads import scale, spread
from optaxext._math.step import parameter_scale
from optaxext._protocol.inputs import Inputs, stateless
from optaxext._tree.axes import Axes, AxesRules, check_axes, layout_of, require_rules_match
from optaxext._tree.checks import check_range
from optaxext._tree.dtypes import Scalar, widen
from optaxext._tree.sharding import refuse_split


def scale_by_parameter_rms(
    min_scale: Scalar = 1e-3, *, axes: AxesRules = Axes()
) -> optax.GradientTransformationExtraArgs:
    """Makes each layer's update relative to its size: u max(min_scale, rms(p)).

    A layer is a leaf, or one slice along the `stack` axes of `axes`.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(optax.scale_by_adam(), ox.scale_by_parameter_rms(), optax.scale_by_learning_rate(1e-2))
    ```
    """
    check_range("min_scale", min_scale, 0)
    check_axes(axes)

    def relative(path: str, update: jax.Array, param: jax.Array) -> jax.Array:
        layout = layout_of(axes, path, param)
        return scale(widen(update), spread(parameter_scale(param, min_scale, layout), layout.stack, layout.axes))

    def update(inputs: Inputs) -> dict[str, jax.Array]:
        params = inputs.require_params("scale_by_parameter_rms")
        refuse_split("scale_by_parameter_rms", inputs.grads, params)
        return {path: relative(path, grad, params[path]) for path, grad in inputs.grads.items()}

    return stateless(lambda params: require_rules_match(axes, params), update)
