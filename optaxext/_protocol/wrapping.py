"""How a wrapper calls the transformation inside it.

`inner` sees the user's own container, with None in place of the leaves that are not its to train, and float32 views
of half-precision leaves. So any Optax optimizer keeps float32 statistics, and never meets an integer.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._protocol.inputs import Inputs, widen_for
from optaxext._tree import scope
from optaxext._tree.dtypes import cast_like, update_dtype
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import zero_update


def init_inner(inner: optax.GradientTransformation, params: Leaves, paths: Iterable[str]) -> Any:
    """The state of `inner` for the parameters at `paths`."""
    with scope.whole_tree(params.bare):
        return inner.init(params.only(widen_for(inner, {path: params.arrays[path] for path in paths})))


def update_inner(
    inner: optax.GradientTransformationExtraArgs,
    inputs: Inputs,
    grads: Mapping[str, jax.Array],
    state: Any,
    extra: Mapping[str, Any],
) -> tuple[dict[str, jax.Array], Any]:
    """The updates of `inner` for `grads`, by path, and its new state in the dtypes of the old."""
    layout = inputs.layout
    own = {path: inputs.subjects[path] for path in grads}
    params = None if inputs.params is None else layout.only(widen_for(inner, own))
    with scope.whole_tree(layout.bare):
        updates, new = inner.update(layout.only(widen_for(inner, grads)), state, params, **extra)
    arrays = Leaves.of(updates).arrays
    return {path: jnp.asarray(arrays[path], update_dtype(own[path])) for path in grads}, cast_like(state, new)


def dense_gradients(inputs: Inputs) -> dict[str, jax.Array]:
    """A gradient for every trainable leaf: Optax's optimizers drop the state of one whose gradient is None."""
    grads = inputs.grads
    return {path: grads[path] if path in grads else jnp.zeros_like(leaf) for path, leaf in inputs.subjects.items()}


def zero_updates(inputs: Inputs, paths: Iterable[str]) -> dict[str, jax.Array]:
    return {path: zero_update(inputs.subjects[path], update_dtype(inputs.subjects[path])) for path in paths}


def updates_tree(inputs: Inputs, updates: Mapping[str, jax.Array]) -> Any:
    """A tree like the gradients. A parameter whose gradient was None is left alone."""
    return inputs.updates({path: update for path, update in updates.items() if path in inputs.grads})
