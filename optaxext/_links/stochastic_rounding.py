"""Unbiased rounding of updates into half-precision weights."""

import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxext._math.reads import Gradient
from optaxext._math.rounding import next_count, stochastic_step, stream_key, uniform_noise
from optaxext._protocol.descriptions import describes
from optaxext._protocol.driver import from_rule
from optaxext._protocol.rule import Leaf, LeafRule, Slots, Stepped
from optaxext._tree.checks import check_count
from optaxext._tree.dtypes import is_half, widen


@describes(rounds=True, optional=True, first={"*": 0})
class StochasticRoundingState(NamedTuple):
    """The number of updates so far, from which the random bits follow."""

    count: jax.Array  # type: ignore[assignment]


def stochastic_rounding(seed: int = 0) -> optax.GradientTransformationExtraArgs:
    """Rounds each new half-precision weight up or down at random, so that on average it gets its whole update.

    Our optimizers do this by themselves. For any other, put it last in the chain. It keeps no state per weight;
    the updates of wider parameters pass through.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(optax.sgd(1e-3), ox.stochastic_rounding(seed=0))
    ```

    Args:
        seed: With the step and a parameter's path, it fixes the random bits. Replicas must share it.

    Returns:
        A transformation to put last in an `optax.chain`.
    """
    check_count("seed", seed, high=2**32 - 1)
    seed_word = seed.astype(jnp.uint32) if isinstance(seed, jax.Array) else np.uint32(seed)
    rule = LeafRule(
        "stochastic_rounding",
        _step,
        scalars=lambda count: stream_key(seed_word, jnp.asarray(count, jnp.uint32)),
        state=StochasticRoundingState,
        needs_params=True,
        needs_whole=is_half,
        next_count=next_count,
        for_path=lambda key, path, leaf: (key, np.uint32(zlib.crc32(path.encode()))) if is_half(leaf) else (),
    )
    return from_rule(rule)


def _step(update: Gradient, param: jax.Array, slots: Slots, leaf: Leaf, words: tuple[jax.Array, ...]) -> Stepped:
    if not is_half(leaf):
        return update.value, slots
    # Behind a barrier the path's word is no constant, so XLA:CPU compiles one kernel for all leaves of a shape.
    noise = uniform_noise(stream_key(*jax.lax.optimization_barrier(words)), param.shape)
    return stochastic_step(widen(param), update.value.astype(jnp.float32), noise, leaf.dtype), slots
