"""Which saved state is which, where a group holds several of one type."""

import collections
from collections.abc import Collection, Iterable

from optaxext.checkpoint._keys import Key

# The parameter paths of each repeat of one type of state.
Repeats = dict[int, set[str]]


def align(saved: Collection[Key], wanted: Collection[Key]) -> tuple[dict[Key, Key], dict[Key, str]]:
    """Each saved key, with the repeat that its state has now; and a complaint for each type that cannot be told."""
    old, new = _repeats(saved), _repeats(wanted)
    pairs = {kind: _pair(old[kind], new[kind]) for kind in old if kind in new}
    complaints = {
        kind: f"{kind} is ambiguous: the checkpoint has {len(old[kind])} and this optimizer {len(new[kind])}, and "
        "nothing tells which is which. Restore into the optimizer that was saved, and move the state over yourself"
        for kind, paired in pairs.items()
        if paired is None
    }
    # A negative repeat matches nothing.
    repeats = {key: (pairs.get(kind_of(key)) or {}).get(key.repeat, -1 - key.repeat) for key in saved if key.state}
    return {key: key._replace(repeat=repeats.get(key, 0)) for key in saved}, complaints


def kind_of(key: Key) -> Key:
    return Key(key.root, key.group, key.state)


def _repeats(keys: Iterable[Key]) -> dict[Key, Repeats]:
    kinds: dict[Key, Repeats] = collections.defaultdict(dict)
    for key in keys:
        if key.state:
            paths = kinds[kind_of(key)].setdefault(key.repeat, set())
            paths.update([key.path] if key.is_per_parameter else [])
    return kinds


def _pair(old: Repeats, new: Repeats) -> dict[int, int] | None:
    """By the parameters that they cover, as under `optax.masked`, or else in order."""
    overlaps = [(before, after) for before in old for after in new if old[before] & new[after]]
    fewest = min(len(old), len(new))
    if len(overlaps) == len(dict(overlaps)) == len({after for _, after in overlaps}) == fewest:
        return dict(overlaps)
    return dict(zip(sorted(old), sorted(new), strict=True)) if len(old) == len(new) else None
