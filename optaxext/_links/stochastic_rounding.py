"""Unbiased rounding of updates into half-precision weights."""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxext._links.narrow_weights import narrow_dtypes
from optaxext._math.rounding import stochastic_step, stream_key, uniform_noise
from optaxext._protocol.inputs import Widening, read_inputs
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.checks import check_count
from optaxext._tree.dtypes import widen
from optaxext._tree.sharding import refuse_split


class StochasticRoundingState(NamedTuple):
    """The number of updates so far, from which the random bits follow."""

    count: jax.Array  # type: ignore[assignment]


def stochastic_rounding(seed: int = 0) -> optax.GradientTransformationExtraArgs:
    """Rounds each new half-precision weight up or down at random, so that on average it gets its whole update.

    Put it last in the chain. It keeps no state per weight; the updates of wider parameters pass through.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(ox.adafactor(1e-3), ox.stochastic_rounding(seed=0))
    ```

    Args:
        seed: With the step and a parameter's path, it fixes the random bits. Replicas must share it.
    """
    check_count("seed", seed, high=2**32 - 1)
    seed_word = seed.astype(jnp.uint32) if isinstance(seed, jax.Array) else np.uint32(seed)

    def init(params: optax.Params) -> StochasticRoundingState:
        return StochasticRoundingState(jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates, state: StochasticRoundingState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, StochasticRoundingState]:
        inputs = read_inputs(updates, params)
        weights = inputs.require_params("stochastic_rounding")
        narrow = narrow_dtypes({path: weights[path] for path in inputs.grads})
        refuse_split("stochastic_rounding", {path: inputs.grads[path] for path in narrow}, weights)

        count = unbox(state.count)
        step_key = stream_key(seed_word, jnp.asarray(count, jnp.uint32))
        steps = {path: widen(step) for path, step in inputs.grads.items()}
        for path, dtype in narrow.items():
            noise = uniform_noise(stream_key(step_key, np.uint32(zlib.crc32(path.encode()))), weights[path].shape)
            steps[path] = stochastic_step(widen(weights[path]), steps[path].astype(jnp.float32), noise, dtype)
        return inputs.updates(steps), StochasticRoundingState(rebox(state.count, optax.safe_increment(count)))

    return Widening(init, update)
