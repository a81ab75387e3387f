"""Other libraries' Adafactors, under their own argument names and defaults, so that a recipe can be pasted.

All of them run the implementation of `optaxext.adafactor`. Below, t = step + 1, u is the normalized and clipped
gradient, and a rate may be a number or a schedule.

```python
import optaxext as ox

tx = ox.presets.transformers(lr=1e-3, scale_parameter=False, relative_step=False)
```

The presets of PyTorch libraries take two more arguments. `weight_decay_mask`, a selector or a tree of booleans, stands
in for a parameter group without decay. `axes` is as in `adafactor`, except that rows and columns default to the last
two axes; it serves kernels that Flax lays out otherwise than PyTorch, and stacked layers.
"""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from optax import GradientTransformationExtraArgs, Params, ScalarOrSchedule

from optaxext import schedules
from optaxext._optimizers.adafactor import AdafactorState, Recipe, Variant, from_recipe
from optaxext._optimizers.momentum import check_momentum, momentum_dtype
from optaxext._optimizers.optimizer import is_off
from optaxext._optimizers.preset_options import (
    check_flags,
    eps_pair,
    given_or_relative,
    optax_decay,
    product,
    pytorch_decay,
)
from optaxext._protocol.inputs import value_at
from optaxext._tree.axes import DEFAULT_AXES, Axes, AxesRules
from optaxext._tree.checks import (
    check_count,
    check_flag,
    check_positive,
    check_range,
    check_rate,
    is_traced,
)
from optaxext._tree.dtypes import Scalar, as_float
from optaxext._tree.factors import default_factoring, optax_factoring
from optaxext._tree.paths import Leaves, quote_paths

__all__ = ["big_vision", "bit_transformer", "optax", "torch", "transformers"]

# Under this least parameter scale, a zero parameter needs a thousand steps at the full relative rate to reach 0.01.
_STUCK_SCALE = 1e-6


def optax(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: DTypeLike | None = "float32",
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Any = None,
) -> GradientTransformationExtraArgs:
    """`optax.adafactor`. No rate means a rate of 1, and `weight_decay_rate` is not multiplied by the rate.

    A positive `decay_offset` on fresh state is finite here, and NaN in Optax.

    ```python
    import optaxext as ox

    tx = ox.presets.optax(1e-2, weight_decay_rate=1e-4)
    ```

    Args:
        learning_rate: A number or a schedule.
        min_dim_size_to_factor: The size that a leaf's two largest axes must reach to be factored.
        decay_rate: The second moments decay by 1 - t ** -decay_rate.
        decay_offset: The step at which that decay starts again, for fine-tuning.
        multiply_by_parameter_scale: Whether steps are relative to the RMS of their leaf.
        clipping_threshold: The largest RMS of a leaf's normalized gradient. None turns clipping off.
        momentum: The decay of a moving average of the steps. None keeps no such state.
        dtype_momentum: How that average is stored.
        weight_decay_rate: The share of each weight that a step removes.
        eps: Added to every squared gradient.
        factored: False keeps full second moments.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    rate = 1.0 if learning_rate is None else learning_rate
    check_rate("learning_rate", rate)
    check_count("min_dim_size_to_factor", min_dim_size_to_factor)
    check_flag("multiply_by_parameter_scale", multiply_by_parameter_scale)
    if clipping_threshold is not None:
        check_positive("clipping_threshold", clipping_threshold, hint="Pass None to turn clipping off.")
    check_momentum("momentum", momentum)
    if weight_decay_rate is not None:
        check_rate("weight_decay_rate", weight_decay_rate)
    check_range("eps", eps, 0)
    recipe = Recipe(
        learning_rate=rate,
        decay=optax_decay(decay_rate, decay_offset),
        eps=eps,
        clipping_threshold=clipping_threshold,
        min_parameter_scale=1e-3 if multiply_by_parameter_scale else None,
        momentum=momentum,
        dtype_momentum=momentum_dtype(dtype_momentum),
        weight_decay=weight_decay_rate,
        weight_decay_mask=weight_decay_mask,
        axes=Axes(min_size=min_dim_size_to_factor, factored=factored),
        variant=Variant(decay_scaled_by="nothing"),
    )
    return _warning_of_ties(from_recipe(recipe))


def transformers(
    lr: ScalarOrSchedule | None = None,
    eps: Sequence[Scalar] = (1e-30, 1e-3),
    clip_threshold: Scalar = 1.0,
    decay_rate: Scalar = -0.8,
    beta1: Scalar | None = None,
    weight_decay: Scalar = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
    *,
    weight_decay_mask: Any = None,
    axes: AxesRules = DEFAULT_AXES,
) -> GradientTransformationExtraArgs:
    """Hugging Face's and fairseq's `Adafactor`: p = p - EMA(r u) - r weight_decay p.

    r is `lr`, or with `relative_step` min(1e-6 t if warmup_init else 1e-2, t^-1/2). With `scale_parameter` it is
    multiplied by max(eps[1], rms(p)). eps[0] is added to the squared gradient.

    ```python
    import optaxext as ox

    tx = ox.presets.transformers(1e-3, scale_parameter=False, relative_step=False)  # optim="adafactor"
    ```

    Args:
        lr: A number or a schedule. It needs `relative_step=False`.
        eps: What is added to the squared gradient, and the least parameter scale.
        clip_threshold: The largest RMS of a leaf's normalized gradient.
        decay_rate: The second moments decay by 1 - t ** decay_rate.
        beta1: The decay of the EMA. None keeps no momentum.
        weight_decay: It is multiplied by r.
        scale_parameter: Whether steps are relative to the RMS of their leaf.
        relative_step: Whether the rate is Adafactor's own, in place of `lr`.
        warmup_init: Whether that rate warms up.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: As in `adafactor`, but rows and columns default to the last two axes.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    check_flags(scale_parameter=scale_parameter, relative_step=relative_step, warmup_init=warmup_init)
    if lr is not None and relative_step:
        raise ValueError(f"lr={lr!r} cannot be combined with relative_step=True. Pass relative_step=False, or no lr.")
    if warmup_init and not relative_step:
        raise ValueError("warmup_init=True needs relative_step=True. To warm up your own lr, use schedules.warmup.")
    squares_eps, min_scale = eps_pair(eps)
    check_range("eps[0]", squares_eps, 0)
    check_positive("clip_threshold", clip_threshold, hint="Pass the largest RMS to allow, such as 1.0.")
    check_momentum("beta1", beta1)
    check_range("weight_decay", weight_decay, 0)
    recipe = Recipe(
        learning_rate=given_or_relative(lr, "relative_step", relative_step, warmup_init),
        decay=pytorch_decay("decay_rate", decay_rate),
        eps=squares_eps,
        clipping_threshold=clip_threshold,
        min_parameter_scale=min_scale if scale_parameter else None,
        momentum=beta1,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        axes=axes,
        factors_last_two=True,
        variant=Variant(decay_scaled_by="step_size"),
    )
    return from_recipe(recipe)


