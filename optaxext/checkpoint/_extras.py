"""Entries of a checkpoint for which `like` has no place: a part of the run that was not asked for, or of the model."""

import collections
import re
from collections.abc import Collection

import jax.numpy as jnp

from optaxext.checkpoint import _changes
from optaxext.checkpoint._keys import Key
from optaxext.checkpoint._values import Entry

# A container with a child of such a name holds a run, and not a model's layers.
_PARTS_OF_A_RUN = {"params", "opt_state", "optimizer", "step", "epoch"}

Children = dict[tuple[str, ...], set[str]]


def dropped_from_model(skipped: dict[Key, Entry], saved: Collection[Key], wanted: Collection[Key]) -> list[Key]:
    """The skipped arrays that lie beside or among restored ones in a model, which would then compute something else."""
    before, after = _children(saved), _children(wanted)
    runs = {parent for parent, names in before.items() if names & _PARTS_OF_A_RUN}
    states = {_segments(key) for key in saved if key.state}
    states |= {(*run, "opt_state") for run in runs if "opt_state" in before[run]}  # as plain arrays, under nnx.state
    runs |= {path[:depth] for path in states for depth in range(len(path))}
    dropped = []
    for key, entry in skipped.items():
        if key.state or not _may_be_weights(entry):
            continue
        path = _segments(key)
        depth = next((at for at in range(len(path)) if path[at] not in after[path[:at]]), None)
        if depth is None or path[:depth] not in runs or _is_numbered_like(path[depth], after[path[:depth]]):
            dropped.append(key)
    return dropped


def unused_state(skipped: dict[Key, Entry], wanted: Collection[Key]) -> list[str]:
    """A note of what an optimizer has lost by being changed. One that `like` leaves out whole needs none."""
    roots = {key.root for key in wanted if key.state}
    lost = {key: entry for key, entry in skipped.items() if key.state and key.root in roots}
    if not lost:
        return []
    fields = dict.fromkeys(str(key._replace(path="") if key.is_per_parameter else key) for key in lost)
    note = f"This optimizer has no use for some state, which is skipped: {'; '.join(fields)}."
    return [note, *_changes.lost_windows(list(lost.values()))]


def _may_be_weights(entry: Entry) -> bool:
    """Python values, random keys, counters and a run's own scalars are not."""
    is_raw_key = (entry.dtype, entry.shape) == ("uint32", (2,))
    if entry.kind != "array" or is_raw_key:
        return False
    return bool(entry.shape) or ("/" in entry.key.path and jnp.issubdtype(jnp.dtype(entry.dtype), jnp.inexact))


def _is_numbered_like(name: str, siblings: set[str]) -> bool:
    """As `layer_3` is like `layer_0`."""
    stem = re.sub(r"\d+", "", name)
    return stem not in ("", name) and any(re.sub(r"\d+", "", sibling) == stem for sibling in siblings)


def _segments(key: Key) -> tuple[str, ...]:
    path = key.root if key.state else key.path
    return tuple(path.split("/")) if path else ()


def _children(keys: Collection[Key]) -> Children:
    children: Children = collections.defaultdict(set)
    for path in set(map(_segments, keys)):
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    return children
