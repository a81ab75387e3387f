"""Which parameter each array of an optimizer's state belongs to."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.tree_util import DictKey, SequenceKey

from optaxext._tree.boxes import is_box, unbox
from optaxext._tree.parts import path_of_part
from optaxext._tree.paths import Leaves

Keys = tuple[Any, ...]


def owners(state: Any, params: Any) -> list[str | None]:
    """Returns a parameter's path for each leaf of `state`, or None for a leaf that they share, such as a counter."""
    keyed = _keyed_nodes(params)
    paths = list(Leaves.of(params).nodes)
    # Our states are flat dicts by path, and Optax's mirror the parameters' own containers.
    known: dict[Keys, str] = {(DictKey(path),): path for path in paths}
    known |= {keys: path for (keys, _), path in zip(keyed, paths, strict=True)}
    scalars = {path for (_, node), path in zip(keyed, paths, strict=True) if not getattr(unbox(node), "shape", ())}

    def owner(keys: Keys, leaf: Any) -> str | None:
        path = next((known[ending] for ending in _endings(keys) if ending in known), None)
        # A hyperparameter such as "b1" may share its name with a parameter.
        return path if leaf.shape or path in scalars else None

    return [owner(keys, unbox(node)) for keys, node in _keyed_nodes(state) if unbox(node) is not None]


def _keyed_nodes(tree: Any) -> list[tuple[Keys, Any]]:
    return jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is None or is_box(node))[0]


def _endings(keys: Keys) -> Iterator[Keys]:
    """Yields the ends of `keys` that may name a parameter, longest first.

    An optimizer may keep a list of arrays in a parameter's place, or an array for each of its parts.
    """
    yield from (keys[start:] for start in range(len(keys) + 1))
    if keys and isinstance(keys[-1], SequenceKey):
        yield from _endings(keys[:-1])
    elif keys and isinstance(keys[-1], DictKey) and (path := path_of_part(str(keys[-1].key))) is not None:
        yield (DictKey(path),)
