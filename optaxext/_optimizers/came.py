"""CAME: Adafactor with momentum, which steps further where the momentum and the newest direction agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxext._links.factored_moments import Decay, FactoredMomentsState, check_decay, moment_slots
from optaxext._math import safe
from optaxext._math.moments import divide_by_factors, finite_or_sign, normalize_as_product
from optaxext._math.reads import scale
from optaxext._math.statistics import Normalizer, average
from optaxext._optimizers.momentum import (
    add_to_momentum,
    distances_from_momentum,
    is_short_in_range,
    momentum_dtype,
    momentum_slots,
    rounding_key,
)
from optaxext._optimizers.optimizer import Rounding, Step, lazy_grad, optimizer
from optaxext._optimizers.states import optimizer_state
from optaxext._protocol.descriptions import describe_further
from optaxext._protocol.rule import Leaf, Stepped
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.checks import check_positive, check_range
from optaxext._tree.dtypes import Scalar, as_float


@optimizer_state
class CameState(NamedTuple):
    """A factored leaf has doubt: the factored second moment of its direction's distance from the momentum."""

    moments: FactoredMomentsState
    doubt_rows: dict[str, jax.Array]
    doubt_cols: dict[str, jax.Array]
    momentum: dict[str, jax.Array]
    momentum_codes: dict[str, jax.Array]
    momentum_scales: dict[str, jax.Array]
    learning_rate: jax.Array  # of the latest update, or of step 0


# Its moments and doubts start just above zero.
describe_further(CameState, first={"momentum*": 0, "learning_rate": 0}, factors_small=True)


class _Settings(NamedTuple):
    b1: jax.Array
    moments: Normalizer
    doubt: Normalizer
    key: jax.Array


def came(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: Scalar = 0.9999,
    eps: Sequence[float] = (1e-30, 1e-16),
    clipping_threshold: Scalar | None = 1.0,
    dtype_momentum: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    axes: AxesRules = DEFAULT_AXES,
    rounding: Rounding = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """CAME (Luo et al., 2023, arXiv 2307.02047): Adafactor's direction with momentum, scaled by confidence in it.

    With F(x, b) a moving average of x by rows and by columns, as in `adafactor` but never debiased:

        u = g / sqrt(F(g^2 + eps[0], b2));   u = u / max(1, rms(u) / clipping_threshold)
        m = b1 m + (1 - b1) u
        p = p - lr m / sqrt(F((u - m)^2 + eps[1], b3)) - lr weight_decay p

    A vector steps along m itself. The last average starts at zero, so by default the first step
    has an RMS of about 11 times the rate. Use a warmup. `came-pytorch` factors the last two axes and not the two
    largest, which is `axes=Axes(rows=-2, cols=-1)`.

    ```python
    import optaxext as ox

    tx = ox.came(ox.schedules.warmup_polynomial(2e-4, warmup_steps=500, total_steps=10_000), dtype_momentum="int8")
    ```

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the momentum.
        b2: That of the gradient's second moment.
        b3: That of the doubt, (u - m)^2.
        eps: Added to each squared gradient, and to each doubt.
        clipping_threshold: The largest RMS of a layer's u. None turns clipping off.
        dtype_momentum: A dtype or its name. None means that of the statistics. "int8" takes 1.125 bytes a weight.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in `optax.adamw`.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. As in the paper, every matrix is factored,
            unless you give a `min_size` or `factored=False`.
        rounding: "stochastic" rounds half-precision weights without bias, so that small updates count. None leaves
            that to a later link, such as `kahan_summation`.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    for name, decay in {"b1": b1, "b2": b2, "b3": b3}.items():
        check_decay(name, decay)
    if not (isinstance(eps, list | tuple) or getattr(eps, "ndim", 0) == 1) or len(eps) != 2:
        raise ValueError(f"eps must be a pair, got {eps!r}. Pass (for the squared gradient, for the doubt).")
    check_range("eps[0]", eps[0], 0)
    check_range("eps[1]", eps[1], 0)
    if clipping_threshold is not None:
        check_positive("clipping_threshold", clipping_threshold, hint="Pass None to turn clipping off.")
    stored = momentum_dtype(dtype_momentum)

    def settings(count: jax.Array) -> _Settings:
        threshold = None if clipping_threshold is None else as_float(clipping_threshold)
        moments = Normalizer(as_float(1 - b2), as_float(eps[0]), threshold=threshold)
        return _Settings(as_float(b1), moments, Normalizer(as_float(1 - b3), as_float(eps[1])), rounding_key(count))

    def slots(leaf: Leaf) -> dict[str, Any]:
        # A moment of exactly 0 would take its first value whole, and CAME's do not.
        moments = {name: slot._replace(first=safe.above_zero) for name, slot in moment_slots(leaf, Decay()).items()}
        doubt = {f"doubt_{name}": slot for name, slot in moments.items() if leaf.layout.factored}
        return moments | doubt | momentum_slots(leaf, stored, is_short_in_range(stored))

    return optimizer(
        "came",
        _rule,
        CameState,
        learning_rate,
        slots=slots,
        settings=settings,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        axes=axes,
        rounding=rounding,
    )


def _rule(step: Step[_Settings]) -> Stepped:
    grad, slots, settings, layout = lazy_grad(step), dict(step.slots), step.settings, step.leaf.layout
    names, one = ("rows", "cols") if layout.factored else ("full",), jnp.ones_like(step.learning_rate)

    product, moments = normalize_as_product(grad, tuple(slots[name] for name in names), settings.moments, one, layout)
    direction = finite_or_sign(product.value, grad, settings.moments, one, layout)
    momentum, new = add_to_momentum(scale(direction, 1 - settings.b1), slots, settings.b1, settings.key, layout)
    new.update(zip(names, moments, strict=True))
    if not layout.factored:
        return scale(momentum, -step.learning_rate), new

    by_row, by_column = distances_from_momentum(product, new, layout)
    rows = new["doubt_rows"] = average(slots["doubt_rows"], by_row, settings.doubt)
    cols = new["doubt_cols"] = average(slots["doubt_cols"], by_column, settings.doubt)
    return divide_by_factors(momentum, rows, cols, -step.learning_rate, layout), new
