"""The open windows of accumulators from before 0.3.0.

The second 0.1.0 and 0.2.0 packed other data into the 128 recent window lengths, above their 15 bits. The first 126
entries held three rows for 42 groups: a checksum of each group's paths, and the two halves of its share of the open
window as a float32. The last two held the halves of a nested accumulator's unit of weight. That unit came from the
first 0.1.0, in which a nested accumulator gave each outer window a weight of 1. Today it gets the window's true weight.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from optaxext._protocol.extensions import extension_of
from optaxext._tree.states import find
from optaxext._wrappers.accumulate.state import AccumulateExtension, AccumulateState
from optaxext._wrappers.partition.membership import active_groups
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._resizing import Resize
from optaxext.checkpoint._values import Entry

if TYPE_CHECKING:
    from optaxext._migrations.values import Migration

_LENGTH_BITS = 15
_COLUMNS = 42
_LARGEST_TAG = 2**16 - 1


def migrate(migration: "Migration", saved: Mapping[Key, Entry], like: Keyed) -> None:
    """Adds the conversions for each accumulator of `like` that was stored."""
    # With each leaf's key in its place, a state tells the keys of its fields.
    for state, outer in _accumulators(jax.tree.unflatten(like.treedef, list(like.nodes)), None):
        if not _is_stored(state, saved):
            continue
        windows = state.progress.windows
        migration.conversions.append(Resize([windows], [windows], lambda stored: [_lengths(stored)]))
        migration.conversions += _shares_of_groups(state, saved)
        if outer is not None and _is_stored(outer, saved):
            migration.conversions.append(_true_weights(state, outer, saved))


def _accumulators(tree: Any, outer: Any) -> Iterator[tuple[Any, Any]]:
    """Each accumulator's state, with that of the nearest one around it or None."""
    for state in find(tree, AccumulateState):
        yield state, outer
        yield from _accumulators(state.inner, state)


def _is_stored(state: Any, saved: Mapping[Key, Entry]) -> bool:
    return all(key in saved for key in (state.progress.windows, state.window.size, state.window.weight))


def _shares_of_groups(state: Any, saved: Mapping[Key, Entry]) -> list[Resize]:
    extension: Any = extension_of(state, AccumulateExtension)
    keys = extension.group_shares
    if keys is None or keys.is_uneven in saved:
        return []
    groups = active_groups(extension.inner, extension.members, state.buffer, None)
    members = {"/".join(name): paths for name, paths in groups.members.items()}
    targets = [keys.is_uneven, *keys.by_group.values(), *keys.sizes.values()]

    def convert(windows: np.ndarray) -> list[np.ndarray]:
        shares = _group_shares(windows, members)
        values: list[float] = [0] * len(targets)
        if shares is not None:
            sizes = [len(members.get(name, ())) for name in keys.sizes]
            values = [True, *(shares.get(name, 0.0) for name in keys.by_group), *sizes]
        return [np.full(windows.shape[:-1], value) for value in values]

    return [Resize([state.progress.windows], targets, convert)]


def _true_weights(state: Any, outer: Any, saved: Mapping[Key, Entry]) -> Resize:
    """Multiplies the weights of a nested accumulator by its unit: that of its window, and `NoiseScale`'s own unit."""
    units = [key for key in find(state.window.rule, Key) if key.path.endswith("/unit_weight") and key in saved]
    weights = [state.window.weight, *units]
    evidence = [state.progress.windows, state.window.size, outer.progress.windows, *outer.window[:2]]
    return Resize([*evidence, *weights], weights, _in_true_weights)


def _in_true_weights(
    windows: np.ndarray,
    size: np.ndarray,
    outer_windows: np.ndarray,
    outer_size: np.ndarray,
    outer_weight: np.ndarray,
    weight: np.ndarray,
    *rule_units: np.ndarray,
) -> list[np.ndarray]:
    unit = _weight_unit(windows)
    if not unit and np.any(size) and np.array_equal(weight, size):
        # Each outer window has weighed 1, so this is the first 0.1.0, which kept no true weights. The estimate is that
        # of the latest outer window, had its micro-batches weighed what those in the open one do.
        per_batch = np.mean(outer_weight) / np.mean(outer_size) if np.any(outer_size) else 1
        unit = per_batch * _lengths(outer_windows).flat[0]
    return [np.asarray(value * (unit or 1)) for value in (weight, *rule_units)]


def _group_shares(windows: np.ndarray, members: Mapping[str, Collection[str]]) -> dict[str, float] | None:
    """Each group's share of the open window, or None if every group has had all of it."""
    tags, high, low = _packed(windows)[: 3 * _COLUMNS].reshape(3, _COLUMNS)
    if not tags.any():
        return None
    by_tag = dict(zip(tags.tolist(), _joined(high, low).tolist(), strict=True))
    # A group with no column was frozen. If the table is full it had no room, and could not be inactive.
    default = 1.0 if tags.all() else 0.0
    shares, taken = {}, set()
    for name, paths in members.items():
        tag = zlib.crc32(repr(sorted(paths)).encode()) % _LARGEST_TAG + 1
        while tag in taken:
            tag = tag % _LARGEST_TAG + 1
        taken.add(tag)
        shares[name] = by_tag.get(tag, default)
    return shares


def _weight_unit(windows: np.ndarray) -> float:
    """What the accumulator divided the weights of outer windows by, or 0 if it did not record that."""
    return float(_joined(*_packed(windows)[-2:, None])[0])


def _lengths(windows: np.ndarray) -> np.ndarray:
    return windows & (2**_LENGTH_BITS - 1)


def _packed(windows: np.ndarray) -> np.ndarray:
    """Under `pmap` each device has an equal row."""
    return np.asarray(windows, np.int32).reshape(-1, windows.shape[-1])[0] >> _LENGTH_BITS


def _joined(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return (high << 16 | low).view(np.float32)
