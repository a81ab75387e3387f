"""Which leaves of a step are not finite, so that retention can keep the last step from before a run diverged.

A sound run may hold an infinite best loss or a mask of -inf. So steps are compared leaf by leaf, not judged as a whole.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from optaxext.checkpoint._keys import Key
from optaxext.checkpoint._manifest import Manifest

_SEVERITY = {"inf": 1, "nan": 2}
_BLOCK_ENTRIES = 2**18


def nonfinite_leaves(parts: Mapping[Key, Iterable[Any]]) -> dict[str, str]:
    """The worst value of each leaf that is not finite, from the parts of it that this process holds."""
    worst = {str(key): _worst_value(own) for key, own in parts.items() if _is_watched(key)}
    return {leaf: value for leaf, value in worst.items() if value is not None}


def _worst_value(parts: Iterable[Any]) -> str | None:
    """Whether these parts of an array hold a "nan", or else an "inf". It makes no temporary of their size."""
    worst = None
    for part in map(np.asarray, parts):
        if not jnp.issubdtype(part.dtype, jnp.inexact):
            return None
        entries = part.reshape(-1)
        for start in range(0, entries.size, _BLOCK_ENTRIES):
            block = entries[start : start + _BLOCK_ENTRIES]
            if not np.isfinite(block).all():
                if np.isnan(block).any():
                    return "nan"
                worst = "inf"
    return worst


def _is_watched(key: Key) -> bool:
    """The guards and monitors of optaxext record bad gradients, and fill an empty history with NaN."""
    return key.facts.foreign or key.is_per_parameter


def merged(by_process: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The worst that any process has found in each leaf."""
    found = [pair for own in by_process for pair in own.items()]
    return dict(sorted(found, key=lambda pair: _SEVERITY[pair[1]]))


def is_as_sound(new: Manifest, old: Manifest) -> bool:
    """Whether no leaf is worse in `new` than in `old`. A step that was never checked cannot stand in for another."""
    if new.nonfinite is None:
        return False
    before = old.nonfinite or {}
    return all(_SEVERITY[now] <= _SEVERITY.get(before.get(leaf, ""), 0) for leaf, now in new.nonfinite.items())
