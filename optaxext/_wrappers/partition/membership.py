"""What a wrapper needs to know of a partition inside it: each group's parameters, and which groups count or stepped.

A partition's state does not name its parameters. So a wrapper asks for them once, at `init`, and keeps them in a field
of its own state.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.control import as_flag
from optaxext._protocol.descriptions import bare, describes, description_of, has_stepped, is_optaxext_state, outermost
from optaxext._protocol.notes import notes_of
from optaxext._protocol.transformation import WatchedState
from optaxext._protocol.wrapping import Arrays, init_inner
from optaxext._tree.checks import is_traced
from optaxext._tree.paths import Leaves

DEFAULT_GROUP = "default"

# A key for each path of each group. It holds no array, and so can be kept in a state.
Members = dict[str, dict[str, None]]
# The names of a group and of those around it, outermost first.
Name = tuple[str, ...]


@describes(inner=("inner",), mirrors=("members",), is_extension=True)
class MembersExtension(NamedTuple):
    """Extends the state of a guard or a clip that has a partition inside."""

    inner: Any
    members: Members | None = None


class ActiveGroups(NamedTuple):
    """The groups of one update."""

    members: dict[Name, list[str]]  # of the groups that train
    frozen: frozenset[str]  # paths
    active: Mapping[str, Any]  # the extra argument of that name

    def flag(self, name: Name) -> Any:
        """Whether this group and those around it are active. It is a Python bool unless a flag is traced."""
        is_active = True
        for depth in range(1, len(name) + 1):
            key = "/".join(name[:depth])
            if key in self.active:
                is_active &= as_flag(f'active["{key}"]', self.active[key])
        return is_active

    def counted(self, arrays: Mapping[str, jax.Array]) -> Arrays:
        """`arrays`, with zeros for the leaves of frozen and inactive groups."""
        flags: dict[str, Any] = dict.fromkeys(self.frozen, False)
        for name, paths in self.members.items():
            flags |= dict.fromkeys(paths, self.flag(name))
        return {path: _zero_unless(flags.get(path, True), array) for path, array in arrays.items()}


def trained_members(inner: optax.GradientTransformation, params: Leaves) -> Members:
    """The parameters that `inner` trains, by group. Those outside any partition are in the default group."""
    notes = notes_of(lambda: init_inner(inner, params, params.arrays))
    members: Members = {}
    for path, leaf in params.arrays.items():
        if leaf.size and path not in notes.get("frozen", {}):
            members.setdefault(notes.get("group", {}).get(path, DEFAULT_GROUP), {})[path] = None
    return members


def members_to_keep(inner: optax.GradientTransformation, inner_state: Any, params: Leaves) -> Members | None:
    """What `active_groups` will need: the parameters of each group, frozen ones too. None if the state tells them."""
    groups = {"/".join(name) for name, _ in groups_in(inner_state)}
    if not groups or _is_one_group(inner_state):
        return None
    try:
        notes = notes_of(lambda: init_inner(inner, params, params.arrays))
    except jax.errors.JAXTypeError:  # a link of the user's that runs outside jit only; every gradient then counts
        return {}
    members: Members = {}
    for path, name in notes.get("group", {}).items():
        while name and name not in groups:  # `groups_in` leaves some nested partitions out
            name = name.rpartition("/")[0]
        if name:
            members.setdefault(name, {})[path] = None
    return members


def active_groups(inner_state: Any, members: Members | None, paths: Iterable[str], active: Any) -> ActiveGroups:
    """Reads the groups of an update. `members` is from `members_to_keep`, and `paths` are those of all parameters."""
    groups = dict(groups_in(inner_state))
    active = active if isinstance(active, Mapping) else {}  # the partition refuses anything else
    if _is_one_group(inner_state):
        members = {name[0]: dict.fromkeys(paths) for name in groups}
    elif members is None and groups and (active or None in groups.values()):
        raise outdated_state()
    trained: dict[Name, list[str]] = {}
    frozen: set[str] = set()
    for name, group in groups.items():
        own = list((members or {}).get("/".join(name), ()))
        if group is None:
            frozen.update(own)
        elif own:
            trained[name] = own
    return ActiveGroups(trained, frozenset(frozen), active)


def outdated_state() -> ValueError:
    return ValueError(
        "This state is from before version 0.3.0, and lacks what a wrapper needs to leave out frozen or inactive "
        "groups. Convert it with ox.checkpoint.upgrade(state, tx.init(params))."
    )


def groups_in(state: Any, prefix: Name = ()) -> Iterator[tuple[Name, Any]]:
    """Each group's name and state. Two partitions in a row may disagree about a leaf, so theirs are left out."""
    partitions = outermost(state, _is_partition)
    if len(partitions) != 1:
        return
    for name, group in sorted(partitions[0].groups.items()):
        yield (*prefix, name), group
        yield from groups_in(group, (*prefix, name))


def stepped_groups(names: Iterable[str], old: Any, new: Any) -> dict[str, Any]:
    """For each group, whether the call that turned the state `old` into `new` stepped it."""
    before, after, any_stepped = _counts(old), _counts(new), has_stepped(old, new)
    return {name: before[name] != after[name] if name in before else any_stepped for name in names}


def _counts(tree: Any, prefix: str = "") -> dict[str, jax.Array]:
    counts: dict[str, jax.Array] = {}
    for state in outermost(tree, _is_partition):
        for name, group in state.groups.items():
            if group is not None:
                counts[prefix + name] = bare(group).count
                counts |= _counts(group.inner, f"{prefix}{name}/")
    return counts


def _is_partition(node: Any) -> bool:
    return is_optaxext_state(node) and description_of(node).groups is not None


def _is_one_group(state: Any) -> bool:
    """Whether `state` is that of a partition whose only group takes every parameter."""
    if isinstance(state, WatchedState):  # which `monitor` adds after `init`
        state = state.inner
    return _is_partition(state) and len(list(groups_in(state))) == 1


def _zero_unless(flag: Any, array: jax.Array) -> jax.Array:
    if is_traced(flag):
        return jnp.where(flag, array, 0)
    return array if flag else jnp.zeros_like(array)
