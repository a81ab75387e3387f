"""State follows its parameters from one group to another, and a new group goes on from the clocks of their old one."""

import collections
from collections.abc import Collection, Iterable, Mapping

from optaxext.checkpoint._keys import Key
from optaxext.checkpoint._values import Entry


def regrouped(saved: Mapping[Key, Entry], wanted: Collection[Key]) -> tuple[dict[Key, Entry], list[str]]:
    """`saved`, with entries under the groups that need them now too; and a note where merged groups differ in step."""
    by_slot = collections.defaultdict(list)
    for key in saved:
        if key.is_per_parameter:
            by_slot[_slot(key)].append(key)
    had, needed = ({(key.group, _slot(key)) for key in keys} for keys in (saved, wanted))
    moved: dict[Key, Entry] = {}
    donors: dict[Key, collections.Counter[Key]] = collections.defaultdict(collections.Counter)
    for key in wanted:
        left = [old for old in by_slot.get(_slot(key), ()) if (old.group, _slot(key)) not in needed]
        if (key.group, _slot(key)) not in had and len({old.group for old in left}) == 1:
            for old in left:
                moved[old._replace(group=key.group)] = saved[old]
                donors[key.scope][old.owner] += 1
    kept = {key: entry for key, entry in saved.items() if not key.is_per_parameter}
    notes = []
    for scope, owners in (_stateless(saved, wanted) | donors).items():
        ranked = [owner for owner, _ in owners.most_common()]
        moved |= _scalars(kept, wanted, scope, ranked)
        steps = {kept[key].text for owner in ranked if (key := owner._replace(field="count")) in kept}
        if len(steps) > 1:
            notes.append(f'Group "{scope.group}" merges state from different steps, and counts on from {ranked[0]}.')
    return dict(saved) | moved, notes


def _slot(key: Key) -> Key:
    return key._replace(group="", repeat=0)


def _stateless(saved: Collection[Key], wanted: Collection[Key]) -> dict[Key, collections.Counter[Key]]:
    """No state shows where plain SGD's parameters were. They were in the old group, if it was alone and is gone."""
    scopes = {key.scope for key in saved if key.state}
    taken = scopes | {key.scope for key in wanted if key.is_per_parameter}
    alive = {
        key.scope for key in wanted if key.facts.resuming.clocks or (key.is_per_parameter and not key.facts.buffers)
    }
    found = {}
    for new in {key.scope for key in wanted if key.state} - taken:
        old = [scope for scope in scopes if scope.root == new.root]
        if len(old) == 1 and old[0] not in alive:
            found[new] = collections.Counter(old)
    return found


def _scalars(kept: Mapping[Key, Entry], wanted: Collection[Key], scope: Key, donors: list[Key]) -> dict[Key, Entry]:
    """What a group lacks of the donors' counts, and of the other states in the group of the first donor."""
    donor_types = {donor.state for donor in donors}
    beside_donor = [key for key in kept if key.scope == donors[0].scope and key.state not in donor_types]
    had, needs = _states_by_type(beside_donor), _states_by_type(key for key in wanted if key.scope == scope)
    keys = [key for key in beside_donor if needs[key.state] in (0, had[key.state])]
    for donor in reversed(donors):  # so that the first one's counts win
        keys += [key for key in kept if key.owner == donor]
    present = {key.state for key in kept if key.scope == scope}
    return {key._replace(group=scope.group): kept[key] for key in keys if key.state not in present}


def _states_by_type(keys: Iterable[Key]) -> collections.Counter[str]:
    """Counts the states that these keys belong to."""
    owners = {key.owner for key in keys}
    return collections.Counter(owner.state for owner in owners)
