"""Which gradients count, for a guard or an accumulator around a partition: none of a frozen or inactive group."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.control import as_flag
from optaxext._protocol.declarations import declared_by
from optaxext._protocol.descriptions import description_of, is_ours, outermost
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.wrapping import Arrays, update_inner, zero_updates
from optaxext._tree.checks import is_traced

Name = tuple[str, ...]  # of a group and those around it, outermost first


class ActiveGroups(NamedTuple):
    """The groups of one update."""

    members: dict[Name, list[str]]  # of the groups that train
    frozen: frozenset[str]
    active: Mapping[str, Any]

    def flag(self, name: Name) -> Any:
        """Whether this group is active. It is a Python bool unless a flag is traced."""
        keys = ("/".join(name[: depth + 1]) for depth in range(len(name)))
        flags = (as_flag(f'active["{key}"]', self.active[key]) for key in keys if key in self.active)
        return functools.reduce(operator.and_, flags, True)

    def counted(self, arrays: Mapping[str, jax.Array]) -> Arrays:
        """`arrays`, with zeros for the leaves that count nowhere."""
        flags = {path: flag for name, paths in self.members.items() for flag in [self.flag(name)] for path in paths}
        flags |= dict.fromkeys(self.frozen, False)
        return {path: _zero_unless(flags.get(path, True), array) for path, array in arrays.items()}


def active_groups_reader(
    inner: optax.GradientTransformationExtraArgs,
) -> Callable[[Inputs, Any, Mapping[str, Any]], ActiveGroups]:
    """A function of the inputs, the state of `inner` and the extra arguments. It traces `inner` once for each tree.

    A released state has no room for its groups' members, so they are declared by an update in which none is active.
    `init` would not do: it needs the types of NNX's variables, and settings that may be traced by now.
    """
    known: dict[Any, dict[str, Name]] = {}

    def call(inputs: Inputs, state: Any, extra: Mapping[str, Any]) -> ActiveGroups:
        groups, active = dict(groups_in(state)), extra.get("active")
        kinds = tuple((path, leaf.shape, leaf.dtype) for path, leaf in inputs.stored.arrays.items())
        key = kinds, jax.tree.structure(state)
        if groups and key not in known:
            known[key] = _membership(inner, inputs, state, extra, groups)
        names = known[key] if groups else {}
        members: dict[Name, list[str]] = {}
        for path, name in names.items():
            if groups[name] is not None:
                members.setdefault(name, []).append(path)
        frozen = frozenset(path for path, name in names.items() if groups[name] is None)
        return ActiveGroups(members, frozen, active if isinstance(active, Mapping) else {})

    return call


def groups_in(state: Any, prefix: Name = ()) -> Iterator[tuple[Name, Any]]:
    """Each group's name and state. Two partitions in a row may disagree about a leaf, so theirs are left out."""
    partitions = outermost(state, lambda node: is_ours(node) and description_of(node).groups)
    for name, group in partitions[0].groups.items() if len(partitions) == 1 else ():
        yield (*prefix, name), group
        yield from groups_in(group, (*prefix, name))


def _membership(
    inner: Any, inputs: Inputs, state: Any, extra: Mapping[str, Any], groups: Mapping[Name, Any]
) -> dict[str, Name]:
    parents = {name[:-1] for name in groups}
    asked = {**extra, "active": {"/".join(name): name in parents for name in groups}}
    try:
        declared = declared_by(lambda: update_inner(inner, inputs, zero_updates(inputs, inputs.subjects), state, asked))
    except jax.errors.JAXTypeError:  # a link of the user's that runs outside jit only
        return {}
    # The longest that is a group: `fuse` traces what it wraps more than once.
    prefixes = ((path, name[:end]) for path, name in declared.groups.items() for end in range(len(name) + 1))
    return {path: name for path, name in prefixes if name in groups}


def _zero_unless(flag: Any, array: jax.Array) -> jax.Array:
    if is_traced(flag):
        return jnp.where(flag, array, 0)
    return array if flag else jnp.zeros_like(array)
