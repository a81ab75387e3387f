"""What changes when a parameter, or some rows of one, join an Optax optimizer late.

Adam corrects its bias by one count for all parameters. That count goes on, so that the old parameters step exactly as
they would have. A second moment of zero would then make steps of up to 6.5 times the rate, so a new one starts at an
estimate from the old ones. With `restart_corrections` the count starts again instead. A new parameter then steps as in
a fresh optimizer, but under RAdam, Adamax or NovoGrad, which the state does not tell from Adam, the old ones step up
to 144 times too far.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from optaxext._tree.factors import Shape
from optaxext._tree.paths import quote_paths
from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key

# What Optax's optimizers call the moment that they divide by.
_SECOND_MOMENTS = ("nu", "nu_max", "n", "sum_of_squares")
_SAMPLED_LEAVES = 9


def late_starts(
    values: Mapping[Key, Any], fresh: Collection[Key], grown: Mapping[Key, Shape], *, restart_corrections: bool
) -> dict[Key, np.ndarray]:
    """What to put in place of some of `values`, of which those at `fresh` were not in the checkpoint.

    `grown` has the old shape of each that has new rows.
    """
    joined = {key.owner for key in (*fresh, *grown) if key.facts.resuming.corrections}
    with_old = {key.owner for key in values if key not in fresh and key.field in key.facts.mirrors}
    restarted = joined if restart_corrections else joined - with_old
    starts = {
        key: np.zeros(value.shape, value.dtype)
        for key, value in values.items()
        if key.field in key.facts.resuming.corrections and key.owner in restarted
    }
    for key, shape in grown.items():
        if _is_second_moment(key) and key.owner not in restarted and 0 not in shape:
            starts[key] = _padded_with_means(values[key], shape)
    late = [key for key in fresh if _is_second_moment(key) and key.owner in joined - restarted]
    starts |= _typical_moments(values, late)
    if late:
        logging.getLogger("optaxext.checkpoint").warning(
            "%s joined an optimizer that is under way, and took its typical second moment. In a Group of their own, "
            "new parameters would measure theirs from the first step.",
            quote_paths(dict.fromkeys(key.path for key in late)),
        )
    return starts


def _is_second_moment(key: Key) -> bool:
    return bool(key.state) and key.facts.foreign and key.field in _SECOND_MOMENTS


def _padded_with_means(moment: np.ndarray, old_shape: Shape) -> np.ndarray:
    """New rows get the mean of the old rows in each column, and likewise along any axis."""
    old = moment[tuple(map(slice, old_shape))]
    widths = [(0, size - kept) for size, kept in zip(moment.shape, old.shape, strict=True)]
    return np.pad(old.astype(np.promote_types(old.dtype, np.float32)), widths, mode="mean").astype(moment.dtype)


def _typical_moments(values: Mapping[Key, Any], late: list[Key]) -> dict[Key, np.ndarray]:
    """The median level of the old parameters that have the same shape, or else of all."""
    levels: dict[Key, float] = {}
    starts, is_late = {}, set(late)
    for key in late:
        old = [own for own in values if own._replace(path="") == key._replace(path="") and own not in is_late]
        old = [own for own in old if values[own].size]
        peers = [own for own in old if values[own].shape == values[key].shape] or old
        sample = peers[:: len(peers) // _SAMPLED_LEAVES + 1]
        for own in sample:
            if own not in levels:
                levels[own] = float(np.abs(to_numpy(values[own])).mean(dtype=np.float64))
        if sample:
            starts[key] = np.full(values[key].shape, np.median([levels[own] for own in sample]), values[key].dtype)
    return starts
