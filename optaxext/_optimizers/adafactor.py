"""Adafactor as one transformation. Its stages are not chained, so that no leaf-sized array lies between them."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optaxext import schedules
from optaxext._links.factored_moments import Decay, FactoredMomentsState, checked_decay, divide_by_moments, moment_slots
from optaxext._math.norms import parameter_scale_and_is_zero
from optaxext._math.reads import scale, spread
from optaxext._math.statistics import Normalizer
from optaxext._optimizers import zero_start
from optaxext._optimizers.momentum import add_to_momentum, check_momentum, momentum_dtype, momentum_slots, rounding_key
from optaxext._optimizers.optimizer import DecayingAt, Rounding, Step, lazy_grad, optimizer, stored_param
from optaxext._optimizers.preset_options import last_two
from optaxext._optimizers.states import optimizer_state
from optaxext._protocol.inputs import value_at
from optaxext._protocol.notes import note
from optaxext._protocol.rule import Leaf, smaller_side
from optaxext._tree.axes import DEFAULT_AXES, AxesRules, rule_for
from optaxext._tree.checks import (
    check_choice,
    check_flag,
    check_positive,
    check_range,
    check_rate,
)
from optaxext._tree.dtypes import Scalar
from optaxext._tree.paths import Leaves


@optimizer_state
class AdafactorState(NamedTuple):
    """Momentum is keyed by parameter path. Its two kinds differ by the step size, so each has a field of its own."""

    moments: FactoredMomentsState
    momentum: dict[str, jax.Array]
    momentum_before_rate: dict[str, jax.Array]
    learning_rate: jax.Array  # of the latest update, or of step 0


@optimizer_state
class Int8AdafactorState(NamedTuple):
    """With `dtype_momentum="int8"`. Only complex leaves have momentum that is not coded."""

    moments: FactoredMomentsState
    momentum: dict[str, jax.Array]
    momentum_before_rate: dict[str, jax.Array]
    momentum_codes: dict[str, jax.Array]
    momentum_before_rate_codes: dict[str, jax.Array]
    momentum_scales: dict[str, jax.Array]
    learning_rate: jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Variant:
    """The choices that change the program, not just its numbers."""

    momentum_before_rate: bool = False
    # What multiplies the weight decay: the rate, the rate times the parameter scale, or nothing.
    decay_scaled_by: Literal["rate", "step_size", "nothing"] = "rate"
    backend: str = "xla"
    maximize: bool = False
    lifts_zero_matrices: bool = False  # see `zero_start`

    @property
    def momentum_slot(self) -> str:
        return "momentum_before_rate" if self.momentum_before_rate else "momentum"


class _Settings(NamedTuple):
    """None turns a feature off."""

    normalizer: Normalizer
    has_machine_floor: bool
    min_scale: jax.Array | None
    momentum: jax.Array | None
    key: jax.Array | None
    variant: Variant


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
    axes: AxesRules = DEFAULT_AXES
    factors_last_two: bool = False  # where `axes` names no rows and columns, as PyTorch does
    variant: Variant = dataclasses.field(default_factory=Variant)
    rounding: Rounding = None


def adafactor(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    max_decay: Scalar = 1.0,
    b2: Scalar | None = None,
    eps: Scalar = 1e-30,
    clipping_threshold: Scalar | None = 1.0,
    multiply_by_parameter_scale: bool = True,
    min_parameter_scale: Scalar = 1e-3,
    momentum: Scalar | None = None,
    momentum_before_rate: bool = False,
    dtype_momentum: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    axes: AxesRules = DEFAULT_AXES,
    backend: Literal["xla", "pallas"] = "xla",
    rounding: Rounding = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """Adafactor (Shazeer and Stern, 2018): adaptive steps from one second moment a row and one a column.

    With t = step + 1:

        b = min(max_decay, 1 - max(t - decay_offset, 1) ** -decay_rate)
        R = b R + (1 - b) mean over columns of (|g|^2 + eps), and C likewise over rows
        u = g / sqrt(R C / mean(R));   u = u / max(1, rms(u) / clipping_threshold)
        p = p - lr max(min_parameter_scale, rms(p)) u - lr weight_decay p

    With `backend="pallas"`, a leaf falls back to XLA unless it has all of these:

    - A float32 or bfloat16 gradient, factored over its last two axes, both at least 128 long.
    - Rows of at most 16,384 on a GPU, or 65,536 on a TPU (84,224 in bfloat16). A TPU may read by columns instead.
    - A program on one device, or a `shard_map` over every mesh axis, because the compiler cannot partition a kernel.
    - No derivative, no export for `cuda`, and no `vmap` except over the gradients' first axis, the rate or the clip.

    `describe` cannot see a `vmap`, `shard_map` or export around `update`. A function exported for one TPU gathers its
    arguments if it is later called sharded. XLA may copy a gradient for a kernel after `optax.clip_by_global_norm`, so
    use `clip_globally`. A TPU may also copy a stack whose matrices do not fill its 8 x 128 tiles.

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
        b2: A constant decay in place of `decay_rate`, as Adam's: b = b2 (1 - b2^(t-1)) / (1 - b2^t). See `half_life`.
        eps: Added to every squared gradient.
        clipping_threshold: The largest RMS of a layer's normalized gradient. None turns clipping off.
        multiply_by_parameter_scale: Whether steps are relative to the RMS of their layer.
        min_parameter_scale: The least such RMS, which lets a zero bias move. A matrix that starts at zero, as half of
            a LoRA pair does, counts as at least min(1, 4 / sqrt(its smaller side)) from then on.
        momentum: The decay of a moving average of the steps, never debiased. None keeps no such state.
        momentum_before_rate: Average u, not lr s u, so that a change of rate acts at once.
        dtype_momentum: A dtype or its name. None means that of the statistics. "int8" takes 1.125 bytes a weight.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in `optax.adamw`.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`.
        backend: "pallas" takes all statistics from one read of the gradient, on TPU and GPU.
        rounding: "stochastic" rounds half-precision weights without bias, so that small updates count. None leaves
            that to a later link, such as `kahan_summation`.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    if learning_rate is not None:
        check_rate("learning_rate", learning_rate)
    decay = checked_decay(decay_rate, decay_offset, max_decay, b2)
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
        dtype_momentum=momentum_dtype(dtype_momentum),
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        axes=axes,
        rounding=rounding,
        variant=Variant(momentum_before_rate=bool(momentum_before_rate), backend=backend, lifts_zero_matrices=True),
    )
    return from_recipe(recipe)


def from_recipe(recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """The Adafactor that `recipe` describes."""
    stored = None if recipe.momentum is None else recipe.dtype_momentum
    is_coded, is_one_byte = stored == jnp.int8, stored is not None and stored.itemsize == 1

    def settings(count: jax.Array) -> _Settings:
        def at(setting: Any) -> Any:
            return None if setting is None or isinstance(setting, str) else value_at(setting, count)

        normalizer = Normalizer(
            recipe.decay.mix(count), *map(at, (recipe.eps, recipe.floor, recipe.clipping_threshold))
        )
        key = rounding_key(count) if is_one_byte else None
        min_scale, momentum = at(recipe.min_parameter_scale), at(recipe.momentum)
        return _Settings(normalizer, isinstance(recipe.floor, str), min_scale, momentum, key, recipe.variant)

    def slots(leaf: Leaf) -> dict[str, Any]:
        momentum = momentum_slots(leaf, stored, is_coded, recipe.variant.momentum_slot)
        return moment_slots(leaf, recipe.decay) | ({} if recipe.momentum is None else momentum)

    tx = optimizer(
        "adafactor",
        _rule,
        Int8AdafactorState if is_coded else AdafactorState,
        recipe.learning_rate,
        slots=slots,
        settings=settings,
        weight_decay=0.0 if recipe.weight_decay is None else recipe.weight_decay,
        weight_decay_mask=recipe.weight_decay_mask,
        axes=last_two(recipe.axes) if recipe.factors_last_two else recipe.axes,
        rounding=recipe.rounding,
    )

    def init(params: optax.Params) -> Any:
        paths = Leaves.of(params).arrays
        note("backend", dict.fromkeys(paths, recipe.variant.backend))
        if not recipe.variant.lifts_zero_matrices:
            note("least_scale", dict.fromkeys(paths, recipe.min_parameter_scale))
        state = tx.init(params)
        # Filling in a preset's rows and columns must not make the default pass for the user's word.
        note(
            "axes",
            {path: DEFAULT_AXES for path, leaf in paths.items() if rule_for(recipe.axes, path, leaf) is DEFAULT_AXES},
        )
        return state

    return optax.GradientTransformationExtraArgs(init, tx.update)


def _rule(step: Step[_Settings]) -> Any:
    grad, slots, leaf, layout = lazy_grad(step), dict(step.slots), step.leaf, step.leaf.layout
    rate = step.learning_rate
    numbers, has_machine_floor, min_scale, momentum, key, variant = step.settings
    if has_machine_floor:
        numbers = numbers._replace(floor=jnp.asarray(jnp.finfo(rate.dtype).eps))
    size = rate
    if min_scale is not None:
        rms, is_zero = parameter_scale_and_is_zero(stored_param(step), min_scale, layout.within_layer)
        if variant.lifts_zero_matrices and smaller_side(leaf) > 1:
            was_zero = zero_start.has_been_zero(slots, leaf) | is_zero
            numbers = numbers._replace(sign=jnp.where(was_zero, -1, 1))
            rms = jnp.where(was_zero, jnp.maximum(rms, zero_start.least_scale(leaf)), rms)
        size = rate * rms
    descent = size if variant.maximize else -size
    if momentum is None:
        update, new = divide_by_moments(grad, slots, leaf, numbers, descent, variant.backend)
    else:
        name, one = variant.momentum_slot, jnp.ones_like(rate)
        # A float8 with no scale holds u, whose RMS is near 1, but is too short in range for a step.
        is_float8 = name in slots and slots[name].dtype.itemsize == 1
        before, after = (one, descent) if variant.momentum_before_rate or is_float8 else (-descent, -one)
        increment, new = divide_by_moments(grad, slots, leaf, numbers, (1 - momentum) * before, variant.backend)
        velocity, kept = add_to_momentum(increment, slots, momentum, key, layout, name)
        update, new = scale(velocity, spread(after, layout.stack, layout.axes)), new | kept
    decay_rate = {"rate": rate, "step_size": size, "nothing": jnp.ones_like(rate)}[variant.decay_scaled_by]
    return DecayingAt(update, new, spread(decay_rate, layout.stack, layout.axes))
