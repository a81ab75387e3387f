"""A state's rate and its count of steps, and what takes the rate's place once its schedules have been restarted."""

from typing import Any, NamedTuple

import jax

from optaxext._protocol.descriptions import all_states, describes, description_of
from optaxext._tree.boxes import unbox


@describes(rate="latest_rate", optional=True, first={"*": 0})
class RestartedRate(NamedTuple):
    """Takes the place of an optimizer's rate once its schedules no longer read the count that its moments do."""

    latest_rate: jax.Array
    restarted_at: jax.Array


def rate_of(state: Any) -> Any:
    """The contents of the state's field for its rate, or None if it has no such field."""
    field = description_of(state).rate
    return unbox(getattr(state, field)) if field else None


def count_of(state: Any, field: str = "count") -> Any:
    """The count of the state, or of the first state inside it that has one. None if none has."""
    for own in all_states(state):
        if field in own._fields:
            return unbox(getattr(own, field))
    return None
