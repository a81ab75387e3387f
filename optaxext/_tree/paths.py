"""Trees read as `{path: array}`, with the same paths whatever the container and its boxes."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._tree.boxes import is_box, rebox, unbox
from optaxext._tree.dtypes import is_trainable, update_dtype
from optaxext._tree.sharding import zero_update

ANY_PATH = "**"  # as a key, it makes a tree stand for any other
_LISTED_PATHS = 8


def key_name(key: Any) -> str:
    """Writes one entry of a JAX key path as a segment of a path."""
    return jax.tree_util.keystr((key,), simple=True)


def quote_paths(paths: Iterable[str]) -> str:
    """Writes a short list of paths for an error message."""
    quoted = [f'"{path}"' for path in paths]
    more = len(quoted) - _LISTED_PATHS
    return ", ".join(quoted[:_LISTED_PATHS]) + (f" and {more} more" if more > 0 else "")


def lookup_by_prefix(nodes: Mapping[str, Any], path: str, default: Any = None) -> Any:
    """Finds the value at `path` or at its nearest prefix, since one label or flag may stand for a whole subtree."""
    while path not in nodes:
        if not path:
            return default
        path = path.rpartition("/")[0]
    return nodes[path]


@dataclasses.dataclass(frozen=True)
class Leaves:
    """A flattened tree, and the means to build others like it."""

    treedef: Any
    nodes: dict[str, Any]  # every leaf as it was: boxed, integer and None ones too
    arrays: dict[str, Any]  # the trainable leaves, bare

    @classmethod
    def of(cls, tree: Any) -> "Leaves":
        keyed, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is None or is_box(node))
        nodes = dict(zip(_unique_paths([keys for keys, _ in keyed]), (node for _, node in keyed), strict=True))
        bare = ((path, _as_array(unbox(node))) for path, node in nodes.items())
        return cls(treedef, nodes, {path: leaf for path, leaf in bare if is_trainable(leaf)})

    @property
    def is_placeholder(self) -> bool:
        """Whether this is what `optax.tree.map_params` gives `init` in place of the parameters."""
        return not self.nodes and "_ParamsPlaceholder" in str(self.treedef)

    @property
    def stands_for_any(self) -> bool:
        """Whether the real parameters are unknown, so that no selector can be judged."""
        return self.is_placeholder or ANY_PATH in self.nodes

    @functools.cached_property
    def selectable(self) -> dict[str, Any]:
        """Every array, trainable or not, and None where a wrapper or a mask has taken a leaf out.

        A selector that picks only integer leaves, or only those of another group, is no mistake.
        """
        if self.stands_for_any:
            return {ANY_PATH: None}
        tree = jax.tree.unflatten(self.treedef, self.nodes.values())
        holes = jax.tree.map(lambda node: None if _is_masked(node) else node, tree, is_leaf=_is_masked)
        others = {path: unbox(node) for path, node in Leaves.of(holes).nodes.items() if path not in self.arrays}
        return self.arrays | {path: leaf for path, leaf in others.items() if leaf is None or hasattr(leaf, "shape")}

    def only(self, values: Mapping[str, Any]) -> Any:
        """Builds this tree with `values` at their paths, boxed as before, and None everywhere else."""
        leaves = [rebox(node, values[path]) if path in values else None for path, node in self.nodes.items()]
        return jax.tree.unflatten(self.treedef, leaves)

    def updates(self, values: Mapping[str, Any], params: "Leaves | None" = None) -> Any:
        """Builds this tree with `values` at their paths, and updates that change nothing everywhere else."""
        leaves = []
        for path, node in self.nodes.items():
            param = params.nodes.get(path) if params else None
            leaves.append(rebox(node, values[path] if path in values else _no_change(unbox(node), unbox(param))))
        return jax.tree.unflatten(self.treedef, leaves)


def _unique_paths(key_paths: Sequence[Sequence[Any]]) -> list[str]:
    """Joins keys with slashes. Where `{"a/b": x}` meets `{"a": {"b": y}}`, the slash in the key reads `%2F`."""
    segments = [[key_name(key) for key in keys] for keys in key_paths]
    paths = ["/".join(names) for names in segments]
    if len(set(paths)) == len(paths):
        return paths
    uses = collections.Counter(paths)
    paths = [
        path if uses[path] == 1 else "/".join(name.replace("/", "%2F") for name in names)
        for path, names in zip(paths, segments, strict=True)
    ]
    if repeated := [path for path, count in collections.Counter(paths).items() if count > 1]:
        raise ValueError(f"Several leaves have the path {quote_paths(repeated)}. Give them distinct keys.")
    return paths


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _as_array(leaf: Any) -> Any:
    return jnp.asarray(leaf) if isinstance(leaf, float | complex) else leaf


def _no_change(grad: Any, param: Any) -> Any:
    """Makes an update that `optax.apply_updates` can add to `param`, whatever its type, without changing it."""
    grad = _as_array(grad)
    if not hasattr(grad, "dtype"):
        return 0 if isinstance(grad, int) else grad
    if param is not None and not is_trainable(_as_array(param)):
        is_number = isinstance(param, int) or jnp.issubdtype(getattr(param, "dtype", object), jnp.number)
        return jnp.zeros_like(param) if is_number or getattr(param, "dtype", None) == jnp.bool_ else grad
    if grad.dtype == jax.dtypes.float0:
        # float0 cannot be added to anything; False can be added to every integer and boolean dtype.
        return jnp.zeros(grad.shape, jnp.bool_)
    if not is_trainable(grad):
        return jnp.zeros_like(grad)
    # Zeros tied to the gradient would keep a frozen leaf's backward pass in the program.
    return zero_update(grad if param is None else _as_array(param), update_dtype(grad))
