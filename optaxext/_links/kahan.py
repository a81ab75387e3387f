"""Compensated summation of updates into half-precision weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.reads import Gradient
from optaxext._math.rounding import compensated_step
from optaxext._protocol.descriptions import describes
from optaxext._protocol.rule import Leaf, LeafRule, Slot, Slots, Stepped, from_rule
from optaxext._tree.dtypes import is_half, widen


@describes(mirrors=("compensation",), optional=True, first={"*": 0})
class KahanSummationState(NamedTuple):
    """What each half-precision parameter has yet to receive, by path, in float32."""

    compensation: dict[str, jax.Array]


def kahan_summation() -> optax.GradientTransformationExtraArgs:
    """Carries the part of each update that a half-precision weight cannot take over to the next (Kahan, 1965).

    A bfloat16 weight of 1 ignores any update under about 0.002. With this link last in the chain, the weight stays
    at the nearest number to the sum of all its updates. It keeps one float32 a half-precision weight; the updates of
    wider parameters pass through.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(ox.adafactor(1e-3), ox.kahan_summation())
    ```
    """
    rule = LeafRule(
        "kahan_summation",
        _step,
        scalars=lambda count: None,
        state=KahanSummationState,
        slots=lambda leaf: {"compensation": Slot()} if is_half(leaf) else {},
        needs_params=True,
        needs_whole=lambda leaf: False,
    )
    return from_rule(rule)


def _step(update: Gradient, param: jax.Array, slots: Slots, leaf: Leaf, scalars: None) -> Stepped:
    if not is_half(leaf):
        return update.value, slots
    step, owed = compensated_step(widen(param), update.value.astype(jnp.float32), slots["compensation"], leaf.dtype)
    return step, {"compensation": owed}
