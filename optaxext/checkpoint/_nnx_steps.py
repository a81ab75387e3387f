"""`nnx.Optimizer` counts its updates in `step`, beside `opt_state`. A run saved with `opt_state` alone lacks it.

The state tells the count. If `like` holds `opt_state` alone too, the result has no place for it, and a loop that reads
`optimizer.step` would begin again at 0. So the optimizer that owns the state in `like` is looked up and set.
"""

import gc
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._values import Entry, is_abstract, place


def missing_steps(like: Keyed, saved: Mapping[Key, Entry], step: int | None) -> dict[Key, np.ndarray]:
    """The value of each optimizer's `step` that `like` has and the checkpoint lacks."""
    values = {}
    for key in _step_keys(like):
        if key not in saved:
            roots = {own.root for own in _state_keys(like)}
            beside = [root for root in roots if root.rpartition("/")[0] == key.path.rpartition("/")[0]]
            if (count := _updates(saved, beside[0] if len(beside) == 1 else None, step)) is not None:
                values[key] = np.array(count, like.leaves[key].dtype)
    return values


def uncounted_optimizers(like: Keyed, saved: Mapping[Key, Entry], step: int | None) -> list[tuple[Any, int]]:
    """The fresh optimizers whose state is in `like` without their `step`, each with its number of updates."""
    roots = {id(like.nodes[key]): key.root for key in _state_keys(like)}
    if not roots or len(_step_keys(like)) >= len(set(roots.values())):
        return []
    nnx, given = sys.modules["flax.nnx"], {id(node) for node in like.nodes.values()}
    found, owned = [], set()
    for optimizer in [own for own in gc.get_objects() if issubclass(type(own), nnx.Optimizer)]:
        variables = jax.tree.leaves(getattr(optimizer, "opt_state", None), lambda node: isinstance(node, nnx.Variable))
        root = next((roots[id(variable)] for variable in variables if id(variable) in roots), None)
        if root is None:
            continue
        owned.add(root)
        current = optimizer.step.get_raw_value()
        is_fresh = id(optimizer.step) not in given and (is_abstract(current) or not to_numpy(current))
        if is_fresh and (count := _updates(saved, root, step)) is not None:
            found.append((optimizer, count))
    has_own_step = any(not key.state and key.path.endswith("step") for key in like.nodes)
    if not owned and not has_own_step:
        raise ValueError(
            "like holds a copy of an nnx.Optimizer's opt_state, so optimizer.step would start again at 0. Add "
            '"step": optimizer.step to like, and afterwards set optimizer.step = restored["step"].'
        )
    return found


def set_step(optimizer: Any, count: int) -> None:
    current = optimizer.step.get_raw_value()
    optimizer.step.set_raw_value(place(current, np.array(count, current.dtype)))


def _updates(saved: Mapping[Key, Entry], root: str | None, step: int | None) -> int | None:
    """An accumulator counts every call, as does an optimizer that nothing holds back. Otherwise `step` serves."""
    scalars = {key: entry for key, entry in saved.items() if key.state and key.root == root and entry.text}
    batches = [entry for key, entry in scalars.items() if (key.field, key.path) == ("progress", "batches")]
    if batches:
        return int(batches[0].inline_value())
    counts = [int(entry.inline_value()) for key, entry in scalars.items() if key.field == "count" and not entry.shape]
    is_held_back = any(key.facts.wrappers.did_step for key in scalars)
    if step is not None and (is_held_back or not counts):
        return step
    return max(counts, default=None)


def _step_keys(like: Keyed) -> list[Key]:
    """Flax makes `step` an `OptState`, and all else one of its subclasses."""
    kind = getattr(sys.modules.get("flax.nnx"), "OptState", None)
    return [key for key, node in like.nodes.items() if type(node) is kind]


def _state_keys(like: Keyed) -> list[Key]:
    kind = getattr(sys.modules.get("flax.nnx"), "OptState", ())
    return [key for key, node in like.nodes.items() if key.state and isinstance(node, kind)]
