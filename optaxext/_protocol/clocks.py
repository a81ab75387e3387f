"""The step at which a state's schedule is read: after a restart, and when a restore asks whether it has ended."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from optaxext._protocol.descriptions import all_states, describes, description_of, stored_name
from optaxext._tree.boxes import unbox
from optaxext._tree.checks import is_traced


@describes(rate="latest_rate", optional=True, first={"*": 0})
class RestartedRate(NamedTuple):
    """Takes the place of an optimizer's rate once its schedules no longer read the count that its moments do."""

    latest_rate: jax.Array
    restarted_at: jax.Array


class RateSource(NamedTuple):
    """Gives a state's rate as `read(owner, step)`, with the step in the field `clock`."""

    owner: Any
    read: Callable[[Any, Any], Any]
    clock: str = "count"


# A state holds no schedule, so a restore finds it through the `init` that made `like`. Only a check there needs this.
# A concrete rate carries its source as an attribute. Nothing survives a jit, so there the latest `init` is the guess.
_latest: dict[Hashable, RateSource] = {}


def remember_source(state: Any, source: RateSource, group: str = "") -> None:
    """Of a fresh state. Its owner is kept alive only by a concrete state, since under jit it may hold tracers."""
    rate = rate_of(state)
    if rate is None:
        return
    if not is_traced(rate):
        rate.optaxext_source = source
    _latest[_source_key(state, group)] = source._replace(owner=weakref.ref(source.owner))


def recall_source(state: Any, group: str) -> RateSource | None:
    """For a state that came through jit or `eval_shape`, this is a guess: the latest `init` of such a state."""
    if source := getattr(rate_of(state), "optaxext_source", None):
        return source
    source = _latest.get(_source_key(state, group))
    return source._replace(owner=owner) if source and (owner := source.owner()) else None


def rate_of(state: Any) -> Any:
    """What is in the state's rate field, or None."""
    field = description_of(state).rate
    return unbox(getattr(state, field)) if field else None


def count_of(state: Any, field: str = "count") -> Any:
    """The first such field of the state or of those in it, or None."""
    return next((unbox(getattr(own, field)) for own in all_states(state) if field in own._fields), None)


def _source_key(state: Any, group: str) -> Hashable:
    """A group is known by its name, and an optimizer by its parameters."""
    if description_of(state).resuming.clocks:
        return group.rpartition("/")[2]
    slots = (getattr(own, field) for own in all_states(state) for field in description_of(own).mirrors)
    return stored_name(state), hash(frozenset(path for slot in slots for path in slot))
