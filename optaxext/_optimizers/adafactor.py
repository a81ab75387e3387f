"""Adafactor as one transformation. Its stages are not chained, so that no leaf-sized array lies between them."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optaxext import schedules
from optaxext._links.factored_moments import (
    Decay,
    FactoredMomentsState,
    checked_decay,
    init_moments,
    read_moments,
    write_moments,
)
from optaxext._math.step import Numbers, Variant, adafactor_step
from optaxext._protocol.inputs import Widening, check_state_shapes, read_inputs, value_at
from optaxext._tree.axes import Axes, AxesRules, check_axes
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.checks import (
    check_choice,
    check_flag,
    check_positive,
    check_range,
    check_rate,
    float_dtype,
    is_traced,
)
from optaxext._tree.dtypes import Scalar, as_float, update_dtype
from optaxext._tree.masks import check_mask, decayed_paths, require_mask_fits
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import zeros_for


class AdafactorState(NamedTuple):
    """Momentum is keyed by parameter path. Its two kinds differ by the step size, so each has a field of its own."""

    moments: FactoredMomentsState
    momentum: dict[str, jax.Array]
    momentum_before_rate: dict[str, jax.Array]
    learning_rate: jax.Array  # of the latest update, or of step 0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Checked settings for the one implementation that `adafactor` and every preset share. None turns one off."""

    learning_rate: optax.ScalarOrSchedule
    decay: Decay = dataclasses.field(default_factory=Decay)
    eps: Scalar = 1e-30
    floor: Scalar | Literal["machine"] | None = None  # "machine" is the epsilon of each leaf's statistics
    clipping_threshold: Scalar | None = 1.0
    min_parameter_scale: Scalar | None = 1e-3
    momentum: Scalar | None = None
    dtype_momentum: np.dtype | None = None
    weight_decay: optax.ScalarOrSchedule | None = None
    weight_decay_mask: Any = None
    axes: AxesRules = dataclasses.field(default_factory=Axes)
    variant: Variant = dataclasses.field(default_factory=Variant)


def adafactor(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    max_decay: Scalar = 1.0,
    eps: Scalar = 1e-30,
    clipping_threshold: Scalar | None = 1.0,
    multiply_by_parameter_scale: bool = True,
    min_parameter_scale: Scalar = 1e-3,
    momentum: Scalar | None = None,
    momentum_before_rate: bool = False,
    dtype_momentum: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    axes: AxesRules = Axes(),
    backend: Literal["xla", "pallas"] = "xla",
) -> optax.GradientTransformationExtraArgs:
    """Adafactor (Shazeer and Stern, 2018): adaptive steps from one second moment a row and one a column.

    With t = step + 1:

        b = min(max_decay, 1 - max(t - decay_offset, 1) ** -decay_rate)
        R = b R + (1 - b) mean over columns of (|g|^2 + eps), and C likewise over rows
        u = g / sqrt(R C / mean(R));   u = u / max(1, rms(u) / clipping_threshold)
        p = p - lr max(min_parameter_scale, rms(p)) u - lr weight_decay p

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    params = {"kernel": jnp.ones((256, 128))}
    tx = ox.adafactor(1e-2, weight_decay=0.01)
    updates, state = tx.update(params, tx.init(params), params)
    params = optax.apply_updates(params, updates)
    ```

    Args:
        learning_rate: A number or a schedule. None means `schedules.relative_step()`.
        decay_rate: The exponent in b, in (0, 1].
        decay_offset: The step at which the decay starts again, for fine-tuning.
        max_decay: An upper bound on b.
        eps: Added to every squared gradient.
        clipping_threshold: The largest RMS of a layer's normalized gradient. None turns clipping off.
        multiply_by_parameter_scale: Whether steps are relative to the RMS of their layer.
        min_parameter_scale: The least such RMS, which lets a zero parameter move.
        momentum: The decay of a moving average of the steps, never debiased. None keeps no such state.
        momentum_before_rate: Average u, not lr s u, so that a change of rate acts at once.
        dtype_momentum: A dtype or its name. None means that of the statistics.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in `optax.adamw`.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`.
        backend: "pallas" takes all statistics from one read of the gradient, on TPU and GPU.
    """
    if learning_rate is not None:
        check_rate("learning_rate", learning_rate)
    decay = checked_decay(decay_rate, decay_offset, max_decay)
    check_range("eps", eps, 0)
    if clipping_threshold is not None:
        check_positive("clipping_threshold", clipping_threshold, hint="Pass None to turn clipping off.")
    check_flag("multiply_by_parameter_scale", multiply_by_parameter_scale)
    check_range("min_parameter_scale", min_parameter_scale, 0)
    check_momentum("momentum", momentum)
    check_flag("momentum_before_rate", momentum_before_rate)
    check_rate("weight_decay", weight_decay)
    check_choice("backend", backend, ("xla", "pallas"))
    recipe = Recipe(
        learning_rate=schedules.relative_step() if learning_rate is None else learning_rate,
        decay=decay,
        eps=eps,
        clipping_threshold=clipping_threshold,
        min_parameter_scale=min_parameter_scale if multiply_by_parameter_scale else None,
        momentum=momentum,
        dtype_momentum=None if dtype_momentum is None else float_dtype("dtype_momentum", dtype_momentum),
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        axes=axes,
        variant=Variant(momentum_before_rate=bool(momentum_before_rate), backend=backend),
    )
    return from_recipe(recipe)


