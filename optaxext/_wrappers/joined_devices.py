"""The named axes along which a wrapped transformation exchanges values, as one that starts with a `pmean` does.

A guard around it sees one device's gradients, but its decision must be that of all those devices. Otherwise a NaN that
one of them drops still reaches the others, and a collective that only some of them run never ends.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import optax
from jax.extend import core

from optaxext._protocol.inputs import Inputs
from optaxext._protocol.wrapping import dense_gradients, update_inner

# It only spares a trace, so a JAX without it loses nothing else.
_has_named_axes = getattr(core, "nonempty_axis_env_DO_NOT_USE", lambda: True)


def joined_axes(
    inner: optax.GradientTransformationExtraArgs, inputs: Inputs, state: Any, extra: Mapping[str, Any]
) -> tuple[Hashable, ...]:
    """Traces `inner` once more, but only under a `pmap`, a `shard_map` or a `vmap` that names its axis."""
    if not _has_named_axes():
        return ()
    traced = jax.make_jaxpr(lambda: update_inner(inner, inputs, dense_gradients(inputs), state, extra))()
    names = {effect.name for effect in traced.effects if type(effect).__name__ == "NamedAxisEffect"}
    return tuple(sorted(names, key=str))
