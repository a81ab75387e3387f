"""Second moments for a parameter that joins an Optax optimizer late.

Adam corrects its bias by one count for all parameters. At step 10,000 that corrects nothing, so a second moment of
zero makes steps of up to 6.5 times the rate. The count belongs to the old parameters too, so the moment must give.
"""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key

_SECOND_MOMENTS = {
    "ScaleByAdamState": ("nu",),
    "ScaleByAmsgradState": ("nu",),
    "ScaleByBeliefState": ("nu",),
    "ScaleByNovogradState": ("nu",),
    "ScaleByRmsWithCountState": ("nu",),
    "ScaleByRStdDevWithCountState": ("nu",),
    "ScaleByAdemamixState": ("nu",),
    "ScaleByAdanState": ("n",),
    "ScaleBySimplifiedAdEMAMixState": ("n",),
    "FactoredState": ("v_row", "v_col", "v"),
    "DAdaptAdamWState": ("exp_avg_sq",),
    "MomoAdamState": ("exp_avg_sq",),
    "ProdigyState": ("exp_avg_sq",),
}
_COUNTS = ("count", "t")
# Allows for gradients twice the size of the largest that the group has.
_MARGIN = 4.0
# From about here on the bias correction is over, and the square of a first moment is comparable with a second.
_SETTLED_STEPS = 1000


def cautious_moments(values: Mapping[Key, Any], fresh: Collection[Key]) -> dict[Key, np.ndarray]:
    """What to put in place of some of `values`, of which those at `fresh` were not in the checkpoint."""
    states: dict[Key, list[Key]] = collections.defaultdict(list)
    for key in values:
        if key.state in _SECOND_MOMENTS:
            states[key.owner].append(key)
    changes: dict[Key, np.ndarray] = {}
    for owner, keys in states.items():
        moments = [key for key in keys if key.field in _SECOND_MOMENTS[owner.state]]
        new = [key for key in moments if key in fresh]
        counts = [key for key in keys if key.field in _COUNTS]
        steps = max(int(to_numpy(values[key]).max()) for key in counts) if new and counts else 0
        if steps and len(new) == len(moments):
            changes |= {key: _filled(values[key], 0) for key in counts}
        elif steps:
            sizes = [_largest(values[key]) for key in moments if key not in fresh]
            sizes += [_largest(values[key]) ** 2 for key in keys if key.field == "mu" and steps >= _SETTLED_STEPS]
            changes |= {key: _filled(values[key], _MARGIN * max(sizes) or 1.0) for key in new}
    return changes


def _largest(array: Any) -> float:
    sizes = jnp.abs(array)
    return float(jnp.max(jnp.where(jnp.isfinite(sizes), sizes, 0), initial=0))


def _filled(like: Any, value: float) -> np.ndarray:
    bounded = min(value, float(jnp.finfo(like.dtype).max)) if value else 0
    return np.full(like.shape, bounded, like.dtype)
