"""What is kept of an inner state when a wrapper drops the step, or the part of it that a bad gradient reached."""

from typing import Any

import jax
import jax.numpy as jnp

from optaxext._math.control import choose
from optaxext._protocol.data_clock import DataClockState
from optaxext._protocol.descriptions import description_of
from optaxext._tree.dtypes import is_trainable
from optaxext._tree.memory import on_device, placed_like


def new_state_if(is_accepted: jax.Array, new: Any, old: Any) -> Any:
    """Chooses between two states. The data of a dropped step has passed all the same, so data clocks are always new.

    Clocks inside an accumulator are not, since they go by what that takes in.
    """

    def with_new_clock(chosen: Any, stepped: Any) -> Any:
        return stepped if isinstance(chosen, DataClockState) else chosen

    def is_clock_or_accumulator(node: Any) -> bool:
        return description_of(node).wrappers.reads_window

    return jax.tree.map(with_new_clock, choose(is_accepted, new, old), new, is_leaf=is_clock_or_accumulator)


def old_where_nan(new: Any, old: Any) -> Any:
    """The new state, with the old entries wherever the new ones are NaN."""

    def merged(new_leaf: Any, old_leaf: Any) -> Any:
        if not is_trainable(new_leaf):
            return new_leaf
        entries = on_device(new_leaf)
        return placed_like(old_leaf, jnp.where(jnp.isnan(entries), on_device(old_leaf), entries))

    return jax.tree.map(merged, new, old)
