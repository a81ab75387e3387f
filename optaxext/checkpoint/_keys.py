"""The name of each leaf in a checkpoint. Optimizer state is named by what it is, not by where it sits in a chain."""

import collections
import dataclasses
import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optaxext._protocol.descriptions import Description, description_named, description_of, is_described, stored_name
from optaxext._protocol.optax_states import NOT_STATES
from optaxext._tree.boxes import is_box, rebox, unbox
from optaxext._tree.paths import Leaves, key_name

DEFAULT_GROUP = "default"


class Key(NamedTuple):
    """A leaf outside any optimizer state has only a `path`, which starts at the top of the tree."""

    root: str = ""  # where in the tree the optimizer's state sits
    group: str = ""
    state: str = ""  # the name of the state's type
    repeat: int = 0  # how many states of this type come before it in the group
    field: str = ""
    path: str = ""  # within the field: as a rule, a parameter's

    @property
    def owner(self) -> "Key":
        """The state that this leaf is part of."""
        return self._replace(field="", path="")

    @property
    def scope(self) -> "Key":
        """The group that this leaf is in."""
        return Key(self.root, self.group)

    @property
    def facts(self) -> Description:
        return description_named(self.state)

    @property
    def is_per_parameter(self) -> bool:
        return bool(self.state and self.path) and self.field not in self.facts.resuming.whole

    def match(self, globs: Iterable[str]) -> str | None:
        """The first of a description's globs that takes in this leaf."""
        return next((glob for glob in globs if fnmatch.fnmatchcase(f"{self.field}/{self.path}/", f"{glob}/*")), None)

    def __str__(self) -> str:
        if not self.state:
            return f'"{self.path}"'
        state = self.state + (f"#{self.repeat + 1}" if self.repeat else "") + (f".{self.field}" if self.field else "")
        where = f'group "{self.group}"' + (f' of "{self.root}"' if self.root else "")
        return (f'"{self.path}" in ' if self.path else "") + f"{state} ({where})"


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A tree as `{key: bare leaf}`."""

    treedef: Any
    nodes: dict[Key, Any]  # boxed, in the tree's order
    wrappers: frozenset[str]  # the state types that hold another state

    @classmethod
    def of(cls, tree: Any) -> "Keyed":
        nodes, treedef = jax.tree.flatten(tree, is_leaf=is_box)
        positions = jax.tree.unflatten(treedef, range(len(nodes)))
        namer = _Namer()
        namer.visit(positions, (), (), in_chain=False)
        paths = _paths_by_position(positions)
        keys = (namer.keys.get(position) or Key(path=paths[position]) for position in range(len(nodes)))
        return cls(treedef, dict(zip(keys, nodes, strict=True)), frozenset(namer.wrappers))

    @property
    def leaves(self) -> dict[Key, Any]:
        """The values. A function, as an Equinox module may hold, is code and not one of them."""
        bare = ((key, unbox(node)) for key, node in self.nodes.items())
        return {key: leaf for key, leaf in bare if not (leaf is None or _is_code(leaf))}

    def holding(self, values: Mapping[Key, Any]) -> Any:
        """The tree, with `values` in its containers and boxes."""
        nodes = [rebox(node, values[key]) if key in values else node for key, node in self.nodes.items()]
        return jax.tree.unflatten(self.treedef, nodes)


class _Namer:
    """Walks a tree whose leaves are their own positions, and gives a key to those inside a state."""

    def __init__(self) -> None:
        self.keys: dict[int, Key] = {}
        self.wrappers: set[str] = set()
        self._repeats: collections.Counter[Key] = collections.Counter()

    def visit(self, node: Any, root: tuple[str, ...], groups: tuple[str, ...], *, in_chain: bool) -> None:
        if field := description_of(node).groups:
            for name, inner in children_of(getattr(node, field)):
                self.visit(inner, root, groups if name == DEFAULT_GROUP else (*groups, name), in_chain=True)
        elif _is_state(node, in_chain):
            self._visit_state(node, root, groups)
        elif type(node) is tuple and (in_chain or any(map(_is_link, node))):
            for position, link in enumerate(node):
                is_link = isinstance(link, tuple)
                self.visit(link, root if is_link else (*root, str(position)), groups, in_chain=is_link)
        else:
            for name, child in children_of(node):
                self.visit(child, (*root, name), groups, in_chain=False)

    def _visit_state(self, state: Any, root: tuple[str, ...], groups: tuple[str, ...]) -> None:
        kind = Key("/".join(root), "/".join(groups) or DEFAULT_GROUP, stored_name(state))
        owner = kind._replace(repeat=self._repeats[kind])
        self._repeats[kind] += 1
        self._visit_fields(state, owner, root, groups)

    def _visit_fields(self, state: Any, owner: Key, root: tuple[str, ...], groups: tuple[str, ...]) -> None:
        for field, value in state._asdict().items():
            is_wrapped = field in owner.facts.inner or is_inner(field) or _holds_state(value)
            if description_of(value).is_extension:
                self._visit_fields(value, owner, root, groups)
            elif is_wrapped and field not in owner.facts.resuming.whole:
                self.wrappers.add(owner.state)
                self.visit(value, root, groups, in_chain=True)
            else:
                for position, path in _paths_by_position(value).items():
                    self.keys[position] = owner._replace(field=field, path=path)


def _is_code(leaf: Any) -> bool:
    """A callable object that holds arrays is not: skipping it would lose them."""
    return callable(leaf) and not any(
        isinstance(value, jax.Array | np.ndarray) for value in jax.tree.leaves(dict(getattr(leaf, "__dict__", {})))
    )


def is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _is_library_state(node: Any) -> bool:
    package = type(node).__module__.partition(".")[0]
    is_known = is_described(node) or package in ("optax", "optaxext")
    return is_named_tuple(node) and is_known and type(node).__name__ not in NOT_STATES


def _is_state(node: Any, in_chain: bool) -> bool:
    """A user's NamedTuple may be the state of their own transformation, or may hold a whole run."""
    if not is_named_tuple(node) or type(node).__name__ in NOT_STATES:
        return False
    if _is_library_state(node):
        return True
    holds_optimizer = any(_holds_state(value) and not is_inner(field) for field, value in node._asdict().items())
    is_named_so = type(node).__name__.endswith("State") and not {"params", "opt_state"} & set(node._fields)
    return (in_chain or is_named_so) and not holds_optimizer


def _is_link(node: Any) -> bool:
    return any(map(_is_link, node)) if type(node) is tuple else _is_state(node, in_chain=False)


def is_inner(field: str) -> bool:
    """By convention, for a state with no description."""
    return field in ("inner", "inner_state", "inner_opt_state", "base_state", "base_optimizer_state")


def _holds_state(tree: Any) -> bool:
    return any(map(_is_library_state, jax.tree.leaves(tree, is_leaf=_is_library_state)))


def children_of(node: Any) -> Iterator[tuple[str, Any]]:
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node):
        if keys:
            yield key_name(keys[0]), child


def _paths_by_position(positions: Any) -> dict[int, str]:
    return {position: path for path, position in Leaves.of(positions).nodes.items() if position is not None}
