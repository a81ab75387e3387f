"""The numbers worth logging, read from an optimizer's state at any depth of wrappers and chains."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optaxext._links.warmup import ScaleByWarmupState
from optaxext._optimizers.adafactor import AdafactorState
from optaxext._tree.boxes import unbox, unbox_tree
from optaxext._tree.dtypes import as_float
from optaxext._tree.states import find, require_state
from optaxext._wrappers.accumulate.transformation import AccumulateState
from optaxext._wrappers.accumulate.window import Progress
from optaxext._wrappers.partition.transformation import GroupState, PartitionState, next_multiplier
from optaxext._wrappers.skip_spikes import SkipSpikesState

Entries = Iterator[tuple[str, jax.Array]]


def metrics(state: Any) -> dict[str, jax.Array]:
    """Flat scalars for a logger, such as "learning_rate/body" and "accumulate/mean_window". It works under jit.

    A transformation inside a group adds "/<group>" to its names, and a repeated name gets "_2", "_3" and so on.

    ```python
    import jax.numpy as jnp, optaxext as ox

    state = ox.accumulate(ox.adafactor(1e-2), 4).init({"bias": jnp.zeros(3)})
    print({name: float(value) for name, value in ox.metrics(state).items()})
    ```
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
    """
    require_state("learning_rates", state)
    return _collect((group or "default", rate) for group, rate in _rates(state))


def _collect(entries: Iterable[tuple[str, jax.Array]]) -> dict[str, jax.Array]:
    collected: dict[str, jax.Array] = {}
    for name, value in entries:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        # A copy stays valid after the state is donated to the next step.
        collected[next(free for free in names if free not in collected)] = jnp.copy(unbox(value))
    return collected


def _rates(state: Any) -> Entries:
    """The name is empty outside any partition."""
    node: Any
    for node in find(state, (PartitionState, AdafactorState)):
        if isinstance(node, AdafactorState):
            yield "", unbox(node.learning_rate)
            continue
        for name, group in node.groups.items():
            if group is not None:
                yield from ((f"{name}/{inner}" if inner else name, rate) for inner, rate in _group_rates(group))


def _group_rates(group: GroupState) -> Entries:
    multiplier = jnp.where(unbox(group.count) == 0, next_multiplier(group), unbox(group.multiplier))
    if group.learning_rate is None:
        yield from ((name, rate * multiplier) for name, rate in _rates(group.inner))
    else:
        yield "", unbox(group.learning_rate) * multiplier
        yield from ((name, rate) for name, rate in _rates(group.inner) if name)


def _readings(state: Any, suffix: str) -> Entries:
    node: Any
    for node in find(state, (PartitionState, AccumulateState, SkipSpikesState, ScaleByWarmupState)):
        if isinstance(node, PartitionState):
            for name, group in node.groups.items():
                yield from () if group is None else _group_readings(group, f"{suffix}/{name}")
            continue
        if isinstance(node, AccumulateState):
            own = _accumulator_readings(unbox_tree(node.progress))
        elif isinstance(node, SkipSpikesState):
            own = {"spikes/skipped": node.skipped}
        else:
            own = {"warmup/factor": node.factor, "warmup/complete": unbox(node.complete).astype(jnp.int32)}
        yield from ((name + suffix, value) for name, value in own.items())
        yield from _readings(getattr(node, "inner", None), suffix)


def _group_readings(group: GroupState, suffix: str) -> Entries:
    if group.plateau is not None:
        yield f"plateau/scale{suffix}", group.plateau.scale
        yield f"plateau/bad_epochs{suffix}", group.plateau.bad_epochs
    yield from _readings(group.inner, suffix)


def _accumulator_readings(progress: Progress) -> dict[str, jax.Array]:
    # The last axis, since pmap and vmap put theirs in front.
    windows = as_float(progress.windows)
    readings = {
        "steps": progress.steps,
        "batches": progress.batches,
        "skipped": progress.skipped,
        "stepped": progress.stepped.astype(jnp.int32),
        "window": progress.windows[..., 0],
        "mean_window": jnp.sum(windows, -1) / jnp.maximum(jnp.sum(jnp.sign(windows), -1), 1),
    }
    return {f"accumulate/{name}": value for name, value in (progress.readings | readings).items()}
