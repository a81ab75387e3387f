"""Rounds updates into half-precision weights without bias, wherever the optimizer does not, and only once."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxext._advice.flow import Tag, is_rounded, update_tags
from optaxext._math.rounding import stochastic_step, stream_key, unbiased_step, uniform_noise
from optaxext._protocol.own_rounding import rounding_left_to_later, weight_key
from optaxext._tree.boxes import rebox
from optaxext._tree.dtypes import is_half, widen
from optaxext._tree.paths import Leaves


def rounded_update(
    tx: Any, grads: Any, state: Any, params: Any, extra: Mapping[str, Any], loss: jax.Array
) -> tuple[Any, Any]:
    """`tx.update`, with updates that land each half-precision weight on a number of its dtype."""
    weights = Leaves.of(params)
    half = [path for path, weight in weights.arrays.items() if is_half(weight) and weight.size]
    if not half:
        return tx.update(grads, state, params, **extra)

    tags = update_tags(tx, weights, state, extra)
    too_early = [path for path in half if Tag.CHANGED_AFTER_OWN_ROUNDING in tags[path]]
    with rounding_left_to_later(too_early):
        updates, new_state = tx.update(grads, state, params, **extra)

    found, counts = Leaves.of(updates), _step_counts(state)
    nodes = dict(found.nodes)
    for path in half:
        if is_rounded(tags[path]) or not tags[path]:  # the update of a frozen leaf is made of nothing
            continue
        update, weight = jnp.asarray(found.arrays[path], jnp.float32), weights.arrays[path]
        if counts:
            step = unbiased_step(update, weight, weight_key(stream_key(*counts)), weight.dtype)
        else:
            step = stochastic_step(widen(weight), update, _noise_without_count(update, loss, path), weight.dtype)
        nodes[path] = rebox(nodes[path], step)
    return jax.tree.unflatten(found.treedef, nodes.values()), new_state


def _step_counts(state: Any) -> list[jax.Array]:
    """The counters in `state` that move on whenever their optimizer steps. That of a plateau goes round in circles."""

    def has_count(node: Any) -> bool:
        return "count" in getattr(node, "_fields", ()) and not isinstance(node, optax.contrib.ReduceLROnPlateauState)

    counts = [node.count for node in jax.tree.leaves(state, has_count) if has_count(node)]
    on_device = [
        count for count in jax.tree.leaves(counts) if jax.typeof(count).memory_space == jax.memory.Space.Device
    ]
    return [jnp.asarray(count).astype(jnp.uint32) for count in on_device if not jnp.ndim(count)]


def _noise_without_count(update: jax.Array, loss: jax.Array, path: str) -> jax.Array:
    """For an optimizer such as plain SGD. What changes from step to step is then the loss, and the update itself."""
    words = [np.uint32(zlib.crc32(path.encode()))]
    if not jax.sharding.get_abstract_mesh().manual_axes:  # where replicas, which must round alike, differ in their loss
        words.append(_bits(loss))
    return uniform_noise(stream_key(*words) ^ _bits(update), update.shape)


def _bits(x: jax.Array) -> Any:
    return lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)