def from_recipe(recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """The Adafactor that `recipe` describes."""
    check_axes(recipe.axes)
    check_mask(recipe.weight_decay_mask)
    decays = not is_off(recipe.weight_decay)
    momentum_field = "momentum_before_rate" if recipe.variant.momentum_before_rate else "momentum"

    def init(params: optax.Params) -> AdafactorState:
        leaves = Leaves.of(params)
        require_mask_fits(recipe.weight_decay_mask, leaves)
        first_rate = jnp.copy(value_at(recipe.learning_rate, jnp.zeros((), jnp.int32)))
        state = AdafactorState(init_moments(leaves, recipe.axes, recipe.decay), {}, {}, first_rate)
        return _with_field(state, momentum_field, _init_momentum(recipe, leaves))

    def update(
        updates: optax.Updates, state: AdafactorState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, AdafactorState]:
        inputs = read_inputs(updates, params)
        needs_params = decays or recipe.min_parameter_scale is not None
        weights = inputs.require_params("adafactor") if needs_params else {}
        decayed = decayed_paths(recipe.weight_decay_mask, inputs.param_leaves) if decays and inputs.param_leaves else ()
        leaves = read_moments("adafactor", state.moments, inputs, recipe.axes)
        momentum = dict(getattr(state, momentum_field))
        if recipe.momentum is not None:
            check_state_shapes("adafactor", {path: inputs.grads[path].shape for path in leaves}, momentum)

        numbers = _numbers_at(recipe, unbox(state.moments.count))
        steps, moments = {}, {}
        for path, (layout, old) in leaves.items():
            own = numbers if path in decayed else numbers._replace(weight_decay=None)
            if isinstance(recipe.floor, str):
                own = own._replace(floor=float(jnp.finfo(old[0].dtype).eps))
            velocity = None if recipe.momentum is None else unbox(momentum[path])
            steps[path], moments[path], velocity = adafactor_step(
                inputs.grads[path], weights.get(path), old, velocity, own, layout=layout, variant=recipe.variant
            )
            if velocity is not None:
                momentum[path] = rebox(momentum[path], velocity)
        rate = rebox(state.learning_rate, jnp.array(numbers.rate, unbox(state.learning_rate).dtype))
        state = state._replace(moments=write_moments(state.moments, moments), learning_rate=rate)
        return inputs.updates(steps), _with_field(state, momentum_field, momentum)

    return Widening(init, update)


def _with_field(state: AdafactorState, name: str, value: Any) -> AdafactorState:
    return state._replace(**{name: value})


def _init_momentum(recipe: Recipe, params: Leaves) -> dict[str, jax.Array]:
    def dtype_for(param: jax.Array) -> np.dtype:
        # A real dtype would drop the imaginary part.
        is_free = recipe.dtype_momentum is None or jnp.issubdtype(param.dtype, jnp.complexfloating)
        return update_dtype(param) if is_free else jnp.dtype(recipe.dtype_momentum)

    if recipe.momentum is None:
        return {}
    return {path: zeros_for(params.nodes[path], dtype_for(leaf)) for path, leaf in params.arrays.items() if leaf.size}


def _numbers_at(recipe: Recipe, step: jax.Array) -> Numbers:
    def fixed(value: Any) -> jax.Array | None:
        return None if value is None or isinstance(value, str) else as_float(value)

    return Numbers(
        mix=recipe.decay.mix(step),
        eps=as_float(recipe.eps),
        rate=value_at(recipe.learning_rate, step),
        floor=fixed(recipe.floor),
        threshold=fixed(recipe.clipping_threshold),
        min_scale=fixed(recipe.min_parameter_scale),
        momentum=fixed(recipe.momentum),
        weight_decay=None if recipe.weight_decay is None else value_at(recipe.weight_decay, step),
    )


def check_momentum(name: str, value: Scalar | None) -> None:
    if value is not None:
        check_range(name, value, 0, 1, hint="Pass a decay such as 0.9, or None for no momentum.")


def is_off(setting: Any) -> bool:
    """Whether `setting` is None, or known to be 0."""
    return setting is None or not (callable(setting) or is_traced(setting) or float(setting))
