"""Without a target, Orbax restores a state as a dict and a chain as a list. The fields tell which state it was."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import optax

from optaxext._protocol.descriptions import description_of
from optaxext._protocol.optax_states import NOT_STATES
from optaxext._tree.paths import Leaves
from optaxext.checkpoint._keys import is_inner, is_named_tuple


class StateRebuilder:
    """Where several types have the same fields, as Adam's and AdaBelief's do, the states in `like` decide."""

    def __init__(self, like: Any) -> None:
        self._examples: dict[frozenset[str], list[Any]] = collections.defaultdict(list)
        self._collect(like)

    def rebuild(self, node: Any) -> Any:
        if is_named_tuple(node) or not isinstance(node, Mapping | list | tuple):
            return node
        if not isinstance(node, Mapping):
            return tuple(map(self.rebuild, node))
        if all(str(name).isdigit() for name in node):  # a chain, as Flax stores one
            return tuple(self.rebuild(node[name]) for name in sorted(node, key=int))
        kind = self._kind(node)

        def field(name: str) -> Any:
            if name == description_of(kind).groups:
                return {group: self.rebuild(inner) for group, inner in node[name].items()}
            return self.rebuild(node[name]) if is_inner(name) or name in description_of(kind).inner else node[name]

        return kind._make(map(field, kind._fields))

    def _collect(self, tree: Any) -> None:
        for state in filter(is_named_tuple, jax.tree.leaves(tree, is_leaf=is_named_tuple)):
            if description_of(state).foreign:
                self._examples[frozenset(state._fields)].append(state)
            self._collect(tuple(state))

    def _kind(self, node: Mapping[str, Any]) -> Any:
        if examples := self._examples.get(frozenset(node)):
            paths = {path.removesuffix("/value") for path in Leaves.of(node).arrays}
            index = max(range(len(examples)), key=lambda own: len(paths & Leaves.of(examples[own]).arrays.keys()))
            examples.append(examples.pop(index))  # so that ties go in order
            return type(examples[-1])
        kinds = [kind for kind in (*_USUAL, *vars(optax).values()) if set(getattr(kind, "_fields", ())) == set(node)]
        if kinds := [kind for kind in kinds if kind.__name__ not in NOT_STATES]:
            return kinds[0]
        if not all(str(name).isidentifier() for name in node):
            raise ValueError(f"state has a dict of {sorted(map(str, node))}, which is no state. Pass Optax's state.")
        return collections.namedtuple("UnknownState", node)


_USUAL = (optax.ScaleByAdamState, optax.ScaleByScheduleState, optax.MaskedState)
