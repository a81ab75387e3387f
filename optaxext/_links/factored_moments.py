"""Factored second moments: their state, their decay, and the stage that divides by their root."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxext._math.moments import normalize
from optaxext._math.reads import Gradient
from optaxext._math.safe import above_zero
from optaxext._math.statistics import Normalizer
from optaxext._protocol.descriptions import describes
from optaxext._protocol.driver import from_rule
from optaxext._protocol.rule import Leaf, LeafRule, Slots, Stepped, StoredArray
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.checks import check_count, check_range, is_traced
from optaxext._tree.dtypes import Scalar, as_float, statistics_dtype


@describes(mirrors=("rows", "cols", "full"), first={"*": 0})
class FactoredMomentsState(NamedTuple):
    """Second moments by parameter path. A leaf is in `rows` and `cols`, or in `full`."""

    count: jax.Array  # type: ignore[assignment]
    rows: dict[str, jax.Array]
    cols: dict[str, jax.Array]
    full: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Decay:
    """How fast the second moments forget: b = min(max_decay, 1 - max(t - offset, 1) ** -rate).

    With `b2`, b is Adam's decay with its bias correction folded in: b2 (1 - b2^(t-1)) / (1 - b2^t).
    """

    rate: Scalar = 0.8
    offset: int = 0
    max_decay: Scalar = 1.0
    b2: Scalar | None = None

    def mix(self, step: jax.Array) -> jax.Array:
        """1 - b, the new gradient's share."""
        offset = jnp.asarray(self.offset, step.dtype)
        # Integers tell late steps apart, but subtracting a negative offset from one could overflow.
        since = as_float(step - jnp.maximum(offset, 0)) - as_float(jnp.minimum(offset, 0))
        t = jnp.maximum(since + 1, 1)
        if self.b2 is None:
            mix = t ** -as_float(self.rate)
        else:
            # float32 holds 1 - b2 far better than it holds a b2 near 1.
            share = as_float(1 - self.b2)
            mix = jnp.minimum(1, -share / jnp.expm1(t * jnp.log1p(-share)))
        return jnp.maximum(1 - as_float(self.max_decay), mix)

    def first_moment(self, zeros: jax.Array) -> jax.Array:
        """A moment of exactly 0 takes its first gradient whole. After a negative offset, it must not."""
        if not is_traced(self.offset) and int(self.offset) >= 0:
            return zeros
        return jnp.where(self.offset < 0, above_zero(zeros), zeros)


def checked_decay(decay_rate: Scalar, decay_offset: int, max_decay: Scalar, b2: Scalar | None = None) -> Decay:
    hint = "PyTorch-style recipes write it negative: pass 0.8, or use presets.transformers."
    check_range("decay_rate", decay_rate, 0, 1, ends="(]", hint=hint)
    check_count("decay_offset", decay_offset, hint="Pass the step at which the decay starts again, or 0.")
    check_range("max_decay", max_decay, 0, 1, ends="(]")
    if b2 is not None:
        check_decay("b2", b2)
        if not is_traced(decay_rate) and not math.isclose(decay_rate, Decay().rate, rel_tol=1e-2):
            raise ValueError(f"b2 takes the place of decay_rate, but decay_rate={decay_rate} is given too. Pass one.")
    return Decay(decay_rate, decay_offset, max_decay, b2)


def check_decay(name: str, value: Scalar) -> None:
    check_range(name, value, 0, 1, hint="Pass a decay such as 0.99, or half_life(steps).")


def moment_slots(leaf: Leaf, decay: Decay) -> dict[str, StoredArray]:
    layout = leaf.layout
    kept = {"rows": layout.row_axes, "cols": layout.col_axes} if layout.factored else {"full": layout.axes}
    return {name: StoredArray(axes, first=decay.first_moment) for name, axes in kept.items()}


def divide_by_moments(
    grad: Gradient, slots: Mapping[str, jax.Array], leaf: Leaf, numbers: Normalizer, gain: Scalar, backend: str = "xla"
) -> Stepped:
    """`gain` times the gradient over the root of its moments, and the slots of the new moments."""
    names = ("rows", "cols") if leaf.layout.factored else ("full",)
    dtype = slots[names[0]].dtype
    if statistics_dtype(grad.array) != dtype:
        grad = Gradient(grad.value.astype(np.result_type(dtype, 1j) if jnp.iscomplexobj(grad.array) else dtype))
    numbers = jax.tree.map(lambda number: jnp.asarray(number, dtype), numbers)
    old = tuple(slots[name] for name in names)
    update, new = normalize(grad, old, numbers, jnp.asarray(gain, dtype), leaf.layout, backend)
    return update, dict(zip(names, new, strict=True))


def scale_by_factored_moments(
    *,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    max_decay: Scalar = 1.0,
    b2: Scalar | None = None,
    eps: Scalar = 1e-30,
    axes: AxesRules = DEFAULT_AXES,
) -> optax.GradientTransformationExtraArgs:
    """Divides each gradient by the root of its factored second moment: g / sqrt(R C / mean(R)).

    This is the first stage of `adafactor` (Shazeer and Stern, 2018).

    ```python
    import optax, optaxext as ox

    tx = optax.chain(ox.scale_by_factored_moments(), ox.clip_by_rms(), optax.scale_by_learning_rate(1e-3))
    ```

    Args:
        decay_rate: With t = step + 1, the moments decay by 1 - t ** -decay_rate.
        decay_offset: The step at which that decay starts again, for fine-tuning.
        max_decay: An upper bound on the decay.
        b2: A constant decay, as Adam's, in place of `decay_rate`.
        eps: Added to every squared gradient.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`.

    Returns:
        A transformation to put in an `optax.chain`.
    """
    decay = checked_decay(decay_rate, decay_offset, max_decay, b2)
    check_range("eps", eps, 0)
    rule = LeafRule(
        "scale_by_factored_moments",
        _step,
        scalars=lambda count: Normalizer(decay.mix(count), as_float(eps)),
        state=FactoredMomentsState,
        slots=lambda leaf: moment_slots(leaf, decay),
        axes=axes,
        notes=lambda leaf: {"layout": leaf.layout},
    )
    return from_rule(rule)


def _step(grad: Gradient, param: None, slots: Slots, leaf: Leaf, numbers: Normalizer) -> Stepped:
    return divide_by_moments(grad, slots, leaf, numbers, 1.0)
