"""The numbers worth logging, read from an optimizer's state at any depth of wrappers and chains."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optaxext._protocol.descriptions import description_of, outermost, scalars_of
from optaxext._tree.states import require_state

Entries = Iterator[tuple[str, jax.Array]]


def metrics(state: Any) -> dict[str, jax.Array]:
    """Flat scalars for a logger, such as "learning_rate/body" and "accumulate/mean_window". It works under jit.

    A transformation inside a group adds "/<group>" to its names, and a repeated name gets "_2", "_3" and so on.

    ```python
    import jax.numpy as jnp, optaxext as ox

    state = ox.accumulate(ox.adafactor(1e-2), 4).init({"bias": jnp.zeros(3)})
    print({name: float(value) for name, value in ox.metrics(state).items()})
    ```

    Args:
        state: An optimizer's state.

    Returns:
        A dict from name to scalar array.
    """
    require_state("metrics", state)
    rates = {f"learning_rate/{group}": rate for group, rate in learning_rates(state).items()}
    return rates | _collect(_readings(state, ""))


def learning_rates(state: Any) -> dict[str, jax.Array]:
    """Each group's rate in its latest update, or at step 0 before any. Outside a partition the group is "default".

    A frozen group is left out, and so is one with a ready Optax optimizer, whose rate is unknown.

    ```python
    import jax.numpy as jnp, optaxext as ox

    assert ox.learning_rates(ox.adafactor(0.5).init({"bias": jnp.zeros(3)})) == {"default": 0.5}
    ```

    Args:
        state: An optimizer's state.

    Returns:
        A dict from each group's name to its rate.
    """
    require_state("learning_rates", state)
    return _collect((group or "default", rate) for group, rate in _rates(state))


def _collect(entries: Iterable[tuple[str, jax.Array]]) -> dict[str, jax.Array]:
    collected: dict[str, jax.Array] = {}
    for name, value in entries:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        # A copy stays valid after the state is donated to the next step.
        collected[next(free for free in names if free not in collected)] = jnp.copy(value)
    return collected


def _rates(tree: Any) -> Entries:
    """Yields each group's name and rate. The name is empty outside any partition."""
    for state in outermost(tree):
        description, scalars = description_of(state), scalars_of(state)
        factor = description.reports.rate_factor(scalars)
        own_rate: Any = getattr(scalars, description.rate) if description.rate else None
        has_own_rate = not isinstance(own_rate, tuple | None)
        if has_own_rate:
            yield "", own_rate * factor
        for group, part in _parts(state):
            for inner_group, rate in _rates(part):
                name = "/".join(filter(None, [group, inner_group]))
                if not has_own_rate:
                    yield name, rate * factor
                elif name:  # a rate inside that belongs to no group of its own is the one that was just given
                    yield name, rate


def _readings(tree: Any, suffix: str) -> Entries:
    """Yields the metrics that the states describe. `suffix` names the groups around `tree`."""
    for state in outermost(tree):
        for name, value in description_of(state).reports.metrics(scalars_of(state)).items():
            yield name + suffix, value
        for group, part in _parts(state):
            yield from _readings(part, f"{suffix}/{group}" if group else suffix)


def _parts(state: Any) -> Iterable[tuple[str, Any]]:
    """Returns what a state holds, by the name of its group. The groups of `optax.partition` get no names."""
    description = description_of(state)
    if description.groups and not description.foreign:
        return getattr(state, description.groups).items()
    return [("", tuple(state))]
