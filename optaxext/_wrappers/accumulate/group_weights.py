"""How much of the open window each group was active for, so that its mean is that of its own micro-batches.

Stored states fix the fields of an accumulator, and `active` is not known at `init`. So this table lives in the upper
halves of the 128 recent window lengths: a row of tags, and two rows for the bits of each tagged group's float32 share.
It is all zeros unless a group is frozen or inactive. A tag stands for a group's leaves, so a group that a restore has
unfrozen finds none, and starts its mean afresh. The two halves that are left hold a nested `weight_unit`.

The table has room for 42 groups. Around more, the state's `extras` hold the share that each further group has missed.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxext._math.hints import ordered_after
from optaxext._tree.dtypes import as_float
from optaxext._wrappers.accumulate.micro_batch import MicroBatch
from optaxext._wrappers.partition.active_groups import ActiveGroups, Name, groups_in

REMEMBERED_WINDOWS = 128
_LENGTH_BITS, _HALF = 15, 2**16 - 1  # the sign bit stays clear
_LONGEST = 2**_LENGTH_BITS - 1  # a longer window runs whole, and is remembered as this long
_SLOTS = (REMEMBERED_WINDOWS - 2) // 3

PathsByGroup = Mapping[Name, Sequence[str]]
OverDevices = Callable[[jax.Array], jax.Array]


class GroupWeights(NamedTuple):
    """The groups' part in the window, with the latest micro-batch."""

    groups: ActiveGroups
    weights: jax.Array  # for each group that trains
    shares: dict[str, jax.Array]  # by path, how far its mean moves towards that micro-batch
    missed: Mapping[str, jax.Array]  # as the state has them, without that micro-batch

    @classmethod
    def after(
        cls,
        groups: ActiveGroups,
        windows: jax.Array,
        missed: Mapping[str, jax.Array],
        batch: MicroBatch,
        share: jax.Array,
        counts: Any,
    ) -> "GroupWeights":
        """`share` and `counts` are the micro-batch's, in the window as a whole."""
        if not groups.members:
            return cls(groups, as_float([]), {}, missed)
        earlier = _read(windows, groups, missed) * batch.earlier_weight
        own = jnp.where(jnp.array([groups.flag(name) for name in groups.members]) & counts, batch.weight, 0)
        # An inactive group's gradient is 0 by now, which clears a mean that has nothing in it yet.
        shares = ordered_after(jnp.where(earlier > 0, own / jnp.where(earlier > 0, earlier + own, 1), 1), share)
        by_path = {path: each for each, paths in zip(shares, groups.members.values(), strict=True) for path in paths}
        return cls(groups, earlier + own, by_path | dict.fromkeys(groups.frozen, as_float(1)), missed)

    def active(self, over_devices: OverDevices) -> dict[str, Any]:
        """The extra argument for a closing call: a group that has had no micro-batch does not step."""
        flags = dict(self.groups.active)
        for name, weight in zip(self.groups.members, over_devices(self.weights), strict=True) if flags else ():
            if (key := "/".join(name)) in flags and (flag := self.groups.flag(name)) is not False:
                flags[key] = flag & (weight > 0)
        return {"active": flags} if flags else {}

    def record(
        self, windows: jax.Array, total: jax.Array, is_open: jax.Array, over_devices: OverDevices
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """For the next micro-batch: `windows` with the table, and what the groups beyond it have missed."""
        missed = dict(self.missed)
        if not self.groups.members:
            return windows, missed
        weights = over_devices(self.weights)
        shares = jnp.where(weights < total, weights / jnp.where(total > 0, total, 1), 1)
        for place, name in enumerate(self.groups.members):
            if place >= _SLOTS and _missed_key(name) in missed:
                missed[_missed_key(name)] = jnp.where(is_open, 1 - shares[place], 0)
        needs_table = is_open & (bool(self.groups.frozen) | jnp.any(shares < 1))
        return _write(windows, self.groups.members, shares, needs_table), missed


def lengths(windows: jax.Array) -> jax.Array:
    return windows & _LONGEST


def with_length(windows: jax.Array, newest: jax.Array) -> jax.Array:
    """The lengths after a window has closed, with an empty table."""
    return jnp.concatenate([jnp.minimum(newest, _LONGEST)[None], lengths(windows)[:-1]])


def weight_unit(windows: jax.Array, is_fresh: jax.Array, weight: jax.Array) -> jax.Array:
    """What a nested accumulator divides the weights of outer windows by: 1, unless its state is of the first release.

    That gave each outer window a weight of 1, so such a state goes on in units of the first `weight` that it meets.
    """
    stored = _joined(*(windows[-2:] >> _LENGTH_BITS))
    return jnp.where(stored > 0, stored, jnp.where(is_fresh, 1, weight))


def with_weight_unit(windows: jax.Array, unit: jax.Array) -> jax.Array:
    return windows | jnp.pad(_halves(unit) << _LENGTH_BITS, (len(windows) - 2, 0))


def missed_keys(inner_state: Any) -> list[str]:
    """The extras that an accumulator around this state needs: none, unless its groups overflow the table."""
    names = [name for name, group in groups_in(inner_state) if group is not None]
    return list(map(_missed_key, names)) if len(names) > _SLOTS else []


def _missed_key(name: Name) -> str:
    return "missed/" + "/".join(name)


def _read(windows: jax.Array, groups: ActiveGroups, missed: Mapping[str, jax.Array]) -> jax.Array:
    """Each group's share of the window's weight."""
    tags, high, low = (windows[: 3 * _SLOTS] >> _LENGTH_BITS).reshape(3, _SLOTS)
    found = jnp.sum(jnp.where(_tags(groups.members)[:, None] == tags[None], _joined(high, low)[None], 0), 1)
    shares = [jnp.where(jnp.any(tags), found, 1)]
    for name in list(groups.members)[_SLOTS:]:
        if _missed_key(name) not in missed and groups.flag(name) is not True:
            raise ValueError(
                f'This state of accumulate is of an earlier release, and has no room for the group "{"/".join(name)}" '
                "to take turns. Convert it with checkpoint.upgrade(state, tx.init(params))."
            )
        shares.append(1 - as_float(missed.get(_missed_key(name), 0))[None])
    return jnp.concatenate(shares)


def _write(windows: jax.Array, members: PathsByGroup, shares: jax.Array, is_needed: jax.Array) -> jax.Array:
    rows = jnp.concatenate([_tags(members)[None], _halves(shares[:_SLOTS])])
    table = jnp.pad(rows, ((0, 0), (0, _SLOTS - rows.shape[1]))).ravel() << _LENGTH_BITS
    return lengths(windows) | jnp.where(is_needed, jnp.pad(table, (0, len(windows) - table.size)), 0)


def _halves(numbers: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(jnp.abs(numbers).astype(jnp.float32), jnp.int32)
    return jnp.stack([bits >> 16, bits & _HALF])


def _joined(high: jax.Array, low: jax.Array) -> jax.Array:
    return as_float(lax.bitcast_convert_type(high << 16 | low, jnp.float32))


def _tags(members: PathsByGroup) -> np.ndarray:
    tags: list[int] = []
    for paths in list(members.values())[:_SLOTS]:
        tag = zlib.crc32(repr(sorted(paths)).encode()) % _HALF + 1
        while tag in tags:
            tag = tag % _HALF + 1
        tags.append(tag)
    return np.array(tags, np.int32)
