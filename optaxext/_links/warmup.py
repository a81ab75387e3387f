"""A warmup as a chain link, for optimizers whose rate is already fixed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext import schedules
from optaxext._math.reads import scale
from optaxext._protocol.inputs import Widening, read_inputs
from optaxext._tree.boxes import rebox_tree, unbox
from optaxext._tree.dtypes import Scalar, as_float, widen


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
    """
    ramp = schedules.warmup(1.0, steps, start=start, shape=shape, base=base)

    def state_at(step: jax.Array, count: jax.Array) -> ScaleByWarmupState:
        done = as_float(step) + (1 if start is None else 0)
        return ScaleByWarmupState(count, as_float(ramp(step)), done >= as_float(steps))

    def init(params: optax.Params) -> ScaleByWarmupState:
        step = jnp.zeros((), jnp.int32)
        return state_at(step, step)

    def update(
        updates: optax.Updates, state: ScaleByWarmupState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, ScaleByWarmupState]:
        inputs = read_inputs(updates, params)
        step = unbox(state.count)
        new = state_at(step, optax.safe_increment(step))
        scaled = {path: scale(widen(update), new.factor) for path, update in inputs.grads.items()}
        return inputs.updates(scaled), rebox_tree(state, new)

    return Widening(init, update)
