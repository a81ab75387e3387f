"""Which schedule a fresh state belongs to, so that a restore can refuse one that has already ended.

A restore is given only a state, and a state cannot hold a function. So `init` registers its schedule here. No update
reads this, and no restored value depends on it.

A concrete state is known by its array for the rate. One that came through jit or `eval_shape` has lost that identity,
and gets the schedule of the latest `init` of such a state. That can be another optimizer's, so the restore first
compares what it can of the rates.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from optaxext._protocol.clocks import rate_of
from optaxext._protocol.descriptions import all_states, description_of, stored_name
from optaxext._tree.checks import is_traced


class RateSource(NamedTuple):
    """Gives a state's rate as `read(owner, step)`, with the step in the field `clock`."""

    owner: Any
    read: Callable[[Any, Any], Any]
    clock: str = "count"


_by_array: dict[int, RateSource] = {}  # by `id`, for as long as the array lives
_latest: dict[Hashable, RateSource] = {}  # with a weak reference to the owner, which under jit may hold tracers


def remember_source(state: Any, source: RateSource, group: str = "") -> None:
    """Registers the schedule of a state that `init` has just made."""
    rate = rate_of(state)
    if rate is None:
        return
    if not is_traced(rate):
        _by_array[id(rate)] = source
        weakref.finalize(rate, _by_array.pop, id(rate), None)
    _latest[_kind_of(state, group)] = source._replace(owner=weakref.ref(source.owner))


def recall_source(state: Any, group: str) -> RateSource | None:
    """The schedule of a fresh state, or None if it is unknown."""
    if source := _by_array.get(id(rate_of(state))):
        return source
    source = _latest.get(_kind_of(state, group))
    if source is None or source.owner() is None:
        return None
    return source._replace(owner=source.owner())


def _kind_of(state: Any, group: str) -> Hashable:
    """A group is known by its name, and an optimizer by its type and its parameters."""
    if description_of(state).resuming.clocks:
        return group.rpartition("/")[2]
    paths: set[str] = set()
    for own in all_states(state):
        for field in description_of(own).mirrors:
            paths.update(getattr(own, field))
    return stored_name(state), hash(frozenset(paths))