def torch(
    lr: ScalarOrSchedule = 1e-2,
    beta2_decay: Scalar = -0.8,
    eps: Sequence[Scalar | None] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    weight_decay_mask: Any = None,
    axes: AxesRules = DEFAULT_AXES,
) -> GradientTransformationExtraArgs:
    """`torch.optim.Adafactor`: p = p - min(lr, t^-1/2) max(eps[1], rms(p)) u - lr weight_decay p.

    eps[0] is a floor under the mean of the row factor and under the root of the second moment; None means the
    epsilon of the statistics' dtype. `d` is the clipping threshold. The floor shrinks the steps of matrices whose
    gradients are under about 3e-4.

    ```python
    import optaxext as ox

    tx = ox.presets.torch(lr=1e-2, weight_decay=0.1)
    ```

    Args:
        lr: A number or a schedule.
        beta2_decay: The second moments decay by 1 - t ** beta2_decay.
        eps: The floor, and the least parameter scale.
        d: The largest RMS of a leaf's normalized gradient. At least 1.
        weight_decay: It is multiplied by `lr`.
        foreach: Ignored.
        maximize: Whether to step up the gradient.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: As in `adafactor`, but rows and columns default to the last two axes.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    check_rate("lr", lr)
    floor, min_scale = eps_pair(eps)
    if floor is not None:
        check_range("eps[0]", floor, 0)
    check_range("d", d, 1, hint="PyTorch allows no lower clipping threshold; adafactor does.")
    check_range("weight_decay", weight_decay, 0)
    check_flags(foreach=False if foreach is None else foreach, maximize=maximize)
    recipe = Recipe(
        learning_rate=lambda step: jnp.minimum(value_at(lr, step), jax.lax.rsqrt(as_float(step) + 1)),
        decay=pytorch_decay("beta2_decay", beta2_decay),
        eps=0.0,
        floor="machine" if floor is None else floor,
        clipping_threshold=d,
        min_parameter_scale=min_scale,
        weight_decay=None if is_off(weight_decay) else product(weight_decay, lr),
        weight_decay_mask=weight_decay_mask,
        axes=axes,
        factors_last_two=True,
        variant=Variant(decay_scaled_by="nothing", maximize=bool(maximize)),
    )
    return from_recipe(recipe)


def big_vision(
    learning_rate: ScalarOrSchedule | None = None,
    *,
    min_dim_size_to_factor: int = 32,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    beta2_cap: Scalar = 0.999,
    clipping_threshold: Scalar | None = None,
    momentum: Scalar | None = 0.9,
    dtype_momentum: DTypeLike | None = "bfloat16",
    eps: Scalar = 1e-30,
    wd: Scalar | None = None,
    schedule: ScalarOrSchedule = 1.0,
    weight_decay_mask: Any = "*/**/kernel",
) -> GradientTransformationExtraArgs:
    """big_vision's `scale_by_adafactor` (Zhai et al., 2022): p = p - schedule (learning_rate EMA(u) + wd p).

    `learning_rate`, `wd` and `schedule` are its config's `lr`, `wd` and schedule, which peaks at 1. No rate means
    `schedules.relative_step()`. Only kernels decay by default. A `clipping_threshold` or `momentum` of 0 is off.
    `wd` does not follow a `Group`'s rate, so for `lr_mults` and `wd_mults`, give each group a ready preset with its own
    `schedule`.

    ```python
    import optaxext as ox

    tx = ox.presets.big_vision(8e-4, wd=1e-4, schedule=ox.schedules.inverse_sqrt(1.0, warmup_steps=10_000))
    ```

    Args:
        learning_rate: The peak rate. It may be a schedule only without `wd`.
        min_dim_size_to_factor: The size that a leaf's two largest axes must reach to be factored.
        decay_rate: The second moments decay by 1 - t ** -decay_rate.
        decay_offset: The step at which that decay starts again, for fine-tuning.
        beta2_cap: An upper bound on that decay.
        clipping_threshold: The largest RMS of a leaf's normalized gradient. None turns clipping off.
        momentum: The decay of the EMA.
        dtype_momentum: How the EMA is stored.
        eps: Added to every squared gradient.
        wd: The weight decay, which is not multiplied by `learning_rate`.
        schedule: A number or a schedule, which multiplies both the rate and the decay.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    rate = schedules.relative_step() if learning_rate is None else learning_rate
    check_rate("learning_rate", rate)
    check_rate("schedule", schedule)
    check_count("min_dim_size_to_factor", min_dim_size_to_factor)
    check_range("beta2_cap", beta2_cap, 0, 1, ends="[]")
    if clipping_threshold is not None:
        check_range("clipping_threshold", clipping_threshold, 0)
    check_momentum("momentum", momentum)
    check_range("eps", eps, 0)
    if wd is not None:
        check_range("wd", wd, 0)
    if callable(learning_rate) and not is_off(wd):
        raise ValueError(
            f"wd={wd} must follow the schedule but not the rate, so learning_rate cannot be a schedule. "
            "Pass the peak as learning_rate, and a schedule that peaks at 1 as schedule."
        )
    if is_traced(clipping_threshold):
        clipping_threshold = jnp.where(as_float(clipping_threshold) > 0, as_float(clipping_threshold), jnp.inf)
    recipe = Recipe(
        learning_rate=product(rate, schedule),
        decay=optax_decay(decay_rate, decay_offset, beta2_cap),
        eps=eps,
        clipping_threshold=None if is_off(clipping_threshold) else clipping_threshold,
        min_parameter_scale=None,
        # An array of 0 keeps its state: `optax.inject_hyperparams` may change it later.
        momentum=None if isinstance(momentum, numbers.Real) and not momentum else momentum,
        dtype_momentum=momentum_dtype(dtype_momentum),
        weight_decay=None if is_off(wd) else product(wd, schedule),
        weight_decay_mask=None if is_off(wd) else weight_decay_mask,
        axes=Axes(min_size=min_dim_size_to_factor),
        variant=Variant(momentum_before_rate=True, decay_scaled_by="nothing"),
    )
    return _warning_of_ties(from_recipe(recipe))


