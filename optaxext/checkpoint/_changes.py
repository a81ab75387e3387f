"""What a restore does where the optimizer has changed since the save, by what each state says of itself."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._values import Entry, is_abstract, misfit

Saved = Mapping[Key, Entry]


def outdated(saved: Saved, leaves: Mapping[Key, Any]) -> set[Key]:
    """The keys, old and new, of parts whose layout follows a setting that has changed. Such a part starts again."""
    old: dict[Any, dict[Key, Any]] = collections.defaultdict(dict)
    new: dict[Any, dict[Key, Any]] = collections.defaultdict(dict)
    for parts, source in ((old, saved), (new, leaves)):
        for key, value in source.items():
            if part := key.match([*key.facts.resuming.layouts, *key.facts.buffers]):
                parts[key.owner, part][key] = tuple(getattr(value, "shape", ()))
    keys: set[Key] = set()
    rescaled = _around_loss_scale(saved) ^ _around_loss_scale(leaves)
    for owner, part in {*old, *new}:
        before, after = old[owner, part], new[owner, part]
        if part in owner.facts.buffers and before and (not after or owner in rescaled):
            # A half-full window cannot go on as one of 1, which has no buffer, or with gradients of another scale.
            window = [glob.partition("/")[0] for glob in owner.facts.resuming.filled]
            keys |= {*before, *(key for key in leaves if key.owner == owner and key.field in window)}
        elif before != after and not (part in owner.facts.buffers and before):
            keys |= {*before, *after}
    return keys


def _around_loss_scale(keys: Iterable[Key]) -> set[Key]:
    """The states that get scaled gradients. In the tree's order, they come before the loss scale that they wrap."""
    earlier: dict[str, set[Key]] = collections.defaultdict(set)
    around: set[Key] = set()
    for key in keys:
        if key.facts.resuming.scales_gradients:
            around |= earlier.pop(key.root, set())
        elif key.facts.buffers:
            earlier[key.root].add(key.owner)
    return around


def newcomers(saved: Saved, like: Keyed) -> set[Key]:
    """The keys that may start fresh whatever `missing` says."""
    leaves, known = like.leaves, {key.owner for key in saved}
    with_arrays = {key.owner for key, leaf in leaves.items() if getattr(leaf, "shape", ())}

    def is_new_wrapper(key: Key) -> bool:
        is_light = key.state in like.wrappers and key.owner not in with_arrays
        return key.owner not in known and (key.facts.resuming.optional or is_light)

    def is_new_field(key: Key) -> bool:
        is_own = key.owner in known and not key.facts.foreign and key.field not in key.facts.mirrors
        return is_own and key not in saved

    tests = (is_new_wrapper, is_new_field, is_record, _is_setting)
    return {key for key in leaves if key.state and any(test(key) for test in tests)}


def settings(saved: Saved, leaves: Mapping[Key, Any]) -> tuple[set[Key], set[Key]]:
    """The keys whose values are settings, and so come from `like`; and those of injected constants that were saved too.

    A run may have changed one of the latter, or its user the code, so only the user can say which value holds.
    """
    scheduled, was_scheduled = _scheduled(leaves), _scheduled(saved)
    values = {
        key: to_numpy(leaf)
        for key, leaf in leaves.items()
        if _is_setting(key) and not is_abstract(leaf) and (key.owner, key.path) not in scheduled
    }
    # Settings that are all zero come from `zeros_like`, not from an optimizer.
    real = {key.owner for key, value in values.items() if value.any()}
    keys = {key for key in values if key.owner in real}
    injected = {key for key in keys & saved.keys() if key.facts.foreign and (key.owner, key.path) not in was_scheduled}
    return keys - injected, injected


def changed_constants(keys: Iterable[Key], saved: Mapping[Key, Any], leaves: Mapping[Key, Any]) -> list[str]:
    """A line for each of these that has another value in `like` than was read from the checkpoint."""
    lines = []
    for key in sorted(keys):
        now = to_numpy(leaves[key])
        before = to_numpy(saved[key]).astype(now.dtype)
        if not np.array_equal(before, now, equal_nan=True):
            lines.append(f"{key} was {before!s} when it was saved, but is {now!s} in like")
    return lines


def is_rounded_constant(entry: Entry, leaf: Any) -> bool:
    """A training loop may set an injected rate to a Python float, which need not fit float32 exactly."""
    is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    return _is_setting(entry.key) and is_float and entry.dtype.startswith("float") and entry.shape == leaf.shape


def _scheduled(keys: Iterable[Key]) -> set[tuple[Key, str]]:
    return {(key.owner, key.path.partition("/")[0]) for key in keys if key.match(key.facts.resuming.clocks)}


def stand_in(key: Key, leaf: Any, saved: Saved) -> Entry | None:
    """A saved entry that says the same as this absent one: the group's step for a new schedule, or its latest rate."""
    if key.match(key.facts.resuming.clocks):
        found = steps_taken(key, saved)
    else:
        found = _agreed(key, saved, _is_rate) if _is_rate(key) else None
    return None if found is None or misfit(found, leaf) else found


def steps_taken(key: Key, saved: Saved) -> Entry | None:
    """The entry that tells the step of this key's group: what a schedule read, or else an optimizer's count."""
    return _agreed(key, saved, _is_clock) or _agreed(key, saved, _is_count)


def _agreed(key: Key, saved: Saved, is_source: Callable[[Key], bool]) -> Entry | None:
    found = [entry for own, entry in saved.items() if own.scope == key.scope and is_source(own)]
    # A group's own state is outermost, and so comes first.
    texts = {entry.text for entry in found if entry.key.state == found[0].key.state}
    return found[0] if len(found) == 1 or (len(texts) == 1 and None not in texts) else None


def first_value(key: Key) -> Any:
    """What `init` fills this leaf with, or None if only `init` knows."""
    return key.facts.resuming.first.get(key.match(key.facts.resuming.first) or "")


def is_record(key: Key) -> bool:
    return _is_rate(key) or bool(key.match(key.facts.resuming.records))


def is_expendable(key: Key) -> bool:
    """Whether a stored leaf can be left out without a word."""
    return is_record(key) or bool(key.match(key.facts.resuming.expendable))


def lost_windows(skipped: list[Entry]) -> list[str]:
    """A note of each half-filled accumulation window among entries that are not restored."""
    return [
        f'A half-filled window of {entry.inline_value()} micro-batches in group "{entry.key.group}" is lost.'
        for entry in skipped
        if entry.key.match(entry.key.facts.resuming.filled) and entry.text and entry.inline_value()
    ]


def _is_clock(key: Key) -> bool:
    return key.field in key.facts.resuming.clocks


def _is_count(key: Key) -> bool:
    return key.field == "count" and bool(key.facts.mirrors or key.facts.rate)


def _is_rate(key: Key) -> bool:
    return key.field == key.facts.rate


def _is_setting(key: Key) -> bool:
    return key.field in key.facts.resuming.settings
