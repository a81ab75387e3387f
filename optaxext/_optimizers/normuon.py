"""NorMuon: orthogonalised momentum, evened out over the neurons."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optaxext._links.factored_moments import FactoredMomentsState, check_decay, divide_by_moments, moment_slots
from optaxext._math import safe
from optaxext._math.matrices import orthogonalize
from optaxext._math.newton_schulz import COEFFICIENTS, Method
from optaxext._math.reads import Gradient, abs_square, mean_over, scale, spread
from optaxext._math.statistics import Normalizer
from optaxext._optimizers.foreign_names import explaining
from optaxext._optimizers.hidden_layers import OTHERS_DECAY, checked_iterations, matrix_selector, others_normalizer
from optaxext._optimizers.momentum import (
    add_to_momentum,
    check_momentum,
    is_short_in_range,
    momentum_dtype,
    momentum_slots,
    rounding_key,
)
from optaxext._optimizers.optimizer import Rounding, Step, lazy_grad, optimizer
from optaxext._optimizers.states import optimizer_state
from optaxext._protocol.rule import Leaf, Slots, Stepped, StoredArray
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.checks import check_choice, check_flag, float_dtype
from optaxext._tree.dtypes import Scalar, as_float
from optaxext._tree.layout import Layout
from optaxext._tree.selectors import Selector

# That of AdamW's updates. With no momentum a gradient is stepped along once, not many times, and needs an RMS of 1.
_RMS_WITH_MOMENTUM = 0.2
_EPS = 1e-10
# A momentum that gets no gradient is stepped along in full only while its largest entry is above this.
_SPENT_MOMENTUM = 1e-5
# What Optax's AdamW and Muon call our arguments.
_OUR_NAMES = {
    "b1": "momentum",
    "beta": "momentum",
    "mask": "weight_decay_mask",
    "mu_dtype": "dtype_momentum",
    "ns_steps": "iterations",
    "ns_coeffs": "coefficients",
    "muon_weight_dimension_numbers": "axes",
}


@optimizer_state
class NorMuonState(NamedTuple):
    """A matrix has `neurons`, and momentum that is plain, coded or absent. Every other leaf has `moments`."""

    moments: FactoredMomentsState
    neurons: dict[str, jax.Array]
    momentum: dict[str, jax.Array]
    momentum_codes: dict[str, jax.Array]
    momentum_scales: dict[str, jax.Array]
    learning_rate: jax.Array  # of the latest update, or of step 0


class _Settings(NamedTuple):
    """None turns a feature off."""

    momentum: jax.Array | None
    lookahead: jax.Array | None
    neuron_mix: jax.Array  # 1 - b2
    iterations: int | jax.Array
    method: Method
    key: jax.Array
    others: Normalizer


@explaining(_OUR_NAMES)
def normuon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: Scalar | None = 0.95,
    b2: Scalar = 0.95,
    nesterov: bool = True,
    iterations: int = 5,
    matrices: "Selector | None" = None,
    dtype_momentum: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    axes: AxesRules = DEFAULT_AXES,
    coefficients: str = "muon",
    dtype_compute: DTypeLike | None = None,
    rounding: Rounding = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """NorMuon (Li et al., 2025, arXiv 2510.05491) for a whole model: Muon, with a second moment for each neuron.

    For a matrix of shape (inputs, neurons):

        m = momentum m + (1 - momentum) g
        o = Newton-Schulz(momentum m + (1 - momentum) g if nesterov else m)
        v = b2 v + (1 - b2) mean over rows of o^2;   u = o / sqrt(v)
        p = p - s lr u / rms(u) - lr weight_decay p,   where s is 0.2, or 1 if momentum is None

    Every other leaf steps as under `adafactor(lr, multiply_by_parameter_scale=False)`. While a matrix's gradient is
    exactly zero, as an idle expert's is, its step fades with the momentum once all of that is under 1e-5.

    ```python
    import jax.numpy as jnp, optaxext as ox

    params = {"embed": jnp.ones((256, 128)), "up": jnp.ones((128, 512))}
    print(ox.describe(ox.normuon(3e-3, matrices="up", dtype_momentum="int8"), params))
    ```

    Args:
        learning_rate: A number or a schedule. Start from one that suits AdamW.
        momentum: None orthogonalises the gradient itself, keeps one number a neuron, and steps five times as far.
        b2: The decay of each neuron's second moment.
        nesterov: Whether to look ahead along the gradient.
        iterations: Rounds of Newton-Schulz.
        matrices: A selector of the leaves that get the matrix rule, if they have two axes besides their stack. None
            selects the hidden matrices that `infer_axes` found, whose result must then be given as `axes`.
        dtype_momentum: A dtype or its name. None means that of the statistics. "int8" takes 1.125 bytes a weight.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in `optax.adamw`.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. A matrix's `cols` are its neurons.
        coefficients: Those of the rounds: "muon", or "polar_express" (Amsel et al., 2025, arXiv 2505.16932), which
            raises small singular values in fewer rounds.
        dtype_compute: The dtype of the matrix products' operands, or its name: "bfloat16" is faster on a GPU. None
            means that of the statistics, in which sums are kept either way. Complex leaves ignore it.
        rounding: "stochastic" rounds half-precision weights without bias, so that small updates count. None leaves
            that to a later link, such as `kahan_summation`.

    Returns:
        A transformation whose state is a `NorMuonState`.
    """
    check_momentum("momentum", momentum)
    check_decay("b2", b2)
    check_flag("nesterov", nesterov)
    check_choice("coefficients", coefficients, COEFFICIENTS)
    method = Method(coefficients, _compute_dtype(dtype_compute))
    rounds, stored = checked_iterations(iterations), momentum_dtype(dtype_momentum)

    def settings(count: jax.Array) -> _Settings:
        decay = None if momentum is None else as_float(momentum)
        lookahead = decay if nesterov else None
        mix = as_float(1 - b2)
        return _Settings(decay, lookahead, mix, rounds, method, rounding_key(count), others_normalizer(count))

    def slots(leaf: Leaf) -> dict[str, Any]:
        if not leaf.is_matrix:
            return moment_slots(leaf, OTHERS_DECAY)
        own = {} if momentum is None else momentum_slots(leaf, stored, is_short_in_range(stored))
        return own | {"neurons": StoredArray(leaf.layout.col_axes, is_awaited=True)}

    return optimizer(
        "normuon",
        _rule,
        NorMuonState,
        learning_rate,
        slots=slots,
        settings=settings,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        matrices=matrix_selector("normuon", matrices, axes),
        axes=axes,
        rounding=rounding,
    )


def _compute_dtype(value: DTypeLike | None) -> np.dtype | None:
    dtype = None if value is None else float_dtype("dtype_compute", value)
    if dtype is not None and dtype.itemsize < 2:
        raise ValueError(f'dtype_compute needs at least 16 bits, or the rounds diverge. Got {dtype}: pass "bfloat16".')
    return dtype


def _rule(step: Step[_Settings]) -> Stepped:
    grad, slots, settings, gain = lazy_grad(step), dict(step.slots), step.settings, -step.learning_rate
    if not step.leaf.is_matrix:
        return divide_by_moments(grad, slots, step.leaf, settings.others, gain)
    layout, heading = step.leaf.layout, grad.value
    new: Slots = {}
    if settings.momentum is not None:
        increment = scale(heading, 1 - settings.momentum)
        heading, new = add_to_momentum(increment, slots, settings.momentum, settings.key, layout)
        if settings.lookahead is not None:
            heading = scale(heading, settings.lookahead) + increment.astype(heading.dtype)
    largest = safe.above_zero(jnp.max(jnp.abs(heading), layout.rows + layout.cols))
    heading = scale(heading, spread(1 / largest, layout.matrix_axes, layout.axes))
    orthogonal = orthogonalize(heading, layout, settings.iterations, settings.method)
    squares = mean_over(abs_square(orthogonal), layout.rows)
    neurons = slots["neurons"] + settings.neuron_mix * (squares - slots["neurons"])
    by_neuron = 1 / (safe.sqrt(neurons) + _EPS)
    rms = safe.sqrt(mean_over(squares * by_neuron**2, layout.cols, layout.col_axes))
    size = gain if settings.momentum is None else _RMS_WITH_MOMENTUM * gain * _fading(grad, largest, layout)
    by_neuron *= spread(size / (rms + _EPS), layout.matrix_axes, layout.col_axes)
    return scale(orthogonal, spread(by_neuron, layout.col_axes, layout.axes)), new | {"neurons": neurons}


def _fading(grad: Gradient, largest: jax.Array, layout: Layout) -> jax.Array:
    """A step ignores the momentum's size, so one that only decays would be followed until it underflows."""
    is_idle = jnp.all(grad.value == 0, layout.rows + layout.cols)
    return jnp.where(is_idle, jnp.minimum(largest, _SPENT_MOMENTUM) / _SPENT_MOMENTUM, 1)
