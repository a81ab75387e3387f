"""A warmup as a chain link, for optimizers whose rate is already fixed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext import schedules
from optaxext._math.reads import Gradient, scale
from optaxext._protocol.descriptions import describes
from optaxext._protocol.driver import from_rule
from optaxext._protocol.rule import Leaf, LeafRule, Slots, Stepped
from optaxext._tree.dtypes import Scalar, as_float


@describes(
    ramps=True,
    metrics=lambda state: {"warmup/factor": state.factor, "warmup/complete": state.complete.astype(jnp.int32)},
    optional=True,
    first={"*": 0},
    restart=("count", "factor", "complete"),
)
class ScaleByWarmupState(NamedTuple):
    """`factor` and `complete` describe the latest update, or step 0 before any."""

    count: jax.Array  # type: ignore[assignment]
    factor: jax.Array
    complete: jax.Array


def scale_by_warmup(
    steps: int, *, start: Scalar | None = None, shape: str | Callable[[jax.Array], Any] = "linear", base: Scalar = 0.01
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by `schedules.warmup(1.0, steps, ...)`. Put it after the optimizer, which would cancel it.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(optax.adamw(1e-3), ox.scale_by_warmup(100, shape="cosine"))
    ```

    Args:
        steps: The length of the ramp.
        start: The factor at step 0. Without it the ramp starts from 0, one step before.
        shape: "linear", "cosine", "exponential", or a function from [0, 1] to [0, 1].
        base: Where the exponential ramp begins, between 0 and 1.

    Returns:
        A transformation to put in an `optax.chain`.
    """
    ramp = schedules.warmup(1.0, steps, start=start, shape=shape, base=base)

    def state_at(count: jax.Array) -> ScaleByWarmupState:
        done = as_float(count) + (1 if start is None else 0)
        return ScaleByWarmupState(count, as_float(ramp(count)), done >= as_float(steps))

    return from_rule(LeafRule("scale_by_warmup", _step, state_at, ScaleByWarmupState, needs_whole=lambda leaf: False))


def _step(update: Gradient, param: None, slots: Slots, leaf: Leaf, scalars: ScaleByWarmupState) -> Stepped:
    return scale(update.value, scalars.factor), slots
