"""`nnx.Optimizer` counts its updates in `step`, beside `opt_state`. A run saved with `opt_state` alone lacks it.

The state tells the count, so a `like` that has the `step` gets it. One that holds `opt_state` alone has no place for
it, and a loop that reads `optimizer.step` would begin again at 0, so that is refused.
"""

import sys
from collections.abc import Mapping

import numpy as np

from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._values import Entry


def missing_steps(like: Keyed, saved: Mapping[Key, Entry], step: int | None) -> dict[Key, np.ndarray]:
    """The value of each optimizer's `step` that `like` has and the checkpoint lacks."""
    roots = {key.root for key in _state_keys(like)}
    values = {}
    for key in _step_keys(like):
        if key in saved:
            continue
        beside = [root for root in roots if _parent(root) == _parent(key.path)]
        count = _updates(saved, beside[0] if len(beside) == 1 else None, step)
        if count is not None:
            values[key] = np.array(count, like.leaves[key].dtype)
    return values


def require_place_for_step(like: Keyed) -> None:
    """Raises if `like` holds an optimizer's state, but neither its `step` nor a step that the user keeps."""
    has_step = _step_keys(like) or any(not key.state and key.path.endswith("step") for key in like.nodes)
    if _state_keys(like) and not has_step:
        raise ValueError(
            "like holds an nnx.Optimizer's opt_state alone, so optimizer.step would start again at 0. Add "
            '"step": optimizer.step to like, and afterwards set optimizer.step = restored["step"]. That works for a '
            "checkpoint that was saved without it, too."
        )


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _updates(saved: Mapping[Key, Entry], root: str | None, step: int | None) -> int | None:
    """An accumulator counts every call, as does an optimizer that nothing holds back. Otherwise `step` serves."""
    scalars = {key: entry for key, entry in saved.items() if key.state and key.root == root and entry.text}
    for key, entry in scalars.items():
        if (key.field, key.path) == ("progress", "batches"):
            return int(entry.inline_value())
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
