"""The states of a partition and of its groups."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._protocol.data_clock import DataClockState
from optaxext._protocol.descriptions import describes, scalars_of
from optaxext._protocol.optax_tools import on_set_rate
from optaxext._tree.boxes import rebox
from optaxext._tree.dtypes import Scalar
from optaxext._wrappers.partition.plateau import PlateauState


def next_multiplier(state: Any) -> jax.Array:
    """What the group's next update multiplies its rate by."""
    return state.rate_scale * (1 if state.plateau is None else state.plateau.scale)


def _at_rate(state: Any, rate: Scalar) -> Any:
    """Serves `optax.tree.set`. A factory's rate is reached through the multiplier; a ready optimizer may inject one."""
    own = scalars_of(state)
    if own.learning_rate is None:
        has_rate = optax.tree.get_all_with_path(state.inner, "learning_rate")
        return state._replace(inner=optax.tree.set(state.inner, learning_rate=rate)) if has_rate else state
    unscaled = own.learning_rate * next_multiplier(own._replace(rate_scale=1))
    rate_scale = jnp.where(unscaled > 0, jnp.asarray(rate, unscaled.dtype) / unscaled, own.rate_scale)
    return state._replace(rate_scale=rebox(state.rate_scale, rate_scale))


@on_set_rate(_at_rate)
@describes(
    inner=("inner",),
    rate="learning_rate",
    rate_factor=lambda state: jnp.where(state.count == 0, next_multiplier(state), state.multiplier),
    optional=True,
    first={"rate_scale": 1, "multiplier": 1, "*": 0},
    clocks=("count",),
    restart=("count", "epoch"),
)
class GroupState(NamedTuple):
    """`learning_rate` and `multiplier` are those of the latest update; the rate is None for a ready optimizer."""

    count: jax.Array  # type: ignore[assignment]
    epoch: jax.Array
    rate_scale: jax.Array
    plateau: PlateauState | None
    learning_rate: jax.Array | None  # before the multiplier
    multiplier: jax.Array
    inner: Any  # or a `GroupExtension` around it


@describes(inner=("inner",), is_extension=True)
class GroupExtension(NamedTuple):
    inner: Any
    data: DataClockState | None = None  # if the group follows the data, by its `clock` or its `window_power`


@describes(groups="groups", readings={"clip/count": jnp.int32})
class PartitionState(NamedTuple):
    """A frozen group's state is None."""

    groups: dict[str, GroupState | None]
