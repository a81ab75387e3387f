"""One Adafactor step on one leaf."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._math import safe
from optaxext._math.moments import Moments, Normalizer, normalize
from optaxext._math.reads import mean_square, scale, spread
from optaxext._tree.dtypes import Scalar, statistics_dtype, widen
from optaxext._tree.layout import Layout


class Numbers(NamedTuple):
    """The scalars of one step, shared by all leaves. None turns a feature off."""

    mix: Scalar
    eps: Scalar
    rate: Scalar = 1.0
    floor: Scalar | None = None
    threshold: Scalar | None = None
    min_scale: Scalar | None = None
    momentum: Scalar | None = None
    weight_decay: Scalar | None = None


@dataclasses.dataclass(frozen=True)
class Variant:
    """The choices that change the program, not just its numbers."""

    momentum_before_rate: bool = False
    # What multiplies the weight decay: the rate, the rate times the parameter scale, or nothing.
    decay_scaled_by: Literal["rate", "step_size", "nothing"] = "rate"
    backend: str = "xla"
    maximize: bool = False


# Jitted so that leaves of one shape are traced and lowered once. XLA inlines the call.
@functools.partial(jax.jit, static_argnames=("layout", "variant"))
def adafactor_step(
    grad: jax.Array,
    param: jax.Array | None,
    moments: Moments,
    velocity: jax.Array | None,
    numbers: Numbers,
    *,
    layout: Layout,
    variant: Variant,
) -> tuple[jax.Array, Moments, jax.Array | None]:
    """The update to add to `param`, the new moments and the new velocity."""
    dtype = moments[0].dtype
    if statistics_dtype(grad) != dtype:
        grad = grad.astype(np.result_type(dtype, 1j) if jnp.iscomplexobj(grad) else dtype)
    cast = jax.tree.map(lambda number: jnp.asarray(number, dtype), numbers)
    normalizer = Normalizer(cast.mix, cast.eps, cast.floor, cast.threshold)

    step_size = cast.rate
    if param is not None and cast.min_scale is not None:
        step_size = step_size * parameter_scale(param, cast.min_scale, layout).astype(dtype)

    descent = -step_size if variant.maximize else step_size
    if velocity is None:
        update, moments = normalize(grad, moments, normalizer, -descent, layout, variant.backend)
    else:
        one = jnp.ones((), dtype)
        before, after = (one, descent) if variant.momentum_before_rate else (descent, one)
        step, moments = normalize(grad, moments, normalizer, (1 - cast.momentum) * before, layout, variant.backend)
        step = step.astype(np.result_type(dtype, 1j)) if jnp.iscomplexobj(velocity) else step
        step = step + scale(velocity.astype(step.dtype), cast.momentum)
        velocity = step.astype(velocity.dtype)
        # Reading the stored velocity, not the sum, lets XLA overwrite the old one without copying it first.
        update = scale(velocity.astype(step.dtype), spread(-after, layout.stack, layout.axes))

    if param is not None and cast.weight_decay is not None:
        factor = {"rate": cast.rate, "step_size": step_size, "nothing": 1.0}[variant.decay_scaled_by]
        decay = scale(widen(param), spread(cast.weight_decay * factor, layout.stack, layout.axes))
        update = update.astype(decay.dtype) - decay
    return update, moments, velocity


def parameter_scale(param: jax.Array, min_scale: Scalar, layout: Layout) -> jax.Array:
    """max(min_scale, rms(param)) for each layer."""
    squares = mean_square(param, layout.within_layer)
    # The bound applies to the root, since the square of a `min_scale` such as 1e-30 underflows.
    root = jnp.where(squares == 0, 0.0, safe.sqrt(jnp.minimum(squares, jnp.finfo(squares.dtype).max)))
    return jnp.maximum(root, jnp.asarray(min_scale, squares.dtype))