def bit_transformer(
    lr: ScalarOrSchedule | None = None,
    eps2: Scalar = 1e-30,
    cliping_threshold: Scalar = 1.0,
    decay_rate: Scalar = -0.8,
    beta1: Scalar | None = None,
    weight_decay: Scalar = 0.0,
    scale_parameter: bool = True,
    relative_step_size: bool = True,
    warmup_init: bool = False,
    total_steps: int | None = None,
    warmup_ratio: Scalar = 0.1,
    *,
    weight_decay_mask: Any = None,
    axes: AxesRules = DEFAULT_AXES,
) -> GradientTransformationExtraArgs:
    """BitTransformerLM's `Adafactor`, with its spelling: p = p - r (EMA(u) + weight_decay p).

    With `lr`, r is `lr`, or a one-cycle schedule that peaks there if `total_steps` is over 0. Without, r is
    min(1e-6 t if warmup_init else 1e-2, t^-1/2), times max(eps2, rms(p)) with `scale_parameter`. A parameter that
    starts at zero then barely moves, and `init` warns of it. From three axes on, the source broadcasts wrongly, and
    this follows the formula.

    ```python
    import optaxext as ox

    tx = ox.presets.bit_transformer(lr=1e-3, weight_decay=0.01, total_steps=10_000)
    ```

    Args:
        lr: A number or a schedule.
        eps2: Added to the squared gradient, and the least parameter scale.
        cliping_threshold: The largest RMS of a leaf's normalized gradient.
        decay_rate: The second moments decay by 1 - t ** decay_rate.
        beta1: The decay of the EMA. None keeps no momentum.
        weight_decay: It is multiplied by r.
        scale_parameter: Without `lr`, whether steps are relative to the RMS of their leaf.
        relative_step_size: Whether the rate is Adafactor's own, if there is no `lr`.
        warmup_init: Whether that rate warms up.
        total_steps: The length of the one-cycle schedule. None or 0 keeps the rate constant.
        warmup_ratio: The share of that schedule in which the rate rises.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: As in `adafactor`, but rows and columns default to the last two axes.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    check_flags(scale_parameter=scale_parameter, relative_step_size=relative_step_size, warmup_init=warmup_init)
    check_range("eps2", eps2, 0)
    check_positive("cliping_threshold", cliping_threshold, hint="Pass the largest RMS to allow, such as 1.0.")
    check_momentum("beta1", beta1)
    check_range("weight_decay", weight_decay, 0)
    check_range("warmup_ratio", warmup_ratio, 0, 1, ends="[]", hint="It is a fraction: for 30%, pass 0.3.")
    rate = given_or_relative(lr, "relative_step_size", relative_step_size, warmup_init)
    if total_steps is not None:
        check_count("total_steps", total_steps)
    if total_steps is not None and not is_off(total_steps):
        if callable(lr):
            raise ValueError(f"total_steps={total_steps} makes a schedule, so lr cannot be one. Pass its peak as lr.")
        if lr is not None:
            rate = schedules.one_cycle(lr, total_steps, warmup_fraction=warmup_ratio)
    is_relative = lr is None and scale_parameter
    recipe = Recipe(
        learning_rate=rate,
        decay=pytorch_decay("decay_rate", decay_rate),
        eps=eps2,
        clipping_threshold=cliping_threshold,
        min_parameter_scale=eps2 if is_relative else None,
        momentum=beta1,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        axes=axes,
        factors_last_two=True,
        variant=Variant(momentum_before_rate=True, decay_scaled_by="step_size"),
    )
    tx = from_recipe(recipe)
    return _warning_of_zeros(tx) if is_relative and not is_traced(eps2) and float(eps2) < _STUCK_SCALE else tx


def _warning_of_ties(tx: GradientTransformationExtraArgs) -> GradientTransformationExtraArgs:
    """To follow Optax in a choice that depends on the CPU would make stored state mean something else on another."""

    def init(params: Params) -> AdafactorState:
        state = tx.init(params)
        shapes = {path: leaf.shape for path, leaf in Leaves.of(params).arrays.items() if path in state.moments.rows}
        if tied := [
            path
            for path, shape in shapes.items()
            if set(optax_factoring(shape).reduced) != set(default_factoring(shape).reduced)
        ]:
            warnings.warn(
                f"{quote_paths(tied)}: axes of equal length compete to be factored. This preset takes the last of "
                "them on every machine, and optax.adafactor takes another on this CPU, so their steps differ. To step "
                "exactly as Optax does here, give these parameters a Group with optax.adafactor.",
                stacklevel=2,
            )
        return state

    return GradientTransformationExtraArgs(init, tx.update)


def _warning_of_zeros(tx: GradientTransformationExtraArgs) -> GradientTransformationExtraArgs:
    def init(params: Params) -> AdafactorState:
        leaves = {path: leaf for path, leaf in Leaves.of(params).arrays.items() if leaf.size}
        is_abstract = any(is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves.values())
        with jax.ensure_compile_time_eval():
            zeros = [] if is_abstract else [path for path, leaf in leaves.items() if not jnp.any(leaf)]
        if is_abstract or zeros:
            warnings.warn(
                "Without lr, bit_transformer scales each step by max(eps2, rms(p)), so a zero-initialised parameter "
                f"({quote_paths(zeros) or 'a bias, say'}) barely moves. Pass lr, or scale_parameter=False.",
                stacklevel=2,
            )
        return tx.init(params)

    return GradientTransformationExtraArgs(init, tx.update)
