"""A wrapper that drops steps whose gradient is not finite, or far larger than the recent ones.

The inner optimizer always runs, and its results are then kept or discarded entry by entry. That fuses into its own
arithmetic, where a `lax.cond` would copy every full-size tree that it returns.
"""

import functools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.norms import global_norm
from optaxext._math.spikes import BLANK, History, judge, threshold
from optaxext._program.barriers import varying_axes
from optaxext._protocol.descriptions import describes
from optaxext._protocol.extensions import as_inner, extension_of
from optaxext._protocol.inputs import Inputs, check_state_shapes
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import as_transformation, dense_gradients, init_inner, update_inner
from optaxext._tree.checks import check_count, check_positive, is_traced, static_count
from optaxext._tree.dtypes import Scalar, as_float
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import refuse_split
from optaxext._wrappers.dropped_steps import new_state_if
from optaxext._wrappers.joined_devices import joined_axes
from optaxext._wrappers.partition.membership import MembersExtension, active_groups, members_to_keep


@describes(
    inner=("inner",),
    metrics=lambda state: {"spikes/skipped": state.skipped},
    did_step=lambda old, new: new.skipped == old.skipped,
    readings={"spikes/threshold": float},
    optional=True,
    first={"*_norms": BLANK, "*": 0},
    layouts=("*_norms",),
)
class SkipSpikesState(NamedTuple):
    """The two windows of gradient norms are oldest first, with -1 where they hold none."""

    skipped: jax.Array
    accepted_norms: jax.Array
    rejected_norms: jax.Array
    inner: optax.OptState  # or a `MembersExtension` around it


def skip_spikes(
    inner: optax.GradientTransformation, *, sigma: Scalar = 6.0, window: int = 128
) -> optax.GradientTransformationExtraArgs:
    """Drops a step whose gradient is not finite or is a spike: its updates are zero and `inner` keeps its state.

    A spike's global norm exceeds the mean of the last `window` accepted norms by `sigma` standard deviations. Zero
    norms and gross outliers count in neither. No spike is looked for until half a window is known. Once half of the
    last `window` finite steps were spikes, the rise is taken to be lasting, and their norms become the accepted ones.
    `metrics` counts dropped steps as `spikes/skipped`. Frozen and inactive groups of a partition count nowhere.

    ```python
    import optaxext as ox

    tx = ox.skip_spikes(ox.adafactor(1e-2), sigma=6.0, window=128)
    ```

    Args:
        inner: The optimizer, with any clip.
        sigma: How many standard deviations above the mean a spike lies.
        window: How many recent norms the mean and the deviation are taken over.

    Returns:
        A transformation whose updates are those of `inner`, or zero.
    """
    inner = as_transformation("inner", inner)
    check_positive("sigma", sigma, hint="Pass a number of standard deviations, such as 6.0.")
    check_count("window", window, 2, hint="Pass the number of recent steps to compare with, such as 128.")

    def init(leaves: Leaves) -> SkipSpikesState:
        accepted, rejected = (jnp.full(static_count("window", window), as_float(BLANK)) for _ in History._fields)
        inner_state = init_inner(inner, leaves, leaves.arrays)
        extension = MembersExtension(inner_state, members_to_keep(inner, inner_state, leaves))
        return SkipSpikesState(jnp.zeros((), jnp.int32), accepted, rejected, as_inner(extension))

    def update(inputs: Inputs, state: SkipSpikesState, /, **extra: Any) -> tuple[dict[str, jax.Array], SkipSpikesState]:
        refuse_split("skip_spikes", inputs.grads, inputs.params)
        if not is_traced(window):
            check_state_shapes("skip_spikes", {"accepted_norms": (int(window),)}, state._asdict())
        inner_state, members = extension_of(state, MembersExtension)
        groups = active_groups(inner_state, members, inputs.subjects, extra.get("active"))
        grads = groups.counted(dense_gradients(inputs))
        history = History(state.accepted_norms, state.rejected_norms)
        dtype = history.accepted.dtype
        norm = _shared_norm(inputs, grads, joined_axes(inner, inputs, inner_state, extra))
        accept, history = judge(history, norm.astype(dtype), jnp.asarray(sigma, dtype))
        if inputs.readings:
            inputs.readings["spikes/threshold"] = threshold(history.accepted, jnp.asarray(sigma, dtype))

        steps, stepped = update_inner(inner, inputs, grads, inner_state, extra)
        skipped = jnp.where(accept, state.skipped, optax.safe_increment(state.skipped))
        inner_state = new_state_if(accept, stepped, inner_state)
        new_state = SkipSpikesState(skipped, *history, as_inner(MembersExtension(inner_state, members)))
        return {path: jnp.where(accept, step, 0) for path, step in steps.items()}, new_state

    return transformation(init, update)


def _shared_norm(inputs: Inputs, counted: dict[str, jax.Array], joined: tuple[Hashable, ...]) -> jax.Array:
    """The global norm before any `clip_norm`. It is the largest of all the devices that must decide alike."""
    grads, factors = lax.stop_gradient(inputs.unscaled({path: counted[path] for path in inputs.grads}))
    norm = global_norm(list(grads.values()), factors)
    norm = functools.reduce(operator.truediv, lax.stop_gradient(inputs.context.clip), norm)
    devices = tuple(sorted(varying_axes(norm).union(joined), key=str))
    return lax.pmax(jnp.where(jnp.isnan(norm), jnp.inf, norm), devices) if devices else norm
