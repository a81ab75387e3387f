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

    While `is_uneven` is false, every group has had the whole window, and `by_group` is not read. So a group that a
    restore has added takes over the buffer, unless its parameters may have been frozen or inactive. Then its share is
    0, and it starts its mean afresh.
    """

    is_uneven: jax.Array
    by_group: dict[str, jax.Array]  # its share of the window's weight


def init_group_shares(inner_state: Any) -> GroupShares | None:
    names = ["/".join(name) for name, group in groups_in(inner_state) if group is not None]
    return GroupShares(jnp.zeros((), bool), {name: as_float(0) for name in names}) if names else None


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
        earlier = batch.earlier_weight
        if stored is not None:
            earlier_shares = jnp.stack([stored.by_group["/".join(name)] for name in groups.members])
            earlier = jnp.where(stored.is_uneven, earlier_shares, 1) * earlier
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
        by_group = dict(zip(map("/".join, self.groups.members), jnp.where(is_uneven, shares, 0), strict=True))
        return GroupShares(is_uneven, stored.by_group | by_group)
