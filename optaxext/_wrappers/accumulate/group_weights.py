"""How much of the open window each group was active for, so that its mean is that of its own micro-batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optaxext._math.hints import ordered_after
from optaxext._tree.dtypes import as_float
from optaxext._wrappers.accumulate.micro_batch import MicroBatch
from optaxext._wrappers.accumulate.window import Verdict
from optaxext._wrappers.partition.membership import ActiveGroups, groups_in

OverDevices = Callable[[jax.Array], jax.Array]


class GroupShares(NamedTuple):
    """The part of the state that records it. It is the same on every device.

    While `is_uneven` is false, every group has had the whole window, so a restore may regroup the parameters freely.
    Otherwise a group that is new, or has gained parameters, cannot know what they have had, and starts its mean afresh.
    """

    is_uneven: jax.Array  # whether a group is frozen, or has missed a part of the open window
    by_group: dict[str, jax.Array]  # its share of the window's weight
    sizes: dict[str, jax.Array]  # the number of parameters that had this share


def init_group_shares(inner_state: Any) -> GroupShares | None:
    names = ["/".join(name) for name, group in groups_in(inner_state) if group is not None]
    if not names:
        return None
    sizes = {name: jnp.zeros((), jnp.int32) for name in names}
    return GroupShares(jnp.zeros((), bool), {name: as_float(0) for name in names}, sizes)


def _earlier_shares(stored: GroupShares, groups: ActiveGroups) -> jax.Array:
    shares = []
    for name, paths in groups.members.items():
        key = "/".join(name)
        shares.append(jnp.where(stored.sizes[key] == len(paths), stored.by_group[key], 0))
    return jnp.where(stored.is_uneven, jnp.stack(shares), 1)


class GroupWeights(NamedTuple):
    """The groups' weights in the window on this device, with the latest micro-batch."""

    groups: ActiveGroups
    weights: jax.Array  # one for each of `groups.members`
    shares: dict[str, jax.Array]  # by path, how far its mean moves towards that micro-batch

    @classmethod
    def after(
        cls, groups: ActiveGroups, stored: GroupShares | None, batch: MicroBatch, verdict: Verdict
    ) -> "GroupWeights":
        """Adds `batch` to the weight of each active group."""
        if not groups.members:
            return cls(groups, as_float([]), {})
        earlier = batch.earlier_weight * (1 if stored is None else _earlier_shares(stored, groups))
        is_active = jnp.array([groups.flag(name) for name in groups.members])
        added = jnp.where(is_active & verdict.counts, batch.weight, 0)
        # An inactive group's gradient is 0 by now, so a share of 1 clears a mean that has nothing in it yet.
        shares = jnp.where(earlier > 0, added / jnp.where(earlier > 0, earlier + added, 1), 1)
        by_path = dict.fromkeys(groups.frozen, as_float(1))
        for share, paths in zip(ordered_after(shares, verdict.share), groups.members.values(), strict=True):
            by_path |= dict.fromkeys(paths, share)
        return cls(groups, earlier + added, by_path)

    def active(self, over_devices: OverDevices) -> dict[str, Any]:
        """The extra arguments for a closing call: a group that has had no micro-batch does not step."""
        flags = dict(self.groups.active)
        if not flags:
            return {}
        for name, weight in zip(self.groups.members, over_devices(self.weights), strict=True):
            key, flag = "/".join(name), self.groups.flag(name)
            if key in flags and flag is not False:
                flags[key] = flag & (weight > 0)
        return {"active": flags}

    def recorded(
        self, stored: GroupShares | None, total: jax.Array, is_open: jax.Array, over_devices: OverDevices
    ) -> GroupShares | None:
        """The shares that the next micro-batch meets. `total` is the window's weight over all devices."""
        if stored is None or not self.groups.members:
            return stored
        weights = over_devices(self.weights)
        shares = jnp.where(weights < total, weights / jnp.where(total > 0, total, 1), 1)
        is_uneven = is_open & (bool(self.groups.frozen) | jnp.any(shares < 1))
        by_group, sizes = dict(stored.by_group), dict(stored.sizes)
        for share, (name, paths) in zip(shares, self.groups.members.items(), strict=True):
            by_group["/".join(name)], sizes["/".join(name)] = share, jnp.asarray(len(paths), jnp.int32)
        return GroupShares(is_uneven, by_group, sizes)
