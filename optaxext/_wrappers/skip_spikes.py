"""A wrapper that drops steps whose gradient is not finite, or far larger than the recent ones.

The inner optimizer always runs, and its results are then kept or discarded entry by entry. That fuses into its own
arithmetic, where a `lax.cond` would copy every full-size tree that it returns.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.control import choose
from optaxext._math.norms import global_norm
from optaxext._math.spikes import BLANK, History, judge
from optaxext._protocol.inputs import Inputs, Widening, as_transformation, check_state_shapes, read_inputs
from optaxext._protocol.wrapping import dense_gradients, init_inner, update_inner, updates_tree
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.checks import check_count, check_positive, is_traced, static_count
from optaxext._tree.dtypes import Scalar, as_float
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import refuse_split, varying_axes


class SkipSpikesState(NamedTuple):
    """The two windows of gradient norms are oldest first, with -1 where they hold none."""

    skipped: jax.Array
    accepted_norms: jax.Array
    rejected_norms: jax.Array
    inner: optax.OptState


def skip_spikes(
    inner: optax.GradientTransformation, *, sigma: Scalar = 6.0, window: int = 128
) -> optax.GradientTransformationExtraArgs:
    """Drops a step whose gradient is not finite or is a spike: its updates are zero and `inner` keeps its state.

    A spike's global norm exceeds the mean of the last `window` accepted norms by `sigma` standard deviations. None is
    looked for until half a window is known. Once half of the last `window` finite steps were spikes, the rise is taken
    to be lasting, and their norms become the accepted ones. `metrics` counts dropped steps as `spikes/skipped`.

    ```python
    import optaxext as ox

    tx = ox.skip_spikes(ox.adafactor(1e-2), sigma=6.0, window=128)
    ```
    """
    inner = as_transformation("inner", inner)
    check_positive("sigma", sigma, hint="Pass a number of standard deviations, such as 6.0.")
    check_count("window", window, 2, hint="Pass the number of recent steps to compare with, such as 128.")

    def init(params: optax.Params) -> SkipSpikesState:
        leaves = Leaves.of(params)
        accepted, rejected = (jnp.full(static_count("window", window), as_float(BLANK)) for _ in History._fields)
        return SkipSpikesState(jnp.zeros((), jnp.int32), accepted, rejected, init_inner(inner, leaves, leaves.arrays))

    def update(
        updates: optax.Updates, state: SkipSpikesState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, SkipSpikesState]:
        inputs = read_inputs(updates, params)
        refuse_split("skip_spikes", inputs.grads, inputs.params)
        if not is_traced(window):
            check_state_shapes("skip_spikes", {"accepted_norms": (int(window),)}, state._asdict())
        history = History(unbox(state.accepted_norms), unbox(state.rejected_norms))
        dtype = history.accepted.dtype
        accept, history = judge(history, _shared_norm(inputs).astype(dtype), jnp.asarray(sigma, dtype))

        steps, stepped = update_inner(inner, inputs, dense_gradients(inputs), state.inner, extra)
        skipped = unbox(state.skipped)
        new_state = SkipSpikesState(
            rebox(state.skipped, jnp.where(accept, skipped, optax.safe_increment(skipped))),
            rebox(state.accepted_norms, history.accepted),
            rebox(state.rejected_norms, history.rejected),
            choose(accept, stepped, state.inner),
        )
        return updates_tree(inputs, {path: jnp.where(accept, step, 0) for path, step in steps.items()}), new_state

    return Widening(init, update)


def _shared_norm(inputs: Inputs) -> jax.Array:
    """The global norm. Where `shard_map` gives each device its own gradient, the largest, so that all decide alike."""
    norm = global_norm([lax.stop_gradient(grad) for grad in inputs.grads.values()])
    devices = tuple(varying_axes(norm))
    return lax.pmax(jnp.where(jnp.isnan(norm), jnp.inf, norm), devices) if devices else norm
