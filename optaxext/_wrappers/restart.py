"""Starting the schedules again in mid-run."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from optaxext._protocol.clocks import RestartedRate, count_of, rate_of
from optaxext._protocol.descriptions import description_named, description_of, stored_name
from optaxext._tree.paths import quote_paths
from optaxext._tree.states import require_state

State = TypeVar("State")


def restart_schedules(state: State, groups: str | Iterable[str] | None = None) -> State:
    """The state with its schedules and warmups back at step 0. Moments, their counts and rate multipliers stay.

    An optimizer that reads its own schedule, and not a `Group`'s, gains one scalar of state: the step of the restart.

    ```python
    import jax.numpy as jnp, optaxext as ox

    params = {"bias": jnp.ones(3)}
    tx = ox.adafactor(ox.schedules.warmup(1e-2, 100))
    _, state = tx.update(params, tx.init(params), params)
    state = ox.restart_schedules(state)
    ```

    Args:
        state: An optimizer's state, or a tree that holds some.
        groups: The groups to restart, with those inside them. None means all. Outside a partition it is "default".

    Returns:
        The state to go on with.
    """
    require_state("restart_schedules", state)
    if not (groups is None or isinstance(groups, Iterable)):
        raise ValueError(f'groups must be names of groups, got {groups!r}. Pass, say, ["head"], or None for all.')
    if isinstance(groups, str):
        groups = [groups]
    chosen = None if groups is None else list(groups)
    known: dict[str, None] = {}

    def restart(own: Any, group: str, is_driven: bool) -> Any:
        field = description_of(own).groups
        for name in getattr(own, field) if field else [""]:
            known[_join(group, name) or "default"] = None
        if chosen is not None and not _is_within(group or "default", chosen):
            return own
        if reads_own_count(own) and not is_driven:
            return with_restart(own, jnp.copy(count_of(own)))
        fields = description_named(stored_name(own)).resuming.restart
        return own._replace(**{field: jax.tree.map(jnp.zeros_like, getattr(own, field)) for field in fields})

    restarted = map_states(restart, state)
    if unknown := [name for name in chosen or () if name not in known]:
        raise ValueError(
            f"groups has {quote_paths(unknown)}, which this state lacks. Pass some of {quote_paths(known)}."
        )
    return restarted


def reads_own_count(state: Any) -> bool:
    """Whether this is an optimizer whose one count serves both its schedules and its moments."""
    return rate_of(state) is not None and not description_of(state).resuming.clocks and count_of(state) is not None


def with_restart(state: Any, step: Any) -> Any:
    """Marks such an optimizer as restarted at `step` or, for None, as never restarted."""
    field = str(description_of(state).rate)
    rate = getattr(state, field)
    rate = rate.latest_rate if isinstance(rate, RestartedRate) else rate
    return state._replace(**{field: rate if step is None else RestartedRate(rate, step)})


def map_states(change: Callable[[Any, str, bool], Any], tree: Any, group: str = "", is_driven: bool = False) -> Any:
    """Applies `change(state, group, is_driven)` to every known state. A driven one gets its rate from its group."""

    def is_known(node: Any) -> bool:
        return isinstance(node, tuple) and bool(description_named(stored_name(node)).name)

    def visit(node: Any) -> Any:
        if not is_known(node):
            return node
        node = change(node, group, is_driven)
        if field := description_of(node).groups:
            parts = getattr(node, field).items()
            return node._replace(**{field: {name: map_states(change, own, _join(group, name)) for name, own in parts}})
        return node._make(map_states(change, tuple(node), group, is_driven or rate_of(node) is not None))

    return jax.tree.map(visit, tree, is_leaf=is_known)


def _is_within(group: str, names: Iterable[str]) -> bool:
    return any(group == name or group.startswith(f"{name}/") for name in names)


def _join(group: str, name: str) -> str:
    return "/".join(filter(None, [group, str(name)]))
