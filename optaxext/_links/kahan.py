"""Compensated summation of updates into half-precision weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._links.narrow_weights import narrow_dtypes
from optaxext._math.rounding import compensated_step
from optaxext._protocol.inputs import Widening, check_state_shapes, read_inputs
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.dtypes import widen
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import zeros_for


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

    def init(params: optax.Params) -> KahanSummationState:
        leaves = Leaves.of(params)
        narrow = narrow_dtypes(leaves.arrays)
        return KahanSummationState({path: zeros_for(leaves.nodes[path], jnp.float32) for path in narrow})

    def update(
        updates: optax.Updates, state: KahanSummationState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, KahanSummationState]:
        inputs = read_inputs(updates, params)
        weights = inputs.require_params("kahan_summation")
        narrow = narrow_dtypes({path: weights[path] for path in inputs.grads})
        check_state_shapes("kahan_summation", {path: weights[path].shape for path in narrow}, state.compensation)

        steps, compensation = {path: widen(step) for path, step in inputs.grads.items()}, dict(state.compensation)
        for path, dtype in narrow.items():
            wanted, owed = steps[path].astype(jnp.float32), unbox(compensation[path])
            steps[path], owed = compensated_step(widen(weights[path]), wanted, owed, dtype)
            compensation[path] = rebox(compensation[path], owed)
        return inputs.updates(steps), KahanSummationState(compensation)

    return Widening(init, update)
